// Unpacks the formats of formats/grids.h, from the parts that each of them names.
#pragma once

#include "kernels/x86/unpack.h"

namespace moebox {
namespace {

template <class F>
concept HasSplitIndices = requires { F::index.stride; };

template <class F>
concept HasPackedSigns = F::kSigns == Signs::kNegate && !requires { F::kSignsAt; };

using ByGroup = u32 __attribute__((vector_size(32)));

// Each group's word of 28 signs and a level.
MOEBOX_INLINE ByGroup extras(IQ3_XXS, const u8* block) { return read<ByGroup>(block + 66); }
MOEBOX_INLINE ByGroup extras(IQ2_XXS, const u8* block) {
  const __m256 odd = _mm256_shuffle_ps(read<__m256>(block + 2), read<__m256>(block + 34), 0xdd);
  return (ByGroup)_mm256_permute4x64_epi64((__m256i)odd, 0xd8);
}
// Its 16 bits, which end in a level and the shift.
MOEBOX_INLINE ByGroup extras(IQ1_S, const u8* block) {
  return (ByGroup)_mm256_cvtepu16_epi32(read<__m128i>(block + 34));
}

// What Format::signs gives, for all groups at once.
template <class F>
MOEBOX_INLINE ByGroup all_signs(F format, const u8* block) {
  return packed_signs(extras(format, block));
}
MOEBOX_INLINE ByGroup all_signs(IQ2_XS, const u8* block) {
  auto sevens = [&](int at) { return _mm256_srli_epi16(bytes(block + at), 9); };
  return with_eighth_signs((ByGroup)_mm256_permute4x64_epi64(_mm256_packus_epi16(sevens(2), sevens(34)), 0xd8));
}

// The same for Format::level.
template <class F>
MOEBOX_INLINE ByGroup all_levels(F format, const u8* block, int half) {
  if constexpr (requires { F::kLevelsAt; }) {
    return (ByGroup)spread_bytes(read<u64>(block + F::kLevelsAt)) >> 4 * half & 15;
  } else {
    return extras(format, block) >> 28;
  }
}
MOEBOX_INLINE ByGroup all_levels(IQ1_S format, const u8* block, int) { return extras(format, block) >> 12 & 7; }
MOEBOX_INLINE ByGroup all_levels(IQ1_M, const u8* block, int half) {
  const __m128i words = _mm_cvtsi64_si128(read<u64>(block + 48));
  return (ByGroup)_mm256_cvtepu16_epi32(_mm_unpacklo_epi16(words, words)) >>
             (ByGroup{0, 6, 0, 6, 0, 6, 0, 6} + 3 * half) &
         7;
}
MOEBOX_INLINE ByGroup all_levels(IQ3_S, const u8* block, int) {
  return (read<u32>(block + 106) - ByGroup{}) >> ByGroup{0, 4, 8, 12, 16, 20, 24, 28} & 15;
}

// A block whose split indices have been joined, sixteen at a time, and whose signs have been unpacked.
template <class F>
struct GridBlock {
  const u8* block;
  alignas(32) u16 joined[HasSplitIndices<F> ? kSpan / F::kPointSize : 1];
  ByGroup unpacked_signs;

  GridBlock() = default;
  MOEBOX_INLINE explicit GridBlock(const u8* source) { open(source); }

  MOEBOX_INLINE void open(const u8* source) {
    block = source;
    if constexpr (HasSplitIndices<F>) {
      constexpr SplitIndices kIndex = F::index;
      using Lanes = u16 __attribute__((vector_size(32)));
      Lanes places{}, to_top{};
      MOEBOX_UNROLL for (int i = 0; i < 16; ++i) {
        places[i] = 0x0100 + 0x0101 * (i / kIndex.in_group * kIndex.word_bytes);
        to_top[i] = 1 << (16 - kIndex.width - i % kIndex.in_group * kIndex.stride);
      }
      MOEBOX_UNROLL for (int first = 0; first < kSpan / F::kPointSize; first += 16) {
        const u8* words = block + kIndex.high_at + first / kIndex.in_group * kIndex.word_bytes;
        const Lanes high = (Lanes)_mm256_shuffle_epi8(_mm256_set1_epi64x(read<long long>(words)), (__m256i)places);
        const Lanes low = (Lanes)_mm256_cvtepu8_epi16(read<__m128i>(block + kIndex.low_at + first));
        const Lanes both = low | (high * to_top) >> (16 - kIndex.width) << 8;
        __builtin_memcpy(joined + first, &both, sizeof both);
      }
      asm("" : "+m"(joined));  // reading an index back is cheaper than extracting it from a register
    }
    if constexpr (HasPackedSigns<F>) {
      unpacked_signs = all_signs(F{}, block);
      asm("" : "+m"(unpacked_signs));
    }
  }

  MOEBOX_INLINE const i8* point(int group, int k) const {
    if constexpr (HasSplitIndices<F>) {  // four indices to a load, since loads set the pace
      const u64 four = read<u64>(joined + group * kGroup / F::kPointSize + k / 4 * 4);
      return F::grid()[four >> k % 4 * 16 & 0xffff];
    } else {
      return F::grid()[F::index(block, group, k)];
    }
  }

  // The points of eight weights, in every lane. A broadcast from memory is only a load, and gathers are often slow.
  MOEBOX_INLINE __m256i octet(int number) const {
    const int group = number / 4, k = number % 4;
    if constexpr (F::kPointSize == 8) return _mm256_set1_epi64x(read<long long>(point(group, k)));
    return _mm256_blend_epi32(_mm256_set1_epi32(read<int>(point(group, 2 * k))),
                              _mm256_set1_epi32(read<int>(point(group, 2 * k + 1))), 0xaa);
  }

  // A byte for each octet of a pair of groups.
  MOEBOX_INLINE long long signs(int pair) const {
    if constexpr (requires { F::kSignsAt; }) {
      return read<long long>(block + F::kSignsAt + 8 * pair);
    } else {
      return read<long long>(reinterpret_cast<const u8*>(&unpacked_signs) + 8 * pair);
    }
  }
};

// IQ1_S shifts a whole group, so its shift goes into the minimum. IQ1_M's codes are all odd, so they are halved.
template <class F>
  requires(F::kPointSize > 0)
struct Unpack<F> : Codes<F::kSigns == Signs::kNegate ? 2 * F::kLargest : F::kLargest, F::kLevels> {
  using Source = GridBlock<F>;

  static MOEBOX_INLINE Scales scales(const u8* span) {
    const float unit = F::unit(span);
    auto scale = [&](int half) { return to_floats((__m256i)all_levels(F{}, span, half)) * (2 * unit) + unit; };
    if constexpr (F::kType == IQ1_S::kType) {
      return {{8 * scale(0)}, {scale(0) * to_floats((__m256i)((extras(F{}, span) >> 14 & 2) + 7))}};
    } else if constexpr (F::kType == IQ1_M::kType) {
      return with_offset(4.5f, 2 * scale(0), 2 * scale(1));
    } else {
      return with_offset(F::kLargest, scale(0), scale(1));
    }
  }

  static MOEBOX_INLINE __m256i codes(const Source& source, int group) {
    const int first = group % 2 * 4;
    return octets(source, group / 2, first, first + 1, first + 2, first + 3);
  }

  static MOEBOX_INLINE __m256i pair_part(const Source& source, int pair, int part) {
    return octets(source, pair, part, part + 4, part + 2, part + 6);
  }

  // The codes of four of the eight octets in a pair of groups.
  static MOEBOX_INLINE __m256i octets(const Source& source, int pair, int a, int b, int c, int d) {
    const __m256i points =
        _mm256_blend_epi32(_mm256_blend_epi32(source.octet(8 * pair + a), source.octet(8 * pair + b), 0x0c),
                           _mm256_blend_epi32(source.octet(8 * pair + c), source.octet(8 * pair + d), 0xc0), 0xf0);
    if constexpr (F::kType == IQ1_S::kType) {
      return _mm256_add_epi8(points, all_bytes(1));
    } else if constexpr (F::kType == IQ1_M::kType) {
      const __m256i own = _mm256_setr_epi64x(8ll << 4 * a, 8ll << 4 * b, 8ll << 4 * c, 8ll << 4 * d);
      const __m256i up =
          _mm256_cmpeq_epi64(_mm256_set1_epi32(read<int>(source.block + 32 + 4 * pair)) & own, __m256i{});
      return _mm256_sub_epi8(_mm256_slli_epi16(_mm256_add_epi8(points, all_bytes(1)), 2), up);
    } else {
      const __m256i bits = spread_to_bytes(_mm256_set1_epi64x(source.signs(pair)), a, b, c, d);
#ifdef MOEBOX_AVX512  // which can choose by a mask
      using Chars = i8 __attribute__((vector_size(32)));
      return (__m256i)((Chars)bits != 0 ? F::kLargest - (Chars)points : F::kLargest + (Chars)points);
#else
      const __m256i signs = _mm256_cmpeq_epi8(bits, own_bits());
      return _mm256_add_epi8(points ^ signs, _mm256_sub_epi8(all_bytes(F::kLargest), signs));
#endif
    }
  }
};

}  // namespace
}  // namespace moebox
