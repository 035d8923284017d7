// Keeps a mapped file from killing the process with SIGBUS, when it is cut short or its disk fails in mid-step.
#pragma once

#include <cstddef>
#include <optional>

namespace moebox {

// Once a page cannot be read, the whole mapping reads as zeros. So the step ends, and its caller, who asks `fault`
// afterwards, throws the result away. A SIGBUS from anywhere else does what it did before.
class MappingGuard {
 public:
  // The mapping starts on a page, and must outlive the guard.
  MappingGuard(const void* data, size_t size);
  ~MappingGuard();
  MappingGuard(const MappingGuard&) = delete;
  MappingGuard& operator=(const MappingGuard&) = delete;

  // The offset of a byte that could not be read.
  std::optional<size_t> fault() const;

  struct Range;

 private:
  Range* range_;
};

}  // namespace moebox
