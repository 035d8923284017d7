#include "ops/ops.h"

namespace moebox {

void run(const Attention& op, Context c) {
  remember(c, op.cache, op.k, op.v);
  const std::span<Run> runs(c.shared.take<Run>(c.step.segments.size()), c.step.segments.size());
  std::ranges::transform(c.step.segments, runs.begin(), [](const Segment& segment) {
    return Run{&segment, segment.start, segment.count(), segment.first_row};
  });
  const float* sinks = op.sinks.empty() ? nullptr : op.sinks.data();
  attend({op.out, op.q, op.cache, op.cache.value_size, op.scale, op.window, sinks}, runs, c);
}

}  // namespace moebox
