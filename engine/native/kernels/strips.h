// The order in which decode reads a product's rows.
//
// A core that reads one run of memory keeps too few loads in flight, however far ahead it prefetches: on Zen 3 it draws
// up to half as much again from four runs at once, if each is some pages long. So the rows are cut into strips, which
// are read side by side. At a strip's end, prefetching moves on to the same strip of the next product.
#pragma once

#include "kernels/vectors.h"

namespace moebox {
namespace {

constexpr int kStrips = 4;
constexpr int kLeastStripBytes = 4096;  // shorter ones are slower than a single run
constexpr int kPrefetchBytes = 4096;    // in all strips together

struct Strips {
  const int rows, length;  // the rows in all, and in each strip but the last
  const ptrdiff_t bytes;   // from one strip to the next
  const ptrdiff_t near, far;

  MOEBOX_INLINE Strips(const Product& p, int count)
      : rows(p.rows),
        length((rows + count - 1) / count),
        bytes(length * p.row_bytes),
        near(kPrefetchBytes / count),
        far(p.next - p.weights - bytes + near) {}

  // As many as are worth it.
  MOEBOX_INLINE explicit Strips(const Product& p)
      : Strips(p, greater<size_t>(1, lesser<size_t>(kStrips, p.rows * p.row_bytes / kLeastStripBytes))) {}

  // How many of them have such a row.
  MOEBOX_INLINE int with(int row) const { return (rows - row + length - 1) / length; }

  // From the byte `at` of any strip to what should then be prefetched.
  MOEBOX_INLINE ptrdiff_t ahead(ptrdiff_t at) const { return at + near < bytes ? near : far; }
};

}  // namespace
}  // namespace moebox
