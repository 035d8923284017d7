// Rows of activations, which quantised weights meet as int8 with a float32 scale for each group of 32.
//
// A quantised row is three planes with 16 bytes for each group, so that a warp reads each in whole lines: the first 16
// codes, the last 16, and four floats: the scale, the sums of the two halves' values, and one unused.
#pragma once

#include "warps.h"

namespace moebox {

struct Output {
  float* values;     // or null
  uint4* quantised;  // or null; if not, the width is a multiple of 32
  int width;
};

// A warp calls it together, for 32 columns in a run.
MOEBOX_INLINE void emit(const Output& out, u64 row, int column, float value) {
  if (out.values) out.values[row * out.width + column] = value;
  if (!out.quantised) return;
  const float largest = __uint_as_float(lanes_max(size_bits(value))), scale = largest / 127;
  const int code = largest > kNegligible ? __float2int_rn(value * (127 / largest)) : 0;
  const int groups = out.width / kGroup, half = lane_index() / 16, sum = lanes_sum<16>(code);
  uint4* const group = out.quantised + row * 3 * groups + column / kGroup;
  reinterpret_cast<i8*>(group + half * groups)[lane_index() % 16] = code;
  float* const numbers = reinterpret_cast<float*>(group + 2 * groups);
  if (lane_index() == 0) numbers[0] = scale;
  if (lane_index() % 16 == 0) numbers[1 + half] = scale * sum;
}

MOEBOX_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct Gating {
  float slope, limit, shift, cubic;
};

// Not fminf, which would hide a NaN.
MOEBOX_INLINE float gated(const Gating& gating, float g, float u) {
  g = g > gating.limit ? gating.limit : g;
  u = u > gating.limit ? gating.limit : u < -gating.limit ? -gating.limit : u;
  return g * sigmoid(g * (gating.slope + gating.cubic * g * g)) * (u + gating.shift);
}

}  // namespace moebox
