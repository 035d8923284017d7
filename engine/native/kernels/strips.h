// The order in which decode reads a product's rows. It never changes a result.
//
// Some cores keep too few loads in flight on one run of memory, however far ahead they prefetch. So the rows may be cut
// into strips, which are read side by side. At a strip's end, prefetching moves on to the same strip of the next
// product.
#pragma once

#include "kernels/vectors.h"

namespace moebox {
namespace {

constexpr int kLeastStripBytes = 4096;  // shorter ones are slower than a single run

template <int Bytes>
MOEBOX_INLINE void prefetch(const u8* source, bool to_l2) {
  if (to_l2) {
    MOEBOX_UNROLL for (int line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(source + line, 0, 2);
  } else {
    MOEBOX_UNROLL for (int line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(source + line, 0, 3);
  }
}

// As many as the product asks for, and are worth it.
MOEBOX_INLINE int strips_of(const Product& p) {
  return greater<size_t>(1, lesser<size_t>(p.reading.strips, p.rows * p.row_bytes / kLeastStripBytes));
}

struct Strips {
  const int rows, length;  // the rows in all, and in each strip but the last
  const ptrdiff_t bytes;   // from one strip to the next
  const ptrdiff_t near, far;

  MOEBOX_INLINE Strips(const Product& p, int count)
      : rows(p.rows),
        length((rows + count - 1) / count),
        bytes(length * p.row_bytes),
        near(lesser<ptrdiff_t>(p.reading.prefetch_bytes / count, bytes)),
        far(p.next - p.weights - bytes + near) {}

  // How many of them have such a row.
  MOEBOX_INLINE int with(int row) const { return (rows - row + length - 1) / length; }

  // From the byte `at` of any strip to what should then be prefetched.
  MOEBOX_INLINE ptrdiff_t ahead(ptrdiff_t at) const { return at + near < bytes ? near : far; }
};

}  // namespace
}  // namespace moebox
