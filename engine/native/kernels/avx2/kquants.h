// Unpacks the formats of formats/kquants.h.
#pragma once

#include "kernels/avx2/unpack.h"

namespace moebox {
namespace {

template <>
struct Unpack<Q4_K> : Codes<15, 1> {
  static MOEBOX_INLINE Scales scales(const u8* span) {
    const __m256 both = _mm256_cvtph_ps(_mm_set1_epi32(read<int>(span)));  // d, dmin, d, dmin, ...
    return {{_mm256_moveldup_ps(both) * to_floats(spread_bytes(six_bit_fields(span + 4, 0)))},
            {_mm256_movehdup_ps(both) * to_floats(spread_bytes(six_bit_fields(span + 4, 1)))}};
  }
  static MOEBOX_INLINE __m256i codes(const u8* span, int group) {
    return bit_field(bytes(span + 16 + group / 2 * 32), group % 2 * 4, 4);
  }
};

template <>
struct Unpack<Q5_K> : Codes<31, 1> {
  static MOEBOX_INLINE Scales scales(const u8* span) { return Unpack<Q4_K>::scales(span); }
  static MOEBOX_INLINE __m256i codes(const u8* span, int group) {
    return Unpack<Q4_K>::codes(span + 32, group) | bit_field(bytes(span + 16), group, 1, 4);
  }
};

template <>
struct Unpack<Q6_K> : Codes<63, 2> {
  static MOEBOX_INLINE Scales scales(const u8* span) {
    return with_offset(32, half_in_all(span + 208), read<__m128i>(span + 192));
  }
  static MOEBOX_INLINE __m256i codes(const u8* span, int group) {
    return bit_field(bytes(span + group / 4 * 64 + group % 2 * 32), group / 2 % 2 * 4, 4) |
           bit_field(bytes(span + 128 + group / 4 * 32), group % 4 * 2, 2, 4);
  }
};

}  // namespace
}  // namespace moebox
