// Builds an instruction set's table from the shared float kernels and its own integer ones.
#pragma once

#include "formats/all.h"
#include "kernels/attention.h"
#include "kernels/float_product.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"

namespace moebox {
namespace {

template <class Integers, class F>
FormatKernels format_kernels() {
  if constexpr (F::kValues == 1) {
    return {F::kValues, F::kBytes, expand<F>, multiply_floats<F>};
  } else {
    return {F::kValues, F::kBytes, expand<F>, Integers::template multiply<F>};
  }
}

// `Integers` has the static functions `quantize` and `multiply<Format>`.
template <class Integers, class... Formats>
Kernels make_table(FormatList<Formats...>, Reading reading = {}) {
  Kernels table{{},  Integers::quantize, store_row,  norm,   add, gate, attend, sum_of_exponentials, sigmoid_gate,
                cap, convolve,           delta_rule, reading};
  ((table.formats[Formats::kType] = format_kernels<Integers, Formats>()), ...);
  return table;
}

}  // namespace
}  // namespace moebox
