// The table of native ops. Each file of this folder enters its own, with the fields of their namesakes in
// engine/graph/ops.py. Python calls an op's name with those fields, and appends the result to a Program.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "ops/context.h"

namespace moebox {

namespace nb = nanobind;

// A file's ops. They are bound when the module is imported.
struct OpTable {
  static inline constinit const OpTable* last = nullptr;
  void (*bind)(nb::module_&);
  const OpTable* before = last;

  explicit OpTable(void (*bind)(nb::module_&)) : bind(bind) { last = this; }
};

// An op that is a function of its fields.
template <class... Fields>
void bind_op(nb::module_& m, const char* name, void (*run)(Context, Fields...)) {
  m.def(name, [run](Fields... fields) { return Op{[run, fields...](Context c) { run(c, fields...); }}; });
}

// An op that keeps its fields in a struct, to hand them on to helpers.
template <class T, class... Fields>
void bind_op(nb::module_& m, const char* name) {
  m.def(name, [](Fields... fields) { return Op{[op = T{fields...}](Context c) { run(op, c); }}; });
}

// A struct whose constructor takes its fields in order.
template <class T, class... Fields>
void bind_struct(nb::module_& m, const char* name) {
  nb::class_<T>(m, name).def("__init__", [](T* self, Fields... fields) { new (self) T{std::move(fields)...}; });
}

}  // namespace moebox
