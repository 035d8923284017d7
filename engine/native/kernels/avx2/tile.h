// Products with many tokens, as in prefill. A tile of 16 rows is unpacked once, without loss, into a layout that is the
// same for all formats, and then multiplied by every token. Integer throughput sets the pace.
//
// In a tile, a vector holds four consecutive codes of each of eight rows. Times four broadcast activations, its 32-bit
// lanes are rows, so that nothing is ever summed across lanes.
#pragma once

#include "kernels/avx2/dot.h"

namespace moebox {
namespace {

constexpr int kTileRows = 16;
constexpr int kTileSpans = 4;  // so that a tile stays in the first-level cache
constexpr int kTileTokens = 4;
constexpr int kSteps = kGroup / 4;

// The last index is rows 0 to 7, or 8 to 15.
struct TileGroup {
  __m256i codes[kSteps][2];
  __m256 scale[2][2], min[2][2];
};
static_assert(sizeof(TileGroup) * kTileSpans * kSpanGroups <= kTileScratch);

// Of 8 by 8 words: in[row * stride] becomes lane `row` of the vectors given to emit(column, vector).
template <class Emit>
MOEBOX_INLINE void transpose(const __m256i* in, int stride, Emit emit) {
  MOEBOX_UNROLL for (int half = 0; half < 2; ++half) {
    __m256i r[4];  // loading 128 bits at a time does the step that crosses lanes
    MOEBOX_UNROLL for (int i = 0; i < 4; ++i) {
      r[i] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(in + (i + 4) * stride) + half,
                                 reinterpret_cast<const __m128i*>(in + i * stride) + half);
    }
    const __m256i a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpacklo_epi32(r[2], r[3]);
    const __m256i c = _mm256_unpackhi_epi32(r[0], r[1]), d = _mm256_unpackhi_epi32(r[2], r[3]);
    emit(4 * half, _mm256_unpacklo_epi64(a, b));
    emit(4 * half + 1, _mm256_unpackhi_epi64(a, b));
    emit(4 * half + 2, _mm256_unpacklo_epi64(c, d));
    emit(4 * half + 3, _mm256_unpackhi_epi64(c, d));
  }
}

// Unpacks one span of up to eight rows into one side of a tile's groups. Missing rows repeat the last.
template <class F>
void unpack_span(const u8* weights, size_t row_bytes, int rows, const u8* end, TileGroup* groups, int side) {
  using U = Unpack<F>;
  constexpr int kScale = kSpanGroups, kMin = kScale + 2, kStride = kMin + 2;
  __m256i by_row[8][kStride];
  for (int row = 0; row < 8; ++row) {
    u8 spare[kSpanBytes<F>];
    const u8* span = whole_span<F>(weights + lesser(row, rows - 1) * row_bytes, end, spare);
    const typename U::Source source(span);
    MOEBOX_UNROLL for (int g = 0; g < kSpanGroups; ++g) by_row[row][g] = U::codes(source, g);
    const Scales scales = U::scales(span);
    MOEBOX_UNROLL for (int s = 0; s < U::kScales; ++s) {
      by_row[row][kScale + s] = (__m256i)scales.scale[s];
      by_row[row][kMin + s] = (__m256i)scales.min[s];
    }
  }
  for (int g = 0; g < kSpanGroups; ++g) {
    transpose(by_row[0] + g, kStride, [&](int step, __m256i v) { groups[g].codes[step][side] = v; });
  }
  for (int s = 0; s < U::kScales; ++s) {
    transpose(by_row[0] + kScale + s, kStride, [&](int g, __m256i v) { groups[g].scale[s][side] = (__m256)v; });
    if (!U::kUnsigned) continue;
    transpose(by_row[0] + kMin + s, kStride, [&](int g, __m256i v) { groups[g].min[s][side] = (__m256)v; });
  }
}

// Keeps the compiler from regrouping a chain of sums, which would spill them all.
MOEBOX_INLINE void settle(__m256i& sum) { asm("" : "+x"(sum)); }

// The integer sums of `Steps` steps of a group, for both sides and each token.
template <bool Unsigned, int Depth, int Steps, int Tokens>
MOEBOX_INLINE void integer_sums(const __m256i (*codes)[2], const Span* const (&x)[Tokens], int at,
                                __m256i (&sums)[Tokens][2]) {
  auto input = [&](int t, int step) { return _mm256_set1_epi32(read<int>(x[t]->code + at + 4 * step)); };
  if constexpr (Depth >= Steps) {
    MOEBOX_UNROLL for (int step = 0; step < Steps; ++step) {
      MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
        MOEBOX_UNROLL for (int side = 0; side < 2; ++side) {
          const __m256i products = _mm256_maddubs_epi16(codes[step][side], input(t, step));
          settle(sums[t][side] = step ? _mm256_add_epi16(sums[t][side], products) : products);
        }
      }
    }
    MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
      MOEBOX_UNROLL for (int side = 0; side < 2; ++side) sums[t][side] = widen_pairs(sums[t][side]);
    }
  } else {
    MOEBOX_UNROLL for (int first = 0; first < Steps; first += Depth) {
      MOEBOX_UNROLL for (int side = 0; side < 2; ++side) {
        MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
          __m256i shorts = pair_products<Unsigned>(codes[first][side], input(t, first));
          MOEBOX_UNROLL for (int step = first + 1; step < first + Depth; ++step) {
            shorts = _mm256_add_epi16(shorts, pair_products<Unsigned>(codes[step][side], input(t, step)));
          }
          settle(sums[t][side] = first ? _mm256_add_epi32(sums[t][side], widen_pairs(shorts)) : widen_pairs(shorts));
        }
        asm("" ::: "memory");  // loading an input again is cheaper than keeping it
      }
    }
  }
}

// Adds the products of a tile and a few tokens to out[token][0 to 15].
template <bool Unsigned, int Depth, int ScalesInGroup, int Tokens>
void multiply_tile(const TileGroup* tile, int groups, const void* const* inputs, int first_span, float* out) {
  constexpr int kStepsOfScale = kSteps / ScalesInGroup;
  const Span* x[Tokens];
  MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const Span*>(inputs[t]) + first_span;
  for (; groups > 0; groups -= kSpanGroups) {
    const int count = lesser(groups, kSpanGroups);
    _Pragma("GCC unroll 1") for (int g = 0; g < count; ++g, ++tile) {
      MOEBOX_UNROLL for (int s = 0; s < ScalesInGroup; ++s) {
        __m256i sums[Tokens][2];
        integer_sums<Unsigned, Depth, kStepsOfScale>(tile->codes + s * kStepsOfScale, x,
                                                     g * kGroup + 4 * s * kStepsOfScale, sums);
        MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
          const float scale = x[t]->scale[g], sum = ScalesInGroup == 1 ? x[t]->sum[g] : x[t]->half_sum[s][g];
          MOEBOX_UNROLL for (int side = 0; side < 2; ++side) {
            float* at = out + t * kProductRows + 8 * side;
            const __m256 before = Unsigned ? load(at) - tile->min[s][side] * sum : load(at);
            store(at, before + to_floats(sums[t][side]) * (tile->scale[s][side] * scale));
          }
        }
      }
    }
    MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t)++ x[t];
  }
}

template <class F>
void multiply_by_tiles(const Product& p) {
  using U = Unpack<F>;
  constexpr int kDepth = U::kDepth >= 8 ? 8 : U::kDepth >= 4 ? 4 : U::kDepth >= 2 ? 2 : 1;
  constexpr int kColumns = kTileSpans * kSpan, kBytes = kTileSpans * kSpanBytes<F>;
  TileGroup* const tile = static_cast<TileGroup*>(p.scratch);
  for (int t = 0; t < p.tokens; ++t) __builtin_memset(p.out[t], 0, sizeof p.out[t]);

  for (int column = 0; column < p.columns; column += kColumns) {
    const int columns = lesser(kColumns, p.columns - column);
    const u8* const top = p.weights + column / kColumns * kBytes;
    for (int row = 0; row < p.rows; row += kTileRows) {
      for (int side = 0; side < 2; ++side) {
        const int first = lesser(row + 8 * side, p.rows - 1);
        for (int span = 0; span * kSpan < columns; ++span) {
          unpack_span<F>(top + first * p.row_bytes + span * kSpanBytes<F>, p.row_bytes, p.rows - first,
                         p.weights + p.rows * p.row_bytes, tile + span * kSpanGroups, side);
        }
      }

      // The next tile's rows are fetched while this one is multiplied.
      const u8* ahead = row + kTileRows < p.rows        ? top + (row + kTileRows) * p.row_bytes
                        : column + kColumns < p.columns ? top + kBytes
                                                        : p.next;
      for (int token = 0, fetched = 0; token < p.tokens; token += kTileTokens) {
        for (; fetched < kTileRows && fetched * p.tokens < (token + kTileTokens) * kTileRows; ++fetched) {
          for (size_t at = 0; at < lesser<size_t>(kBytes, p.row_bytes); at += kCacheLine) {
            __builtin_prefetch(ahead + fetched * p.row_bytes + at, 0, 2);
          }
        }
        with_count<kTileTokens>(p.tokens - token, [&](auto tokens) {
          multiply_tile<U::kUnsigned, kDepth, U::kScales, tokens.kValue>(tile, columns / kGroup, p.inputs + token,
                                                                         column / kSpan, p.out[token] + row);
        });
      }
    }
  }
}

}  // namespace
}  // namespace moebox
