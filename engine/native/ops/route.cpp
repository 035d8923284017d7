// Chooses each token's experts.
#include <cmath>

#include "ops/ops.h"

namespace moebox {

void run(const Route& op, Context c) {
  const int active = op.out.width / 2;
  c.each_row(c.step.rows(op.out), [&](int row) {
    const float* logits = op.logits.row(row);
    float *chosen = op.out.row(row), *weights = chosen + active;
    // An insertion sort of the best so far. Whatever the logits are, it picks distinct experts that exist.
    float poison = 0;  // NaN if any logit is not finite, so that the fault reaches the output
    for (int expert = 0; expert < op.logits.width; ++expert) {
      poison += logits[expert] * 0;
      int slot = std::min(expert, active);
      for (; slot > 0 && logits[expert] > weights[slot - 1]; --slot) {
        if (slot < active) chosen[slot] = chosen[slot - 1], weights[slot] = weights[slot - 1];
      }
      if (slot < active) chosen[slot] = static_cast<float>(expert), weights[slot] = logits[expert];
    }
    const float peak = weights[0];
    float sum = poison;
    for (int slot = 0; slot < active; ++slot) sum += weights[slot] = std::exp(weights[slot] - peak);
    for (int slot = 0; slot < active; ++slot) weights[slot] /= sum;
  });
}

}  // namespace moebox
