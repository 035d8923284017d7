#include "ops/ops.h"
#include "ops/paged.h"

namespace moebox {
namespace {

void attention(Context c, Buffer out, Buffer q, Buffer k, Buffer v, Cache cache, float scale, int window,
               const std::vector<float>& sinks) {
  remember(c, cache, k, v);
  if (!c.step.rows(q)) return;
  const std::span<Run> runs(c.shared.take<Run>(c.step.segments.size()), c.step.segments.size());
  int row = 0;
  for (size_t index = 0; index < runs.size(); row += runs[index++].count) {
    const Segment& segment = c.step.segments[index];
    const int count = q.per_output ? segment.outputs : segment.count();
    runs[index] = {&segment, segment.start + segment.count() - count, count, row};
  }
  attend({out, q, cache, cache.value_size, scale, window, sinks.empty() ? nullptr : sinks.data()}, runs, c);
}

const OpTable table([](nb::module_& m) { bind_op(m, "Attention", attention); });

}  // namespace
}  // namespace moebox
