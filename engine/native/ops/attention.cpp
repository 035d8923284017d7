#include "ops/ops.h"

namespace moebox {

void run(const Attention& op, Context c) {
  remember(c, op.cache, op.k, op.v);
  if (!c.step.rows(op.q)) return;
  const std::span<Run> runs(c.shared.take<Run>(c.step.segments.size()), c.step.segments.size());
  int row = 0;
  for (size_t index = 0; index < runs.size(); row += runs[index++].count) {
    const Segment& segment = c.step.segments[index];
    const int count = op.q.per_output ? segment.outputs : segment.count();
    runs[index] = {&segment, segment.start + segment.count() - count, count, row};
  }
  const float* sinks = op.sinks.empty() ? nullptr : op.sinks.data();
  attend({op.out, op.q, op.cache, op.cache.value_size, op.scale, op.window, sinks}, runs, c);
}

}  // namespace moebox
