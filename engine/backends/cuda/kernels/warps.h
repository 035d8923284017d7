// Reductions over the lanes of a warp and the warps of a block. Every thread takes part, and gets the result.
#pragma once

#include "formats/scalars.h"

// An array stays in registers only if every loop over it is unrolled.
#define MOEBOX_UNROLLED _Pragma("unroll")

namespace moebox {

inline constexpr u32 kAllLanes = 0xffffffff;

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

MOEBOX_INLINE int lane_index() { return threadIdx.x % kWarp; }
MOEBOX_INLINE int warp_index() { return threadIdx.x / kWarp; }

// Over each run of `Lanes` lanes.
template <int Lanes = kWarp, class T>
MOEBOX_INLINE T lanes_sum(T value) {
  MOEBOX_UNROLLED for (int step = Lanes / 2; step; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int Lanes = kWarp, class T>
MOEBOX_INLINE T lanes_max(T value) {
  MOEBOX_UNROLLED for (int step = Lanes / 2; step; step /= 2) {
    const T other = __shfl_xor_sync(kAllLanes, value, step);
    value = other > value ? other : value;
  }
  return value;
}

// A warp's result in the lane of its number, and zero in the other lanes. At most once in a kernel.
template <class T>
MOEBOX_INLINE T across_warps(T value) {
  __shared__ T results[kWarp];
  if (lane_index() == 0) results[warp_index()] = value;
  __syncthreads();
  return lane_index() < blockDim.x / kWarp ? results[lane_index()] : 0;
}

// A value's size, as an integer that orders the same way. A NaN is the largest, and so it reaches any scale.
MOEBOX_INLINE u32 size_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

}  // namespace moebox
