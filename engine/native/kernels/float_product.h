// Products with F32, F16 and BF16 weights, which are widened in registers. The activations stay float32.
#pragma once

#include "kernels/strips.h"

namespace moebox {
namespace {

// Calls put(token, row, product) for Rows rows and Tokens inputs, and at_line(byte) as it starts on a line of each row.
template <class F, int Rows, int Tokens, class AtLine, class Put>
MOEBOX_INLINE void float_tile(const u8* weights, size_t row_bytes, int columns, const void* const* inputs,
                              AtLine at_line, Put put) {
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
    at_line(column * F::kBytes);
    MOEBOX_UNROLL for (int i = 0; i < kLine; i += kLanes) step(column + i, kLanes);
  }
  for (; column + kLanes <= columns; column += kLanes) step(column, kLanes);
  if (column < columns) step(column, columns - column);
  MOEBOX_UNROLL for (int t = 0; t < Tokens; ++t) {
    MOEBOX_UNROLL for (int r = 0; r < Rows; ++r) put(t, r, total(sums[t][r]));
  }
}

template <class F>
void multiply_floats(const Product& p) {
  for (int token = 0; token < p.tokens; token += kFewTokens) {
    with_count<kFewTokens>(p.tokens - token, [&](auto tokens) {
      constexpr int kRows = tokens.kValue > 2 ? 3 : kMostStrips;  // with their operands, 16 registers
      const Strips strips(p, kRows);
      for (int row = 0; row < strips.length; ++row) {
        with_count<kRows>(strips.with(row), [&](auto rows) {
          constexpr int kCount = rows.kValue;
          const ptrdiff_t start = row * p.row_bytes;
          auto prefetch = [&](int byte) __attribute__((always_inline)) {
            const u8* ahead = p.weights + start + byte + strips.ahead(start + byte);
            MOEBOX_UNROLL for (int r = 0; r < kCount; ++r) __builtin_prefetch(ahead + r * strips.bytes);
          };
          float_tile<F, kCount, tokens.kValue>(
              p.weights + start, strips.bytes, p.columns, p.inputs + token, prefetch,
              [&](int t, int r, float product) { p.out[token + t][r * strips.length + row] = product; });
        });
      }
    });
  }
}

}  // namespace
}  // namespace moebox
