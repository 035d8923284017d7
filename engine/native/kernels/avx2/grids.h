// Unpacks the formats of formats/grids.h, from the parts that each of them names.
#pragma once

#include "kernels/avx2/unpack.h"

namespace moebox {
namespace {

// Broadcasts and blends, since a broadcast from memory is only a load, and a gather is slow on many CPUs.
template <class F>
MOEBOX_INLINE __m256i grid_points(const u8* block, int group) {
  if constexpr (F::kPointSize == 8) {
    auto at = [&](int k) { return _mm256_set1_epi64x(read<long long>(F::point(block, group, k))); };
    return _mm256_blend_epi32(_mm256_blend_epi32(at(0), at(1), 0x0c), _mm256_blend_epi32(at(2), at(3), 0xc0), 0xf0);
  } else {
    auto at = [&](int k) { return _mm256_set1_epi32(read<int>(F::point(block, group, k))); };
    auto two = [&](int k) { return _mm256_blend_epi32(at(k), at(k + 1), 0xaa); };
    return _mm256_blend_epi32(_mm256_blend_epi32(two(0), two(2), 0x0c), _mm256_blend_epi32(two(4), two(6), 0xc0), 0xf0);
  }
}

template <class F>
  requires(F::kPointSize > 0)
struct Unpack<F> : Codes<2 * F::kLargest, F::kLevels> {
  static MOEBOX_INLINE Scales scales(const u8* span) {
    const float unit = F::unit(span);
    auto scale = [&](int half) {
      return to_floats(byte_of_groups([&](int group) { return F::level(span, group, half); })) * (2 * unit) + unit;
    };
    return with_offset(F::kLargest, scale(0), scale(1));
  }

  static MOEBOX_INLINE __m256i codes(const u8* span, int group) {
    const __m256i points = grid_points<F>(span, group), signs = bits_to_bytes(F::signs(span, group));
    if constexpr (F::kSigns == Signs::kNegate) {
      return _mm256_add_epi8(points ^ signs, _mm256_sub_epi8(all_bytes(F::kLargest), signs));
    } else {
      return _mm256_slli_epi16(_mm256_add_epi8(points, all_bytes(1)), 3) | _mm256_andnot_si256(signs, all_bytes(2));
    }
  }
};

}  // namespace
}  // namespace moebox
