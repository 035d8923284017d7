// How a product's rows are cut into tasks. The cut never changes a result.
#pragma once

#include <limits>

#include "ops/context.h"

namespace moebox {

inline constexpr int kLeastRows = 16;  // a tile, and a cache line of results

// The multiple of `unit` rows with which the threads end soonest. `tasks(rows)` counts the tasks of that many rows.
//
// Long tasks are cheaper: with many tokens they reuse their inputs from the cache, and with few, memory is read faster
// in long runs. Short ones leave the threads more even, and let a late thread's work be taken over.
template <class Tasks>
int task_rows(const Reading& reading, int threads, int tokens, size_t row_bytes, int unit, const Tasks& tasks) {
  constexpr int kLongRows = 512;
  constexpr double kStartBytes = 4096, kStartRows = 4;  // what it costs to begin a run, with few tokens and with many
  constexpr double kLateShare = 0.125;                  // of a task, by which the last thread usually ends late
  static_assert(kFewTokens * kLongRows <= kProductTokens * kProductRows);
  const bool few = tokens <= kFewTokens;
  const int most = few ? std::clamp<int>(reading.task_bytes / row_bytes, unit, kLongRows) : kProductRows;
  const double start = few ? kStartBytes / row_bytes : kStartRows;
  int best = unit;
  double soonest = std::numeric_limits<double>::infinity();
  for (int rows = unit; rows <= most; rows += unit) {
    const double end = (divide_up(tasks(rows), threads) + kLateShare) * (rows + start);
    if (end < soonest) soonest = end, best = rows;
  }
  return best;
}

// A node's rows of a matrix, cut into tasks.
struct Chunks {
  const Part& part;
  int step;

  int count() const { return divide_up(part.size(), step); }
  int row(int chunk) const { return part.begin + chunk * step; }
  int rows(int chunk) const { return std::min(step, part.end - row(chunk)); }
};

// For `batches` passes over a matrix. Rows are shared out by threads, so the first node stands for all.
inline int task_rows(const Context& c, int tokens, const Matrix& matrix, int unit, int batches) {
  return task_rows(c.kernels.reading, c.pool.working_on(0), tokens, matrix.row_bytes, unit,
                   [&](int rows) { return batches * Chunks{matrix.parts[0], rows}.count(); });
}

}  // namespace moebox
