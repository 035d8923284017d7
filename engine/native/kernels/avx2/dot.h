// Products with a few tokens, as in decode: each row is read once, in the file's layout. Memory sets the pace.
#pragma once

#include "kernels/avx2/unpack.h"

namespace moebox {
namespace {

constexpr int kDotTokens = 4;
constexpr size_t kPrefetchAhead = 3072;  // bytes; the hardware's prefetcher alone reaches about 80% of the bandwidth

MOEBOX_INLINE __m256i widen_pairs(__m256i shorts) { return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

// Sixteen sums of two products.
template <bool Unsigned>
MOEBOX_INLINE __m256i pair_products(__m256i weights, __m256i inputs) {
  if (Unsigned) return _mm256_maddubs_epi16(weights, inputs);
  return _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
}

// The dot products of the first halves of four groups, and then of their last halves.
template <class U>
MOEBOX_INLINE __m256i four_dots(const __m256i (&codes)[4], const i8* inputs) {
  constexpr bool kShort = U::kDepth >= 4;  // sums stay in 16 bits to the end
  auto add = [](__m256i a, __m256i b) { return kShort ? _mm256_add_epi16(a, b) : _mm256_add_epi32(a, b); };
  __m256i sums[4];
  MOEBOX_UNROLL for (int g = 0; g < 4; ++g) {
    sums[g] = pair_products<U::kUnsigned>(codes[g], bytes(inputs + g * kGroup));
    if (!kShort) sums[g] = widen_pairs(sums[g]);
  }
  const __m256i front = add(_mm256_unpacklo_epi32(sums[0], sums[1]), _mm256_unpackhi_epi32(sums[0], sums[1]));
  const __m256i back = add(_mm256_unpacklo_epi32(sums[2], sums[3]), _mm256_unpackhi_epi32(sums[2], sums[3]));
  const __m256i all = add(_mm256_unpacklo_epi64(front, back), _mm256_unpackhi_epi64(front, back));
  return kShort ? widen_pairs(all) : all;
}

template <class U, int Tokens>
MOEBOX_INLINE void dot_span(const u8* span, const Span* const (&inputs)[Tokens], int index, __m256 (&sums)[Tokens]) {
  __m256i dots[Tokens][2];
  MOEBOX_UNROLL for (int part = 0; part < 2; ++part) {
    __m256i codes[4];
    MOEBOX_UNROLL for (int g = 0; g < 4; ++g) codes[g] = U::codes(span, 4 * part + g);
    MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
      dots[t][part] = four_dots<U>(codes, inputs[t][index].code + 4 * part * kGroup);
    }
  }
  const Scales w = U::scales(span);
  MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
    const Span& x = inputs[t][index];
    const __m256i crossed = _mm256_permute2x128_si256(dots[t][0], dots[t][1], 0x21);
    __m256 scaled, mins;
    if constexpr (U::kScales == 1) {
      scaled = w.scale[0] * to_floats(_mm256_add_epi32(_mm256_blend_epi32(dots[t][0], dots[t][1], 0xf0), crossed));
      mins = w.min[0] * load(x.sum);
    } else {
      scaled = w.scale[0] * to_floats(_mm256_blend_epi32(dots[t][0], crossed, 0xf0)) +
               w.scale[1] * to_floats(_mm256_blend_epi32(crossed, dots[t][1], 0xf0));
      mins = w.min[0] * load(x.half_sum[0]) + w.min[1] * load(x.half_sum[1]);
    }
    sums[t] += U::kUnsigned ? scaled * load(x.scale) - mins : scaled * load(x.scale);
  }
}

template <class F, int Tokens>
void multiply_by_rows(const Product& p) {
  const Span* inputs[Tokens];
  for (int t = 0; t < Tokens; ++t) inputs[t] = static_cast<const Span*>(p.inputs[t]);
  const u8* const end = p.weights + p.rows * p.row_bytes;
  for (int row = 0; row < p.rows; ++row) {
    __m256 sums[Tokens] = {};
    const u8* source = p.weights + row * p.row_bytes;
    for (int column = 0, index = 0; column < p.columns; column += kSpan, ++index, source += kSpanBytes<F>) {
      const ptrdiff_t past_end = source - end + kPrefetchAhead;
      const u8* ahead = (past_end < 0 ? end : p.next) + past_end;
      MOEBOX_UNROLL for (int at = 0; at < kSpanBytes<F>; at += kCacheLine) __builtin_prefetch(ahead + at);
      u8 spare[kSpanBytes<F>];
      dot_span<Unpack<F>>(whole_span<F>(source, end, spare), inputs, index, sums);
    }
    MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) p.out[t][row] = total(sums[t]);
  }
}

}  // namespace
}  // namespace moebox
