// The formats whose weights are -d, 0 or d.
#pragma once

#include "formats/kquants.h"

namespace moebox {

// Runs of 32, 16 and 4 bytes, then half d. A byte is a fraction in base 3, and digit k of each byte of a run comes
// before any digit k + 1. The first two runs have five digits to a byte, and the last has four.
struct TQ1_0 : Format<34, 256, 54> {
  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    constexpr u8 kPowers[] = {1, 3, 9, 27, 81};
    out.set(read_half(block + 52));
    for (int i = 0; i < kGroup; ++i) {
      const int at = group * kGroup + i;
      const int start = at < 160 ? 0 : at < 240 ? 32 : 48, run = at < 160 ? 32 : at < 240 ? 16 : 4;
      const u8 fraction = block[start + (at - 5 * start) % run] * kPowers[(at - 5 * start) / run];
      out.code[i] = (fraction * 3 >> 8) - 1;
    }
  }
};

// 64 bytes of bit pairs, half d
struct TQ2_0 : Format<35, 256, 66> {
  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    out.set(read_half(block + 64));
    for (int i = 0; i < kGroup; ++i) out.code[i] = two_bits(block, group, i) - 1;
  }
};

}  // namespace moebox
