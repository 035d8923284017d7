// The formats with blocks of 32 weights. `decode` gives the group of that index within a block.
#pragma once

#include "formats/scalars.h"

namespace moebox {

// Of 16 bytes, the low nibbles are weights 0 to 15 and the high nibbles 16 to 31.
MOEBOX_INLINE int nibble(const u8* bytes, int i) { return bytes[i % 16] >> (i / 16 * 4) & 15; }

// half d, 16 bytes of nibbles
struct Q4_0 : Format<2, 32, 18> {
  static MOEBOX_INLINE void decode(const u8* block, int, Group& out) {
    out.set(read_half(block));
    for (int i = 0; i < kGroup; ++i) out.code[i] = nibble(block + 2, i) - 8;
  }
};

// half d, half offset, 16 bytes of nibbles
struct Q4_1 : Format<3, 32, 20> {
  static MOEBOX_INLINE void decode(const u8* block, int, Group& out) {
    out.set(read_half(block), -read_half(block + 2));
    for (int i = 0; i < kGroup; ++i) out.code[i] = nibble(block + 4, i);
  }
};

// Of 32 fifth bits, followed by 16 bytes of nibbles.
MOEBOX_INLINE int five_bits(const u8* bytes, int i) { return nibble(bytes + 4, i) | (bytes[i / 8] >> i % 8 & 1) << 4; }

// half d, 32 fifth bits, 16 bytes of nibbles
struct Q5_0 : Format<6, 32, 22> {
  static MOEBOX_INLINE void decode(const u8* block, int, Group& out) {
    out.set(read_half(block));
    for (int i = 0; i < kGroup; ++i) out.code[i] = five_bits(block + 2, i) - 16;
  }
};

// half d, half offset, 32 fifth bits, 16 bytes of nibbles
struct Q5_1 : Format<7, 32, 24> {
  static MOEBOX_INLINE void decode(const u8* block, int, Group& out) {
    out.set(read_half(block), -read_half(block + 2));
    for (int i = 0; i < kGroup; ++i) out.code[i] = five_bits(block + 4, i);
  }
};

// half d, 32 signed bytes
struct Q8_0 : Format<8, 32, 34> {
  static MOEBOX_INLINE void decode(const u8* block, int, Group& out) {
    out.set(read_half(block));
    for (int i = 0; i < kGroup; ++i) out.code[i] = block[2 + i];
  }
};

}  // namespace moebox
