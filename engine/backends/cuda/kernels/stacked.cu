// Products of many tokens with a stack of matrices: the experts, or a matrix for each head.
//
// A block decodes 128 rows into shared memory, a few groups at a time, and multiplies them with up to 64 tokens. So one
// launch serves every expert, whatever the routing, and no weight is expanded in VRAM. The tile's upper 64 rows come
// from `first`, and its lower 64 from `second`: a gate and its up, or more rows of the same matrix.
#include "activations.h"
#include "fragments.h"
#include "matrices.h"
#include "routing.h"

namespace moebox {

enum Product {
  kGated,      // the experts' gate and up: a row of x for each token, and of out for each sorted pair
  kDownward,   // the experts' down: a row of both for each sorted pair
  kByHead,     // a row of both for each head of each token
  kTransposed  // the same, with the transposes of the stored matrices
};

struct Stacked {
  float* out;
  const void* x;        // halves with their scales, or floats
  const float* scales;  // or null
  int depth, x_stride;
  int first_row, rows;  // the outputs that this launch makes, which are a row of `out`
  Matrix first, second;
  Gating gating;
  Routing routing;
  Sorted sorted;
  int tokens, head_bytes;  // by head
};

// An expert's tiles are numbered from here. That leaves room for all of them, and needs no table of its own.
MOEBOX_INLINE int first_tile(const Sorted& sorted, int expert) {
  return (sorted.starts[expert] - sorted.starts[sorted.first]) / kStackedTokens + expert - sorted.first;
}

MOEBOX_INLINE int expert_of_tile(const Sorted& sorted, int tile) {
  int low = sorted.first, high = sorted.end;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (first_tile(sorted, middle) <= tile ? low : high) = middle;
  }
  return low;
}

// This thread's row of the tile, from column `at` of the matrix. Whatever lies past the depth meets zeros.
template <class F, int Depth, class Element>
MOEBOX_INLINE void decode_row(Element* target, const u8* row, int at, int depth) {
  constexpr int kAhead = 256;
  if (at + kAhead < depth) prefetch(row + (at + kAhead) * F::kBytes / F::kValues);
  MOEBOX_UNROLLED for (int g = 0; g < Depth / kGroup; ++g) {
    float values[4][8];
    widen<F>(row, at / kGroup + g, depth, values);
    MOEBOX_UNROLLED for (int k = 0; k < 4; ++k) put(target + g * kGroup + 8 * k, values[k]);
  }
}

// Stored rows from `at` on become the tile's columns.
template <class F, int Depth, int Stride, class Element>
MOEBOX_INLINE void decode_columns(Element (*tile)[Stride], const Stacked& a, const u8* data, int row, int at) {
  for (int index = threadIdx.x; index < Depth * kStackedRows / kGroup; index += kStackedRows) {
    const int k = index % Depth, group = index / Depth;
    float values[4][8];
    widen<F>(row_of(a.first, data, at + k), row / kGroup + group, a.rows, values);
    MOEBOX_UNROLLED for (int i = 0; i < kGroup; ++i) put_one(&tile[group * kGroup + i][k], values[i / 8][i % 8]);
  }
}

// blockIdx.x is a tile of rows, y a tile of tokens, and z a head.
template <class Element, Product Kind, class First, class Second>
__global__ void __launch_bounds__(kStackedRows, 3) stacked(const Stacked a) {
  constexpr bool kExperts = Kind == kGated || Kind == kDownward, kHalves = kSame<Element, Half>;
  constexpr int kDepth = 128 / sizeof(Element), kStride = kDepth + kPadding<Element>, kHalf = kStackedRows / 2;
  __shared__ __align__(16) Element weights[kStackedRows][kStride];
  __shared__ __align__(16) Element inputs[kStackedTokens][kStride];
  __shared__ int input_rows[kStackedTokens];
  __shared__ float scales[kStackedTokens];

  const bool lower = threadIdx.x >= kHalf;
  int member = blockIdx.z, start = blockIdx.y * kStackedTokens, count = a.tokens - start, base = 0;
  const u8* data = a.first.data + static_cast<u64>(member) * a.head_bytes;
  if constexpr (kExperts) {
    member = expert_of_tile(a.sorted, blockIdx.y), base = a.sorted.starts[a.sorted.first];
    start = a.sorted.starts[member] + (blockIdx.y - first_tile(a.sorted, member)) * kStackedTokens;
    count = a.sorted.starts[member + 1] - start;
    if (count <= 0 || !is_hit(a.routing, member)) return;
    data = matrix_of(a.routing, member, Kind == kDownward ? kDown : lower ? kUp : kGate);
  }
  count = min(count, kStackedTokens);
  const auto output_row = [&](int token) -> int {
    return kExperts ? start + token - base : (start + token) * gridDim.z + member;
  };
  if (threadIdx.x < count) {
    input_rows[threadIdx.x] =
        Kind == kGated ? a.sorted.pairs[start + threadIdx.x] / a.routing.active : output_row(threadIdx.x);
    scales[threadIdx.x] = kHalves ? a.scales[input_rows[threadIdx.x]] : 1;
  }
  __syncthreads();

  const int row = blockIdx.x * (Kind == kGated ? kHalf : kStackedRows);
  const u8* const own = Kind == kGated && lower ? row_of(a.second, data, row + threadIdx.x - kHalf)
                                                : row_of(a.first, data, a.first_row + row + threadIdx.x);
  constexpr int kOctets = kDepth / 8, kFetches = kStackedTokens * kOctets / kStackedRows;
  const int column = threadIdx.x % kOctets * 8;
  const bool wide = kHalves || (is_wide(a.x, a.depth) && a.x_stride % 4 == 0);
  float sums[2][kStackedTokens / 8][4] = {};
  for (int at = 0; at < a.depth; at += kDepth) {
    Octet<typename FormatOf<Element>::Type> fetched[kFetches];
    MOEBOX_UNROLLED for (int i = 0; i < kFetches; ++i) {
      const int token = (i * kStackedRows + threadIdx.x) / kOctets;
      const u64 input = input_rows[min(token, count - 1)];
      fetched[i].fetch(static_cast<const Element*>(a.x) + input * a.x_stride, at + column, token < count ? a.depth : 0,
                       wide);
    }
    if constexpr (Kind == kTransposed) {
      decode_columns<First, kDepth>(weights, a, data, row, at);
    } else if (kSame<First, Second> || !lower) {
      decode_row<First, kDepth>(weights[threadIdx.x], own, at, a.depth);
    } else {
      decode_row<Second, kDepth>(weights[threadIdx.x], own, at, a.depth);
    }
    MOEBOX_UNROLLED for (int i = 0; i < kFetches; ++i)
        put(&inputs[(i * kStackedRows + threadIdx.x) / kOctets][column], fetched[i]);
    __syncthreads();
    multiply<false>(sums, Tile<Element>{weights[16 * warp_index()], kStride}, kHalf, Tile<Element>{inputs[0], kStride},
                    kDepth, count);
    __syncthreads();
  }

  MOEBOX_UNROLLED for (int half = 0; half < 2; ++half) {
    const int upper = row + 16 * warp_index() + fragment_row(2 * half), below = Kind == kGated ? upper : upper + kHalf;
    const int stack = kExperts ? member : 0;
    const float factors[2] = {factor_of(a.first, stack), factor_of(a.second, stack)};
    const float biases[2] = {upper < a.rows ? bias_of(a.first, stack, a.first_row + upper) : 0,
                             below < a.rows ? bias_of(a.second, stack, a.first_row + below) : 0};
    MOEBOX_UNROLLED for (int i = 0; i < kStackedTokens / 4; ++i) {
      const int token = i / 2 * 8 + fragment_column(i);
      if (token >= count || upper >= a.rows) continue;

      const float x = sums[0][i / 2][2 * half + i % 2] * scales[token] * factors[0] + biases[0];
      const float y = sums[1][i / 2][2 * half + i % 2] * scales[token] * factors[1] + biases[1];
      float* const out = a.out + static_cast<u64>(output_row(token)) * a.rows;
      out[upper] = Kind == kGated ? gated(a.gating, x, y) : x;
      if (Kind != kGated && below < a.rows) out[below] = y;
    }
  }
}

}  // namespace moebox
