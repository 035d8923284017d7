#include "ops/ops.h"
#include "ops/products.h"

namespace moebox {

void run(const Matmuls& op, Context c) {
  const int tokens = c.step.rows(op.x), step = task_rows(tokens);
  int chunks = 0;
  bool as_spans = false;
  for (const Projection& each : op.projections) {
    chunks += divide_up(each.weight.rows, step);
    as_spans |= takes_spans(c.kernels, each.weight);
  }
  const Inputs inputs = prepare(c, op.x, as_spans);
  Batch* const batches = c.shared.take<Batch>(divide_up(tokens, kProductTokens));
  const int batch_count = static_cast<int>(cut_batches(0, 0, tokens, batches) - batches);

  c.pool.run(batch_count * chunks, [&](int task, int thread) {
    const Batch& batch = batches[task / chunks];
    const Projection* target = op.projections.data();
    int chunk = task % chunks;
    while (chunk * step >= target->weight.rows) chunk -= divide_up(target++->weight.rows, step);
    const Matrix& weight = target->weight;
    const int row = chunk * step, rows = std::min(step, weight.rows - row);
    const bool goes_on = row + rows < weight.rows || target == &op.projections.back();
    const u8* next = goes_on ? weight.row(row + rows) : target[1].weight.data;

    Scratch own = c.own(thread);
    const auto results =
        Multiplier(c.kernels, op.x.width, own)(weight, batch, row, rows, inputs, std::identity{}, next);
    for (int t = 0; t < batch.count; ++t) {
      float* out = target->out.row(batch.first + t) + row;
      for (int i = 0; i < rows; ++i) out[i] = results[t][i] * target->scale;
    }
  });
}

}  // namespace moebox
