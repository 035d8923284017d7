// Writes to the paged cache, and shares attention over it between threads.
#include <cmath>
#include <cstring>

#include "formats/floats.h"
#include "ops/ops.h"

namespace moebox {
namespace {

constexpr int kLeastPart = 4 * kPageTokens;  // positions; a shorter part is not worth merging

CachedHead cached_head(const Kernels& kernels, const Cache& cache, const Segment& segment, int head) {
  const size_t number = kernels.formats[cache.type].block_bytes;
  const size_t key_bytes = number * cache.key_size, value_bytes = number * cache.value_size;
  const size_t head_bytes = kPageTokens * (key_bytes + value_bytes);
  return {cache.data + head * head_bytes,
          cache.heads * head_bytes,
          kPageTokens * key_bytes,
          key_bytes,
          value_bytes,
          cache.key_size,
          cache.value_size,
          cache.type,
          segment.pages[cache.group].data()};
}

void remember(const Attention& op, const Context& c) {
  const Cache& cache = op.cache;
  auto put = [&](const float* values, int count, const u8* place) {
    u8* target = const_cast<u8*>(place);
    if (cache.type == F16::kType) return c.kernels.to_half(values, count, target);
    std::memcpy(target, values, count * sizeof(float));
  };
  for (const Segment& segment : c.step.segments) {
    c.each_row(segment.count(), [&](int index) {
      const int row = segment.first_row + index, position = segment.start + index, slot = position % kPageTokens;
      for (int h = 0; h < cache.heads; ++h) {
        const CachedHead head = cached_head(c.kernels, cache, segment, h);
        const u8* page = head.base + head.pages[position / kPageTokens] * head.page_bytes;
        put(op.k.row(row) + h * cache.key_size, cache.key_size, page + slot * head.key_bytes);
        put(op.v.row(row) + h * cache.value_size, cache.value_size,
            page + head.values_offset + slot * head.value_bytes);
      }
    });
  }
}

// Some queries of one segment that share a cached head. They are numbered by token, then by head within the group.
struct Block {
  const Segment* segment;
  int head, first, count;
};

class Blocks {
 public:
  Blocks(const Attention& op, const Step& step)
      : op_(op), step_(step), group_(op.q.width / op.cache.key_size / op.cache.heads) {
    for (const Segment& segment : step.segments) count_ += op.cache.heads * in_head(segment);
  }

  int count() const { return count_; }

  Block operator[](int index) const {
    const Segment* segment = step_.segments.data();
    while (index >= op_.cache.heads * in_head(*segment)) index -= op_.cache.heads * in_head(*segment++);
    const int first = index % in_head(*segment) * kAttendQueries;
    return {segment, index / in_head(*segment), first, std::min(kAttendQueries, segment->count() * group_ - first)};
  }

  int position(const Block& block, int query) const { return block.segment->start + (block.first + query) / group_; }

  // The query's place in a buffer with `size` values to a head.
  float* in(const Buffer& buffer, int size, const Block& block, int query) const {
    const int index = block.first + query;
    return buffer.row(block.segment->first_row + index / group_) + (block.head * group_ + index % group_) * size;
  }

 private:
  int in_head(const Segment& segment) const { return divide_up(segment.count() * group_, kAttendQueries); }

  const Attention& op_;
  const Step& step_;
  const int group_;
  int count_ = 0;
};

// Writes a block's output from the results of its parts, which lie `stride` floats apart.
void merge(const Attention& op, const Context& c, const Blocks& blocks, const Block& block, const float* results,
           int parts, size_t stride) {
  const int size = op.cache.value_size;
  for (int query = 0; query < block.count; ++query, results += size + 2) {
    float peak = results[size], sum = 0;
    for (int part = 1; part < parts; ++part) peak = std::max(peak, results[part * stride + size]);
    auto share = [&](int part) { return std::exp(results[part * stride + size] - peak); };
    for (int part = 0; part < parts; ++part) sum += share(part) * results[part * stride + size + 1];
    float* out = blocks.in(op.out, size, block, query);
    std::fill_n(out, size, 0.0f);
    for (int part = 0; part < parts; ++part) c.kernels.add(out, results + part * stride, share(part) / sum, size, out);
  }
}

}  // namespace

void run(const Attention& op, Context c) {
  remember(op, c);

  // With too few blocks to keep every thread busy, each block's context is cut into parts.
  const Blocks blocks(op, c.step);
  const int longest = 1 + *std::ranges::max_element(c.step.positions);
  const int parts = std::min(divide_up(2 * c.pool.threads(), blocks.count()), divide_up(longest, kLeastPart));
  const size_t stride = kAttendQueries * (op.cache.value_size + 2);
  float* const shared_results = parts > 1 ? c.shared.take<float>(blocks.count() * parts * stride) : nullptr;

  c.pool.run(blocks.count() * parts, [&](int task, int thread) {
    const Block block = blocks[task / parts];
    const float* queries[kAttendQueries];
    int first[kAttendQueries], last[kAttendQueries];
    for (int query = 0; query < block.count; ++query) {
      queries[query] = blocks.in(op.q, op.cache.key_size, block, query);
      first[query] = 0;
      last[query] = blocks.position(block, query);
    }
    const int begin = first[0], end = last[block.count - 1] + 1;
    const int length = divide_up(end - begin, parts * kPageTokens) * kPageTokens, from = begin + task % parts * length;

    Scratch own = c.own(thread);
    float* results = parts > 1 ? shared_results + task * stride : own.take<float>(stride);
    c.kernels.attend({cached_head(c.kernels, op.cache, *block.segment, block.head), from, std::min(end, from + length),
                      block.count, queries, first, last, op.scale, results,
                      own.take<u8>(attend_scratch(op.cache.key_size, op.cache.value_size))});
    if (parts == 1) merge(op, c, blocks, block, results, 1, stride);
  });
  if (parts == 1) return;
  c.pool.run(blocks.count(), [&](int index, int) {
    merge(op, c, blocks, blocks[index], shared_results + index * parts * stride, parts, stride);
  });
}

}  // namespace moebox
