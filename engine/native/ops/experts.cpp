// Feed-forward networks, routed or not, in two rounds of the pool. Each expert is read once for all of its tokens.
#include <utility>

#include "ops/ops.h"
#include "ops/products.h"

namespace moebox {
namespace {

// Without routing, a FeedForward.
struct Experts {
  Buffer out, x;
  Matrix gate, up, down;
  Gating gating;
  std::optional<Buffer> routing;
};

// The pairs of a token and one of its experts, sorted by expert. A negative expert is one that a GPU computes.
struct Pairs {
  int count;
  int* token;
  float* weight;
  std::span<Batch> batches;
  int most_tokens = 0;  // of any expert
};

Pairs sort_by_expert(const Experts& op, Context& c) {
  const int tokens = c.step.rows(op.x), active = op.routing ? op.routing->width / 2 : 1, experts = op.gate.stack;
  auto expert_of = [&](int token, int slot) { return op.routing ? static_cast<int>(op.routing->row(token)[slot]) : 0; };
  const int count = tokens * active;
  Pairs pairs{0, c.shared.take<int>(count), c.shared.take<float>(count), {}};

  int* const places = c.shared.take<int>(experts);
  std::fill_n(places, experts, 0);
  for (int pair = 0; pair < count; ++pair) {
    if (const int expert = expert_of(pair / active, pair % active); expert >= 0) ++places[expert], ++pairs.count;
  }
  Batch *const batches = c.shared.take<Batch>(count), *end = batches;
  for (int expert = 0, first = 0; expert < experts; ++expert) {
    pairs.most_tokens = std::max(pairs.most_tokens, places[expert]);
    end = cut_batches(expert, first, places[expert], end);
    first += std::exchange(places[expert], first);
  }
  pairs.batches = {batches, end};

  for (int pair = 0; pair < count; ++pair) {
    const int token = pair / active, slot = pair % active, expert = expert_of(token, slot);
    if (expert < 0) continue;
    const int place = places[expert]++;
    pairs.token[place] = token;
    pairs.weight[place] = op.routing ? op.routing->row(token)[active + slot] : 1;
  }
  return pairs;
}

// Fills `hidden` with a row for each pair, already in the form that the down projection takes.
void project_up(const Experts& op, const Context& c, const Pairs& pairs, const Inputs& inputs, const Inputs& hidden) {
  const int step = task_rows(c, pairs.most_tokens, op.gate, kGroup, pairs.batches.size());
  auto chunks_on = [&](int node) { return Chunks{op.gate.parts[node], step}; };
  auto tasks_on = [&](int node) { return static_cast<int>(pairs.batches.size()) * chunks_on(node).count(); };
  c.pool.run_by_node(tasks_on, [&](int node, int task, int thread) {
    const Chunks chunks = chunks_on(node);
    const int count = chunks.count(), after = (task + 1) % tasks_on(node);
    const Batch& batch = pairs.batches[task / count];
    const int row = chunks.row(task % count), rows = chunks.rows(task % count);
    auto token = [&](int pair) { return pairs.token[pair]; };
    Scratch own = c.own(thread);
    const Multiplier for_gate(c.kernels, op.x.width, own), for_up(c.kernels, op.x.width, own);
    const auto gate = for_gate(op.gate, batch, row, rows, inputs, token, op.up.row(row, batch.matrix));
    const auto up = for_up(op.up, batch, row, rows, inputs, token,
                           op.gate.row(chunks.row(after % count), pairs.batches[after / count].matrix));
    for (int t = 0; t < batch.count; ++t) {
      const size_t pair = batch.first + t;
      c.kernels.gate(gate[t], up[t], rows, op.gating, hidden.spans ? up[t] : hidden.floats + pair * hidden.width + row);
      if (hidden.spans) hidden.round(c.kernels, up[t], pair, row, rows);
    }
  });
}

// A task owns some columns of the output and adds every expert's part to them, so the order of the sums is fixed.
void project_down(const Experts& op, const Context& c, const Pairs& pairs, const Inputs& hidden) {
  const int tokens = c.step.rows(op.x);
  const int step = task_rows(c, pairs.most_tokens, op.down, kLeastRows, 1);
  auto chunks_on = [&](int node) { return Chunks{op.down.parts[node], step}; };
  auto tasks_on = [&](int node) { return chunks_on(node).count(); };
  c.pool.run_by_node(tasks_on, [&](int node, int task, int thread) {
    const Chunks chunks = chunks_on(node);
    const int row = chunks.row(task), rows = chunks.rows(task);
    Scratch own = c.own(thread);
    const Multiplier multiply(c.kernels, hidden.width, own);
    for (int token = 0; token < tokens; ++token) std::fill_n(op.out.row(token) + row, rows, 0.0f);
    for (const Batch& batch : pairs.batches) {
      const u8* next = &batch == &pairs.batches.back() ? op.down.row(row + rows, pairs.batches[0].matrix)
                                                       : op.down.row(row, (&batch)[1].matrix);
      const auto results = multiply(op.down, batch, row, rows, hidden, std::identity{}, next);
      for (int t = 0; t < batch.count; ++t) {
        float* out = op.out.row(pairs.token[batch.first + t]) + row;
        c.kernels.add(out, results[t], pairs.weight[batch.first + t], rows, out);
      }
    }
  });
}

void run(const Experts& op, Context c) {
  for (const Matrix* each : {&op.gate, &op.up, &op.down}) require_a_part_for_each_node(*each, c.pool);
  const Pairs pairs = sort_by_expert(op, c);
  const Inputs inputs = prepare(c, op.x, takes_spans(c.kernels, op.gate) || takes_spans(c.kernels, op.up));
  Inputs hidden{op.gate.rows};
  if (takes_spans(c.kernels, op.down)) {
    hidden.spans = c.shared.take<Span>(pairs.count * hidden.spans_in_row());
  } else {
    hidden.floats = c.shared.take<float>(static_cast<size_t>(pairs.count) * hidden.width);
  }
  project_up(op, c, pairs, inputs, hidden);
  project_down(op, c, pairs, hidden);
}

const OpTable table([](nb::module_& m) {
  bind_op<Experts, Buffer, Buffer, Matrix, Matrix, Matrix, Gating, std::optional<Buffer>>(m, "Experts");
});

}  // namespace
}  // namespace moebox
