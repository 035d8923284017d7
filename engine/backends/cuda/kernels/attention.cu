// Attention over the paged cache, for decode and prefill, with a running softmax in base 2.
//
// A query is one head of one token. A block takes a tile of a segment's queries that share a cached head, so the cache
// is read once for them all. It goes through its share of the context 64 keys at a time, and through those in chunks of
// columns: keys and then values. Each chunk is fetched into registers while the one before is multiplied.
#include "activations.h"
#include "fragments.h"
#include "step.h"

namespace moebox {

inline constexpr int kKeys = kKeyPages * kPageTokens;
inline constexpr float kLog2E = 1.4426950408889634f, kNoPeak = -1e30f;

// What each split of the context found for each query, before the softmax is divided out.
struct Partials {
  float* values;   // [query][split][column]
  float2* totals;  // [query][split]: the peak, and the sum of weights, which is -1 if the split had no keys
  int splits;
};

struct Attend {
  float* out;           // if there is one split
  const float* q;       // [query][q_size]
  const float* q_tail;  // the rest of each query, at `tail_stride` apart
  const float* sinks;   // or null
  Partials partials;
  Step step;
  Cache cache;
  int first_row, rows;  // the tokens that this launch is for, from which queries are counted
  int q_size, tail_stride;
  int sharing;     // query heads for each cached one
  int window;      // 0 for none
  int per_output;  // whether the rows are only those whose logits are wanted
  float scale;
};

// A warp has 16 queries, and one in `Across` of the keys or of a chunk's columns. Queries that do not fit in shared
// memory whole are not `Resident`, and come a chunk at a time. In a `Latent` cache, values are the starts of the keys.
template <class Element, class F, int KeySize, int ValueSize, bool Latent, int Down, int Across, int Chunk,
          bool Resident>
struct Attention {
  static constexpr int kQueries = 16 * Down, kWarps = Down * Across, kThreads = kWarp * kWarps;
  static constexpr int kDepth = (KeySize + 15) / 16 * 16, kColumns = Chunk / Across, kOwnKeys = kKeys / Across;
  static constexpr int kKeyChunks = (KeySize + Chunk - 1) / Chunk, kValueChunks = (ValueSize + Chunk - 1) / Chunk;
  static constexpr int kKeyBytes = (KeySize + F::kValues - 1) / F::kValues * F::kBytes;
  static constexpr int kValueBytes = Latent ? kKeyBytes : (ValueSize + F::kValues - 1) / F::kValues * F::kBytes;
  static constexpr int kQueryColumns = Resident ? kDepth : Chunk, kQueryStride = kQueryColumns + kPadding<Element>;
  static constexpr int kChunkStride = Chunk + kPadding<Element>, kWeightStride = kKeys + kPadding<Element>;
  static constexpr int kKeysAtOnce = kThreads / (Chunk / 8), kFetches = kKeys / kKeysAtOnce;
  static_assert(kPageTokens % kKeysAtOnce == 0 && kColumns % 16 == 0);

  struct Shared {
    Element queries[kQueries][kQueryStride];
    Element chunk[kKeys][kChunkStride];
    Element weights[kQueries][kWeightStride];
    float numbers[Across][kQueries];
    float units[kQueries];
  };

  const Attend& a;
  Shared& shared;
  const int* table;
  int first, count;  // of the tile's queries, among those of this cached head
  int position;      // that the launch's first row would have in this segment
  int low, high;     // the keys that any of the queries sees
  Octet<F> fetched[kFetches];

  MOEBOX_INLINE int own_query(int half) const { return warp_index() / Across * 16 + fragment_row(2 * half); }
  MOEBOX_INLINE int head_of(int query) const { return blockIdx.y * a.sharing + (first + query) % a.sharing; }
  MOEBOX_INLINE int position_of(int query) const { return position + (first + query) / a.sharing; }
  MOEBOX_INLINE int oldest_seen(int query) const { return a.window ? max(position_of(query) - a.window + 1, 0) : 0; }

  MOEBOX_INLINE u64 index_of(int query) const {
    return static_cast<u64>((first + query) / a.sharing) * gridDim.y * a.sharing + head_of(query);
  }

  MOEBOX_INLINE float query_at(int query, u64 index, int column) const {
    const float* const source = Latent && column >= a.q_size ? a.q_tail + index * a.tail_stride + (column - a.q_size)
                                                             : a.q + index * a.q_size + column;
    return query < count && column < KeySize ? __ldg(source) : 0;
  }

  // A query that becomes halves is divided by the power of two that puts its largest value between 2^14 and 2^15, and
  // its scores are multiplied by it. The warp that finds a query's unit is the one that loads the query.
  MOEBOX_INLINE void find_units() {
#pragma unroll 4
    for (int query = warp_index(); query < kQueries; query += kWarps) {
      const u64 index = index_of(query);
      u32 bits = 15 << 23;
      MOEBOX_UNROLLED for (int at = 0; at < KeySize; at += kWarp) {
        bits = max(bits, size_bits(query_at(query, index, at + lane_index())));
      }
      bits = lanes_max(bits);
      if (lane_index() == 0) shared.units[query] = __uint_as_float(((bits >> 23) - 14) << 23);
    }
    __syncwarp();
  }

  MOEBOX_INLINE float unit_of(int query) const { return kSame<Element, Half> ? shared.units[query] : 1; }

  MOEBOX_INLINE void load_queries(int from) {
#pragma unroll 4
    for (int query = warp_index(); query < kQueries; query += kWarps) {
      const u64 index = index_of(query);
      const float inverse = __uint_as_float((254 << 23) - __float_as_uint(unit_of(query)));
      MOEBOX_UNROLLED for (int at = 0; at < kQueryColumns; at += kWarp) {
        const float value = query_at(query, index, from + at + lane_index()) * inverse;
        if (at + lane_index() < kQueryColumns) put_one(&shared.queries[query][at + lane_index()], value);
      }
    }
  }

  struct Pages {
    int number[2];
  };

  MOEBOX_INLINE Pages pages_at(int key) const {
    return {{key < high ? table[key / kPageTokens] : 0, key + kPageTokens < high ? table[key / kPageTokens + 1] : 0}};
  }

  // Keys that no query sees become zeros: their pages may hold anything, and a weight of 0 would not cancel a NaN.
  MOEBOX_INLINE void fetch(Pages pages, int first_key, bool values, int chunk) {
    const int size = values ? ValueSize : KeySize, row_bytes = values ? kValueBytes : kKeyBytes;
    const int key = threadIdx.x / (Chunk / 8), column = chunk * Chunk + threadIdx.x % (Chunk / 8) * 8;
    const int offset = (values && !Latent ? kPageTokens * kKeyBytes : 0) + key * row_bytes;
    const u8* const rows[2] = {cached_head(a.cache, pages.number[0], blockIdx.y) + offset,
                               cached_head(a.cache, pages.number[1], blockIdx.y) + offset};
    const int past_low = first_key + key - low;
    MOEBOX_UNROLLED for (int i = 0; i < kFetches; ++i) {
      const int later = i * kKeysAtOnce;
      const bool seen = static_cast<u32>(past_low + later) < static_cast<u32>(high - low);
      fetched[i].fetch(rows[later / kPageTokens] + later % kPageTokens * row_bytes, column, seen ? size : 0,
                       size % 8 == 0 && row_bytes % 16 == 0);
    }
  }

  MOEBOX_INLINE void put_fetched() {
    MOEBOX_UNROLLED for (int i = 0; i < kFetches; ++i) {
      put(&shared.chunk[i * kKeysAtOnce + threadIdx.x / (Chunk / 8)][threadIdx.x % (Chunk / 8) * 8], fetched[i]);
    }
  }

  // Joins a number for each of a thread's two queries over the warps that share them. It is also a barrier.
  template <class Join>
  MOEBOX_INLINE void join_warps(float (&numbers)[2], Join join) {
    MOEBOX_UNROLLED for (int half = 0; half < 2; ++half) {
      if (Across > 1 && lane_index() % 4 == 0) shared.numbers[warp_index() % Across][own_query(half)] = numbers[half];
    }
    __syncthreads();
    MOEBOX_UNROLLED for (int i = 0; Across > 1 && i < 2 * Across; ++i) {
      const float other = shared.numbers[i / 2][own_query(i % 2)];
      numbers[i % 2] = i < 2 ? other : join(numbers[i % 2], other);
    }
  }

  MOEBOX_INLINE void run() {
    low = oldest_seen(0), high = position_of(count - 1) + 1;
    const int splits = gridDim.z, tiles = (high - 1) / kKeys - low / kKeys + 1,
              share = (tiles + splits - 1) / splits * kKeys;
    const int begin = low / kKeys * kKeys + blockIdx.z * share, end = min(high, begin + share);
    if (begin >= end) {
      if (threadIdx.x < count)
        a.partials.totals[index_of(threadIdx.x) * splits + blockIdx.z] = make_float2(kNoPeak, -1);
      return;
    }
    Pages pages = pages_at(begin);
    fetch(pages, begin, false, 0);
    if (kSame<Element, Half>) find_units();
    if (Resident) load_queries(0);

    const int top = warp_index() / Across * 16, part = warp_index() % Across;
    const int newest[2] = {position_of(own_query(0)), position_of(own_query(1))};
    const int oldest[2] = {oldest_seen(own_query(0)), oldest_seen(own_query(1))};
    const int all_see_from = oldest_seen(count - 1), all_see_until = position_of(0) + 1;
    float peaks[2] = {kNoPeak, kNoPeak}, totals[2] = {}, sums[kValueChunks][1][kColumns / 8][4] = {};
    for (int key = begin; key < end; key += kKeys) {
      const Pages next = pages_at(key + kKeys);
      float scores[1][kOwnKeys / 8][4] = {};
      MOEBOX_UNROLLED for (int chunk = 0; chunk < kKeyChunks; ++chunk) {
        __syncthreads();
        put_fetched();
        const bool last = chunk + 1 == kKeyChunks;
        fetch(pages, key, last, last ? 0 : chunk + 1);
        if (!Resident) load_queries(chunk * Chunk);
        __syncthreads();
        multiply<false>(scores, Tile<Element>{&shared.queries[top][Resident ? chunk * Chunk : 0], kQueryStride}, 0,
                        Tile<Element>{shared.chunk[part * kOwnKeys], kChunkStride},
                        last ? kDepth - chunk * Chunk : Chunk, kOwnKeys);
      }

      const float scales[2] = {a.scale * kLog2E * unit_of(own_query(0)), a.scale * kLog2E * unit_of(own_query(1))};
      MOEBOX_UNROLLED for (int i = 0; i < kOwnKeys / 2; ++i) scores[0][i / 4][i % 4] *= scales[i / 2 % 2];
      if (key < all_see_from || key + kKeys > all_see_until) {
        MOEBOX_UNROLLED for (int i = 0; i < kOwnKeys / 2; ++i) {
          const int at = key + part * kOwnKeys + i / 4 * 8 + fragment_column(i), half = i / 2 % 2;
          if (at < oldest[half] || at > newest[half]) scores[0][i / 4][i % 4] = 2 * kNoPeak;
        }
      }
      float highest[2] = {peaks[0], peaks[1]};
      MOEBOX_UNROLLED for (int i = 0; i < kOwnKeys / 2; ++i) highest[i / 2 % 2] =
          fmaxf(highest[i / 2 % 2], scores[0][i / 4][i % 4]);
      MOEBOX_UNROLLED for (int half = 0; half < 2; ++half) highest[half] = lanes_max<4>(highest[half]);
      join_warps(highest, [](float x, float y) { return fmaxf(x, y); });
      const float fade[2] = {two_to(peaks[0] - highest[0]), two_to(peaks[1] - highest[1])};
      MOEBOX_UNROLLED for (int half = 0; half < 2; ++half) {
        peaks[half] = highest[half], totals[half] *= fade[half];
        MOEBOX_UNROLLED for (int n = 0; n < kOwnKeys / 8; ++n) {
          const float x = two_to(scores[0][n][2 * half] - peaks[half]),
                      y = two_to(scores[0][n][2 * half + 1] - peaks[half]);
          totals[half] += x + y;
          put_two(&shared.weights[own_query(half)][part * kOwnKeys + 8 * n + fragment_column(0)], x, y);
        }
      }

      MOEBOX_UNROLLED for (int chunk = 0; chunk < kValueChunks; ++chunk) {
        if (chunk) __syncthreads();
        put_fetched();
        if (chunk + 1 < kValueChunks) {
          fetch(pages, key, true, chunk + 1);
        } else if (key + kKeys < end) {
          fetch(next, key + kKeys, false, 0);
        }
        MOEBOX_UNROLLED for (int i = 0; i < kColumns / 2; ++i) sums[chunk][0][i / 4][i % 4] *= fade[i / 2 % 2];
        __syncthreads();
        multiply<true>(sums[chunk], Tile<Element>{shared.weights[top], kWeightStride}, 0,
                       Tile<Element>{&shared.chunk[0][part * kColumns], kChunkStride}, kKeys,
                       columns_left(chunk, part));
      }
      pages = next;
    }

    MOEBOX_UNROLLED for (int half = 0; half < 2; ++half) totals[half] = lanes_sum<4>(totals[half]);
    join_warps(totals, [](float x, float y) { return x + y; });
    MOEBOX_UNROLLED for (int half = 0; half < 2; ++half) {
      const int query = own_query(half);
      if (query >= count) continue;
      const u64 index = index_of(query) * splits + blockIdx.z;
      float scale = 1;
      if (splits == 1) {
        scale = 1 / (totals[half] + (a.sinks ? two_to(a.sinks[head_of(query)] * kLog2E - peaks[half]) : 0));
      } else if (part == 0 && lane_index() % 4 == 0) {
        a.partials.totals[index] = make_float2(peaks[half], totals[half]);
      }
      float* const out = (splits == 1 ? a.out : a.partials.values) + index * ValueSize + part * kColumns;
      MOEBOX_UNROLLED for (int i = 0; i < kValueChunks * kColumns / 4; ++i) {
        const int chunk = i / (kColumns / 4), n = i % (kColumns / 4) / 2, column = 8 * n + fragment_column(i);
        if (column < columns_left(chunk, part))
          out[chunk * Chunk + column] = scale * sums[chunk][0][n][2 * half + i % 2];
      }
    }
  }

  static MOEBOX_INLINE int columns_left(int chunk, int part) {
    return (chunk + 1) * Chunk <= ValueSize ? kColumns : ValueSize - chunk * Chunk - part * kColumns;
  }
};

// blockIdx.y is a cached head, and z a split of the context. Tiles of queries are dealt out along x, each segment's
// last first, since it has the most keys.
template <class A>
__global__ void __launch_bounds__(A::kThreads) attend(const Attend a) {
  extern __shared__ uint4 attention_memory[];
  int tile = blockIdx.x, outputs = 0;
  for (int index = 0; index < segment_count(a.step); ++index) {
    Segment segment = a.step.segments[index];
    if (a.per_output) {
      segment.start += segment.count - segment.outputs, segment.count = segment.outputs, segment.row = outputs;
      outputs += segment.outputs;
    }
    const int row = segment.row - a.first_row;
    const int first = max(row, 0) * a.sharing, end = min(row + segment.count, a.rows) * a.sharing;
    const int tiles = (max(end - first, 0) + A::kQueries - 1) / A::kQueries;
    for (; tile < tiles; tile += gridDim.x) {
      const int start = first + (tiles - 1 - tile) * A::kQueries;
      A{a,
        *reinterpret_cast<typename A::Shared*>(attention_memory),
        page_table(a.step, segment, a.cache.group),
        start,
        min(end - start, A::kQueries),
        segment.start - row}
          .run();
    }
    tile -= tiles;
  }
}

struct Merge {
  Output out;
  const float* sinks;  // or null
  Partials partials;
  const int* true_rows;  // the rest are padding
  int first_row, size;
};

// blockIdx.x is a token, and y a head.
__global__ void __launch_bounds__(kRowThreads) merge(const Merge a) {
  __shared__ float weights[kMostSplits];
  __shared__ int used;
  if (a.first_row + blockIdx.x >= *a.true_rows) return;
  const u64 first = (u64{blockIdx.x} * gridDim.y + blockIdx.y) * a.partials.splits;
  if (warp_index() == 0) {
    const float sink = a.sinks ? a.sinks[blockIdx.y] * kLog2E : 2 * kNoPeak;
    float2 totals[kMostSplits / kWarp];
    float peak = sink, total = 0;
    int count = 0;
    MOEBOX_UNROLLED for (int i = 0; i < kMostSplits / kWarp; ++i) {
      const int split = i * kWarp + lane_index();
      totals[i] = split < a.partials.splits ? a.partials.totals[first + split] : make_float2(kNoPeak, -1);
      peak = fmaxf(peak, totals[i].x);
    }
    peak = lanes_max(peak);
    MOEBOX_UNROLLED for (float2 each : totals) {
      if (each.y != -1) total += each.y * two_to(each.x - peak), ++count;
    }
    total = lanes_sum(total) + two_to(sink - peak), count = lanes_sum(count);
    MOEBOX_UNROLLED for (int i = 0; i < kMostSplits / kWarp; ++i) weights[i * kWarp + lane_index()] =
        two_to(totals[i].x - peak) / total;
    if (lane_index() == 0) used = count;
  }
  __syncthreads();
  for (int column = threadIdx.x; column < a.size; column += blockDim.x) {
    float sum = 0;
#pragma unroll 16
    for (int split = 0; split < used; ++split)
      sum += weights[split] * a.partials.values[(first + split) * a.size + column];
    emit(a.out, blockIdx.x, blockIdx.y * a.size + column, sum);
  }
}

}  // namespace moebox
