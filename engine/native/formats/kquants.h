// The K-quants: blocks of 256 weights, whose groups have small integer scales under one or two halves.
#pragma once

#include "formats/scalars.h"

namespace moebox {

// Of 64 bytes, of which each 32 hold four groups, the lowest bits first.
MOEBOX_INLINE int two_bits(const u8* bytes, int group, int i) {
  return bytes[group / 4 * 32 + i] >> (group % 4 * 2) & 3;
}

// 16 bytes of a scale (low nibble) and a minimum, 64 bytes of bit pairs, half d, half dmin
struct Q2_K : Format<10, 256, 84> {
  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    for (int i = 0; i < kGroup; ++i) out.code[i] = two_bits(block + 16, group, i);
    for (int half = 0; half < 2; ++half) {
      out.scale[half] = read_half(block + 80) * (block[2 * group + half] & 15);
      out.min[half] = read_half(block + 82) * (block[2 * group + half] >> 4);
    }
  }
};

// 32 bytes of third bits (bit g for group g), 64 bytes of bit pairs, 12 bytes of scales, half d
struct Q3_K : Format<11, 256, 110> {
  // Four of the sixteen scales, plus 32, a byte each: their nibbles are in the first 8 bytes, their top bits in the
  // last 4.
  static MOEBOX_INLINE u32 four_scales(const u8* block, int quarter) {
    return (read<u32>(block + 96 + quarter % 2 * 4) >> (quarter / 2 * 4) & 0x0f0f0f0f) |
           (read<u32>(block + 104) >> 2 * quarter & 0x03030303) << 4;
  }

  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    for (int i = 0; i < kGroup; ++i) out.code[i] = (two_bits(block + 32, group, i) | (block[i] >> group & 1) << 2) - 4;
    const u32 both = four_scales(block, group / 2) >> (group % 2 * 16);
    const float d = read_half(block + 108);
    out.set_halves(d * (static_cast<u8>(both) - 32), d * (static_cast<u8>(both >> 8) - 32));
  }
};

// The eight scales (which = 0) or minimums (1) of Q4_K and Q5_K, a byte each. They are packed in three words: the first
// four scales and the first four minimums in the low 6 bits of a byte each, and then a nibble of each of the others,
// whose top two bits fill the spare bits of the first two words.
MOEBOX_INLINE u64 six_bit_fields(const u8* packed, int which) {
  const u32 first = read<u32>(packed + 4 * which), nibbles = read<u32>(packed + 8) >> 4 * which;
  const u64 last = (nibbles & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
  return (first & 0x3f3f3f3f) | last << 32;
}

// half d, half dmin, 12 bytes of scales, 128 bytes of nibbles: each 32 bytes hold two groups, low nibbles first
struct Q4_K : Format<12, 256, 144> {
  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) { decode(block, block + 16, group, out); }

  static MOEBOX_INLINE void decode(const u8* block, const u8* nibbles, int group, Group& out) {
    out.set(read_half(block) * static_cast<u8>(six_bit_fields(block + 4, 0) >> 8 * group),
            read_half(block + 2) * static_cast<u8>(six_bit_fields(block + 4, 1) >> 8 * group));
    for (int i = 0; i < kGroup; ++i) out.code[i] = nibbles[group / 2 * 32 + i] >> (group % 2 * 4) & 15;
  }
};

// As Q4_K, with 32 bytes before the nibbles: bit g of byte i is the fifth bit of weight i of group g
struct Q5_K : Format<13, 256, 176> {
  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    Q4_K::decode(block, block + 48, group, out);
    for (int i = 0; i < kGroup; ++i) out.code[i] |= (block[16 + i] >> group & 1) << 4;
  }
};

// 128 bytes of nibbles, 64 bytes of top bit pairs, 16 signed scales, half d. Four groups share 64 and 32 of those
// bytes.
struct Q6_K : Format<14, 256, 210> {
  static MOEBOX_INLINE void decode(const u8* block, int group, Group& out) {
    const u8* low = block + group / 4 * 64 + group % 2 * 32;
    for (int i = 0; i < kGroup; ++i) {
      out.code[i] = ((low[i] >> (group / 2 % 2 * 4) & 15) | two_bits(block + 128, group, i) << 4) - 32;
    }
    const float d = read_half(block + 208);
    out.set_halves(d * read<i8>(block + 192 + 2 * group), d * read<i8>(block + 193 + 2 * group));
  }
};

}  // namespace moebox
