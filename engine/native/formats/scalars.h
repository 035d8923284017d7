// What every block format is built from. The files of this folder include no system header, so that a GPU compiler
// without any can build them too.
#pragma once

// Always inlined: a copy compiled for one instruction set must never be the one that the linker keeps for another.
#ifdef __CUDACC__
#define MOEBOX_INLINE __device__ __forceinline__
#define MOEBOX_GLOBAL __device__
#else
#define MOEBOX_INLINE inline __attribute__((always_inline))
#define MOEBOX_GLOBAL inline
#endif

namespace moebox {

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

inline constexpr int kGroup = 32;

// 32 consecutive weights of any block format, without loss: weight i is scale[i / 16] * code[i] - min[i / 16].
struct Group {
  i8 code[kGroup];
  float scale[2];
  float min[2];

  MOEBOX_INLINE void set(float both_scales, float both_mins = 0) {
    scale[0] = scale[1] = both_scales;
    min[0] = min[1] = both_mins;
  }

  MOEBOX_INLINE void set_halves(float first_scale, float last_scale) {
    scale[0] = first_scale, scale[1] = last_scale;
    min[0] = min[1] = 0;
  }
};

// Blocks are packed, so a field has no alignment.
template <class T>
MOEBOX_INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

MOEBOX_INLINE float float_from_bits(u32 bits) { return read<float>(&bits); }

MOEBOX_INLINE float float_from_half(u32 bits) {
  const u32 magnitude = bits & 0x7fff;
  const float value = magnitude < 0x0400   ? static_cast<float>(magnitude) * 0x1p-24f
                      : magnitude < 0x7c00 ? float_from_bits((magnitude << 13) + (112u << 23))
                                           : float_from_bits(magnitude << 13 | 0x7f800000);
  return float_from_bits(read<u32>(&value) | (bits & 0x8000) << 16);
}

MOEBOX_INLINE float read_half(const u8* source) { return float_from_half(read<u16>(source)); }

// A format's number in GGUF, and the weights and bytes in one of its blocks.
template <int Type, int Values, int Bytes>
struct Format {
  static constexpr int kType = Type, kValues = Values, kBytes = Bytes;
};

}  // namespace moebox
