// Products with F32, F16 and BF16 weights, which are widened in registers. The activations stay float32.
#pragma once

#include "kernels/vectors.h"

namespace moebox {
namespace {

// out[t][r] for Rows rows and Tokens inputs. The rows at `ahead`, if any, are prefetched at the same pace.
template <class F, int Rows, int Tokens>
MOEBOX_INLINE void float_tile(const u8* weights, size_t row_bytes, int columns, const void* const* inputs, float* out,
                              size_t out_stride, const u8* ahead) {
  Floats sums[Tokens][Rows] = {};
  auto step = [&](int column, int lanes) __attribute__((always_inline)) {
    Floats w[Rows];
    MOEBOX_UNROLL for (int r = 0; r < Rows; ++r) {
      const u8* source = weights + r * row_bytes + size_t{F::kBytes} * column;
      w[r] = lanes == kLanes ? widen(F{}, source) : widen_some(F{}, source, lanes);
    }
    MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Floats x = load_some(static_cast<const float*>(inputs[t]) + column, lanes);
      MOEBOX_UNROLL for (int r = 0; r < Rows; ++r) sums[t][r] += w[r] * x;
    }
  };
  constexpr int kLine = kCacheLine / F::kBytes;
  int column = 0;
  for (; column + kLine <= columns; column += kLine) {
    if (ahead) {
      MOEBOX_UNROLL for (int r = 0; r < Rows; ++r) __builtin_prefetch(ahead + r * kCacheLine);
      ahead += Rows * kCacheLine;
    }
    MOEBOX_UNROLL for (int i = 0; i < kLine; i += kLanes) step(column + i, kLanes);
  }
  for (; column + kLanes <= columns; column += kLanes) step(column, kLanes);
  if (column < columns) step(column, columns - column);
  MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
    MOEBOX_UNROLL for (int r = 0; r < Rows; ++r) out[t * out_stride + r] = total(sums[t][r]);
  }
}

template <class F>
void multiply_floats(const Product& p) {
  constexpr int kTokens = 4, kRows = 3;  // with their operands, 16 registers
  for (int token = 0; token < p.tokens; token += kTokens) {
    with_count<kTokens>(p.tokens - token, [&](auto tokens) {
      for (int row = 0; row < p.rows; row += kRows) {
        const u8* weights = p.weights + row * p.row_bytes;
        const u8* ahead = row + kRows < p.rows ? weights + kRows * p.row_bytes : p.next;
        with_count<kRows>(p.rows - row, [&](auto rows) {
          float_tile<F, rows.kValue, tokens.kValue>(weights, p.row_bytes, p.columns, p.inputs + token,
                                                    p.out[token] + row, kProductRows, ahead);
        });
      }
    });
  }
}

}  // namespace
}  // namespace moebox
