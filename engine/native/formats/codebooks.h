// The formats in which a nibble picks one of 16 values.
#pragma once

#include "formats/legacy.h"
#include "formats/tables.h"

namespace moebox {

// half d, 16 bytes of nibbles
struct IQ4_NL : Format<20, 32, 18> {
  static MOEBOX_INLINE void decode(const u8* block, int, Group& out) {
    out.set(read_half(block));
    for (int i = 0; i < kGroup; ++i) out.code[i] = tables.iq4[nibble(block + 2, i)];
  }
};

// half d, the top two bits of 8 scales, their nibbles, then 16 bytes of nibbles for each group
struct IQ4_XS : Format<23, 256, 136> {
  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    const int scale = (read<u32>(block + 4) >> 4 * group & 15) | (read<u16>(block + 2) >> 2 * group & 3) << 4;
    out.set(read_half(block) * (scale - 32));
    for (int i = 0; i < kGroup; ++i) out.code[i] = tables.iq4[nibble(block + 8 + 16 * group, i)];
  }
};

// a byte e, for a scale of 2^(e - 127); 16 bytes of nibbles
struct MXFP4 : Format<39, 32, 17> {
  static MOEBOX_INLINE void decode(const u8* block, int, Group& out) {
    out.set(float_from_bits(block[0] < 2 ? 0x00200000u << block[0] : (block[0] - 1u) << 23));
    for (int i = 0; i < kGroup; ++i) out.code[i] = tables.fp4[nibble(block + 1, i)];
  }
};

// 4 scales in E4M3, then 8 bytes for each: the low nibbles are 8 weights, and the high nibbles the next 8
struct NVFP4 : Format<40, 64, 36> {
  // Seven bits up, E4M3 is a half that is 256 times too small. Its NaN stands for zero.
  static MOEBOX_INLINE float scale(u8 byte) { return byte == 0x7f ? 0 : 128 * float_from_half((byte & 0x7f) << 7); }

  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    out.set_halves(scale(block[2 * group]), scale(block[2 * group + 1]));
    for (int i = 0; i < kGroup; ++i) {
      out.code[i] = tables.fp4[block[4 + 16 * group + i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4) & 15];
    }
  }
};

}  // namespace moebox
