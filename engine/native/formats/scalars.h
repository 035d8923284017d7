// What every block format is built from. The files of this folder include no system header, so that a GPU compiler
// without any can build them too.
#pragma once

#include "constants.h"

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

inline constexpr int kGroupWords = kGroup / 4;
inline constexpr u32 kEachByte = 0x01010101;

// 32 consecutive weights of any block format, without loss: weight i is scale[i / 16] * code[i] - min[i / 16].
// Formats make the codes four at a time, since a GPU has no cheaper way to work on bytes.
struct Group {
  union {
    i8 code[kGroup];
    u32 word[kGroupWords];
  };
  float scale[2];
  float min[2];
  bool halves, mins;  // whether the halves may differ, and the minimums not be zero: constants, once inlined

  MOEBOX_INLINE void set(float both_scales) {
    set_halves(both_scales, both_scales);
    halves = false;
  }

  MOEBOX_INLINE void set(float both_scales, float both_mins) {
    set(both_scales);
    min[0] = min[1] = both_mins;
    mins = true;
  }

  MOEBOX_INLINE void set_halves(float first_scale, float last_scale) {
    scale[0] = first_scale, scale[1] = last_scale;
    min[0] = min[1] = 0;
    halves = true, mins = false;
  }
};

// Subtracts from each of four bytes, which are below 128.
MOEBOX_INLINE u32 each_less(u32 bytes, u32 amount) { return (bytes + (128 - amount) * kEachByte) ^ 0x80808080; }

// The low four bits, one to a byte.
MOEBOX_INLINE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081 & kEachByte; }

template <int N>
struct WordRun {
  u32 at[N];
};

#ifdef __CUDACC__

// A GPU faults on a misaligned load. Every field wider than a byte starts on an even address.
template <class T>
MOEBOX_INLINE T read(const void* source) {
  if constexpr (sizeof(T) == 1) return __ldg(static_cast<const u8*>(source));
  u64 bits = 0;
  for (int i = 0; 2 * i + 1 < sizeof(T); ++i) bits |= u64{__ldg(static_cast<const u16*>(source) + i)} << 16 * i;
  return bits;
}

// With the widest loads that the alignment allows. Below four bytes, it loads the aligned pairs of words that hold the
// run, and shifts it out of them.
template <int N, int Alignment>
MOEBOX_INLINE WordRun<N> read_words(const void* source) {
  WordRun<N> out;
  if constexpr (Alignment % 16 == 0 && N % 4 == 0) {
    for (int i = 0; i < N; i += 4) {
      const uint4 four = __ldg(static_cast<const uint4*>(source) + i / 4);
      out.at[i] = four.x, out.at[i + 1] = four.y, out.at[i + 2] = four.z, out.at[i + 3] = four.w;
    }
  } else if constexpr (Alignment % 8 == 0 && N % 2 == 0) {
    for (int i = 0; i < N; i += 2) {
      const uint2 two = __ldg(static_cast<const uint2*>(source) + i / 2);
      out.at[i] = two.x, out.at[i + 1] = two.y;
    }
  } else if constexpr (Alignment % 4 == 0) {
    for (int i = 0; i < N; ++i) out.at[i] = __ldg(static_cast<const u32*>(source) + i);
  } else if constexpr (N == 1) {
    out.at[0] = read<u32>(source);
  } else {
    const u32 skipped = reinterpret_cast<u64>(source) % 8;
    const u8* first = static_cast<const u8*>(source) - skipped;
    const WordRun<N> body = read_words<N, 8>(first);
    const WordRun<2> end = read_words<2, 8>(first + (skipped ? 4 * N : 0));
    u32 whole[N + 1];
    for (int i = 0; i <= N; ++i) {
      const u32 here = i < N ? body.at[i % N] : end.at[0], next = i + 1 < N ? body.at[(i + 1) % N] : end.at[i / N];
      whole[i] = skipped < 4 ? here : next;
    }
    for (int i = 0; i < N; ++i) out.at[i] = __funnelshift_r(whole[i], whole[i + 1], 8 * skipped);
  }
  return out;
}

MOEBOX_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }

#else

// Blocks are packed, so a field has no alignment.
template <class T>
MOEBOX_INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <int N, int Alignment>
MOEBOX_INLINE WordRun<N> read_words(const void* source) {
  return read<WordRun<N> >(source);
}

MOEBOX_INLINE float float_from_bits(u32 bits) { return read<float>(&bits); }

#endif

// Of the low 16 bits.
MOEBOX_INLINE float float_from_half(u32 bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(bits)));
  return value;
#elif defined(__F16C__)
  using Halves = short __attribute__((vector_size(16)));
  return __builtin_ia32_vcvtph2ps(Halves{static_cast<short>(bits)})[0];
#else
  const u32 magnitude = bits & 0x7fff;
  const float value = magnitude < 0x0400   ? static_cast<float>(magnitude) * 0x1p-24f
                      : magnitude < 0x7c00 ? float_from_bits((magnitude << 13) + (112u << 23))
                                           : float_from_bits(magnitude << 13 | 0x7f800000);
  return float_from_bits(__builtin_bit_cast(u32, value) | (bits & 0x8000) << 16);
#endif
}

MOEBOX_INLINE float read_half(const u8* source) { return float_from_half(read<u16>(source)); }

// A format's number in GGUF, and the weights and bytes in one of its blocks.
template <int Type, int Values, int Bytes>
struct Format {
  static constexpr int kType = Type, kValues = Values, kBytes = Bytes;

  // One of the runs of N words that start at byte At. On a GPU, a tensor starts on a multiple of 16 bytes.
  template <int N, int At>
  static MOEBOX_INLINE WordRun<N> words(const u8* block, int run = 0) {
    constexpr int kOffsets = Bytes | At | 4 * N | 16;
    return read_words<N, (kOffsets & -kOffsets)>(block + At + 4 * N * run);
  }
};

}  // namespace moebox
