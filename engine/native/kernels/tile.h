// Products with many tokens, as in prefill. A tile of 16 rows is unpacked once, without loss, into a layout that is the
// same for all formats and instruction sets, and then multiplied by every token. Integer throughput sets the pace.
//
// A step of a tile is four consecutive codes of each row. Times four broadcast activations, the 32-bit lanes of a
// vector are rows, so that nothing is ever summed across lanes. It is also the layout that AMX takes.
#pragma once

#include "kernels/vectors.h"

namespace moebox {
namespace {

constexpr int kTileRows = 16;
constexpr int kTileSpans = 4;  // so that a tile stays in the first-level cache
constexpr int kSteps = kGroup / 4;
constexpr int kSides = kTileRows / kLanes;  // the vectors in a step

template <class F>
constexpr int kSpanBytes = kSpan / F::kValues * F::kBytes;

using TileStep = i8[kTileRows][4];

// A weight is scale * code - min. Where a group has two scales, [0] is for its first 16 weights and [1] for its last.
struct alignas(64) TileGroup {
  TileStep codes[kSteps];
  float scale[2][kTileRows];
  union {
    float min[2][kTileRows];
    int negatives[kTileRows];  // of signed codes on x86, which have no minimum: the sum of those below zero
  };
};
static_assert(sizeof(TileGroup) * kTileSpans * kSpanGroups <= kTileScratch);

// Some groups of a tile, and the tokens that it is to be multiplied by. The products are added to out[token][0 to 15].
struct TileProduct {
  const TileGroup* tile;
  int groups;
  const void* const* inputs;
  int first_span;
  int tokens;
  float* out;
};

MOEBOX_INLINE Ints four_inputs(const Span& span, int at) { return read<int>(span.code + at) - Ints{}; }

// `before` plus the product that has these integer sums: one side of part `s` of a group, with a token's group `g`.
template <int Scales, bool HasMin>
MOEBOX_INLINE Floats add_scaled(Floats before, Ints sums, const TileGroup& w, int side, int s, const Span& x, int g) {
  if (HasMin) before -= load(w.min[s] + side * kLanes) * (Scales == 1 ? x.sum[g] : x.half_sum[s][g]);
  return before + __builtin_convertvector(sums, Floats) * (load(w.scale[s] + side * kLanes) * x.scale[g]);
}

// A micro-kernel in vector registers. `Sums` is its instruction set's way of summing some steps for a few tokens.
template <class Sums, int Scales, bool HasMin>
struct VectorTiles {
  static constexpr int kTokens = Sums::kTokens;

  static MOEBOX_INLINE void multiply(const TileProduct& p) {
    with_count<kTokens>(p.tokens, [&](auto tokens) { run<tokens.kValue>(p.tile, p.groups, p); });
  }

  template <int Tokens>
  static void run(const TileGroup* tile, int groups, const TileProduct& p) {
    constexpr int kStepsOfScale = kSteps / Scales;
    constexpr bool kHeld = 2 * Tokens * kSides <= kRegisters - 8;  // there are registers for the float sums too
    float* const out = p.out;
    auto place = [&](int t, int side) { return out + t * kProductRows + side * kLanes; };
    const Span* x[Tokens];
    Floats held[Tokens][kSides] = {};
    MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const Span*>(p.inputs[t]) + p.first_span;
    for (; groups > 0; groups -= kSpanGroups) {
      const int count = lesser(groups, kSpanGroups);
      _Pragma("GCC unroll 1") for (int g = 0; g < count; ++g, ++tile) {
        MOEBOX_UNROLL for (int s = 0; s < Scales; ++s) {
          Ints sums[Tokens][kSides];
          Sums::template sum<kStepsOfScale>(*tile, s * kStepsOfScale, x, g * kGroup + 4 * s * kStepsOfScale, sums);
          MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
            MOEBOX_UNROLL for (int side = 0; side < kSides; ++side) {
              const Floats before = kHeld ? held[t][side] : load(place(t, side));
              const Floats after = add_scaled<Scales, HasMin>(before, sums[t][side], *tile, side, s, *x[t], g);
              kHeld ? void(held[t][side] = after) : store(place(t, side), after);
            }
          }
        }
      }
      MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t)++ x[t];
    }
    MOEBOX_UNROLL for (int t = 0; kHeld && t < Tokens; ++t) {
      MOEBOX_UNROLL for (int side = 0; side < kSides; ++side)
          store(place(t, side), load(place(t, side)) + held[t][side]);
    }
  }
};

// Sums with an instruction that adds four products of bytes to each lane, which `Quads::add` names.
template <class Quads, int Tokens>
struct QuadSums {
  static constexpr int kTokens = Tokens;

  template <int Steps, int Count>
  static MOEBOX_INLINE void sum(const TileGroup& group, int first_step, const Span* const (&x)[Count], int at,
                                Ints (&sums)[Count][kSides]) {
    MOEBOX_UNROLL for (int step = 0; step < Steps; ++step) {
      MOEBOX_UNROLL for (int t = 0; t < Count; ++t) {
        MOEBOX_UNROLL for (int side = 0; side < kSides; ++side) {
          const Ints weights = read<Ints>(group.codes[first_step + step][side * kLanes]);
          sums[t][side] = Quads::add(step ? sums[t][side] : Ints{}, weights, four_inputs(*x[t], at + 4 * step));
        }
      }
    }
  }
};

// Unpacks one span of up to 16 rows into a tile's groups. Missing rows repeat the last. No byte from `end` on is read.
using UnpackSpan = void (*)(const u8* weights, size_t row_bytes, int rows, int groups, const u8* end, TileGroup* out);

template <class Micro>
void multiply_by_tiles(const Product& p, UnpackSpan unpack, size_t span_bytes) {
  constexpr int kColumns = kTileSpans * kSpan;
  const size_t tile_bytes = kTileSpans * span_bytes;
  TileGroup* const tile = static_cast<TileGroup*>(p.scratch);
  for (int t = 0; t < p.tokens; ++t) __builtin_memset(p.out[t], 0, sizeof(float) * kProductRows);

  for (int column = 0; column < p.columns; column += kColumns) {
    const int groups = lesser(kColumns, p.columns - column) / kGroup;
    const u8* const top = p.weights + column / kColumns * tile_bytes;
    for (int row = 0; row < p.rows; row += kTileRows) {
      for (int group = 0; group < groups; group += kSpanGroups) {
        unpack(top + row * p.row_bytes + group / kSpanGroups * span_bytes, p.row_bytes, p.rows - row, groups - group,
               p.weights + p.rows * p.row_bytes, tile + group);
      }

      // The next tile's rows are fetched while this one is multiplied.
      const u8* ahead = row + kTileRows < p.rows        ? top + (row + kTileRows) * p.row_bytes
                        : column + kColumns < p.columns ? top + tile_bytes
                                                        : p.next;
      for (int token = 0, fetched = 0; token < p.tokens; token += Micro::kTokens) {
        for (; fetched < kTileRows && fetched * p.tokens < (token + Micro::kTokens) * kTileRows; ++fetched) {
          for (size_t at = 0; at < lesser(tile_bytes, p.row_bytes); at += kCacheLine) {
            __builtin_prefetch(ahead + fetched * p.row_bytes + at, 0, 2);
          }
        }
        Micro::multiply({tile, groups, p.inputs + token, column / kSpan, p.tokens - token, p.out[token] + row});
      }
    }
  }
}

}  // namespace
}  // namespace moebox
