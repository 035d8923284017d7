// A step as device data, so that one captured graph serves every length. `lowering/step.py` writes it.
#pragma once

#include "formats/scalars.h"

namespace moebox {

struct Token {
  int id, position;
  int segment;  // -1 in a row of padding
};

struct Segment {
  int row, count, start, outputs;
  int tables;  // where in the step each cache group's table is listed, and then the end of the last
};

struct Step {
  const int* words;  // the true numbers of tokens, outputs and segments come first
  const Token* tokens;
  const Segment* segments;
};

MOEBOX_INLINE int segment_count(const Step& step) { return step.words[2]; }

MOEBOX_INLINE const int* page_table(const Step& step, const Segment& segment, int group) {
  return step.words + step.words[segment.tables + group];
}

// A layer's cache is [page][head][the keys of kPageTokens tokens, then their values].
struct Cache {
  u8* data;
  int group, heads;
  int head_bytes;  // in one page
};

MOEBOX_INLINE u8* cached_head(const Cache& cache, int page, int head) {
  return cache.data + (static_cast<u64>(page) * cache.heads + head) * cache.head_bytes;
}

}  // namespace moebox
