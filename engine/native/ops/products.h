// What the ops with matrices share: inputs in the form that a matrix takes, and products cut to a kernel's size.
#pragma once

#include <functional>

#include "ops/tasks.h"

namespace moebox {

inline bool takes_spans(const Kernels& kernels, const Matrix& matrix) {
  return kernels.formats[matrix.type].block_values > 1;
}

inline void require_a_part_for_each_node(const Matrix& matrix, const Pool& pool) {
  require(!matrix.cut_by_matrix && std::ssize(matrix.parts) == pool.nodes(), "a matrix needs rows for each node");
}

// Rows of activations: as floats, as spans, or both.
struct Inputs {
  int width;
  float* floats = nullptr;
  size_t stride = width;  // from one row of floats to the next
  Span* spans = nullptr;

  size_t spans_in_row() const { return divide_up(width, kSpan); }

  const void* row(int index, bool as_spans) const {
    if (as_spans) return spans + index * spans_in_row();
    return floats + index * stride;
  }

  // Rounds `count` values into a row, from its column `first` on. Both are whole groups.
  void round(const Kernels& kernels, const float* values, int index, int first, int count) const {
    static constexpr float kZeros[kSpan] = {};
    Span* target = spans + index * spans_in_row();
    kernels.quantize(values, first / kGroup, count / kGroup, target);
    if (first + count == width && width % kSpan) {
      kernels.quantize(kZeros, width / kGroup, (kSpan - width % kSpan) / kGroup, target);
    }
  }
};

inline Inputs prepare(Context& c, const Buffer& x, bool as_spans) {
  Inputs inputs{x.width, x.data};
  if (as_spans) {
    inputs.spans = c.shared.take<Span>(c.step.rows(x) * inputs.spans_in_row());
    c.each_row(c.step.rows(x), [&](int row, int) { inputs.round(c.kernels, x.row(row), row, 0, x.width); });
  }
  return inputs;
}

// Some tokens that go through one matrix of a stack together.
struct Batch {
  int matrix, first, count;
};

// Cuts `count` tokens into even batches that a kernel can take.
inline Batch* cut_batches(int matrix, int first, int count, Batch* out) {
  const int parts = divide_up(count, kProductTokens);
  for (int part = 0; part < parts; ++part) {
    const int size = divide_up(count, parts - part);
    *out++ = {matrix, first, size};
    first += size, count -= size;
  }
  return out;
}

// One thread's place for products.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, int columns, Scratch& own)
      : kernels_(kernels),
        memory_(own.take<float>(kProductTokens * kProductRows)),
        scratch_(own.take<u8>(product_scratch(columns))) {}

  // Multiplies rows from `row` on by the input at input_row(i) for each i of the batch, with factor and bias.
  template <class InputRow>
  Results operator()(const Matrix& matrix, const Batch& batch, int row, int rows, const Inputs& inputs,
                     const InputRow& input_row, const u8* next) const {
    const Results out{memory_, std::max(rows, kProductRows)};
    const void* pointers[kProductTokens];
    const bool as_spans = takes_spans(kernels_, matrix);
    for (int t = 0; t < batch.count; ++t) pointers[t] = inputs.row(input_row(batch.first + t), as_spans);
    kernels_.formats[matrix.type].multiply({matrix.row(row, batch.matrix), matrix.row_bytes, rows, matrix.columns,
                                            pointers, batch.count, out, next, scratch_, kernels_.reading});
    if (matrix.factors) {
      for (int t = 0; t < batch.count; ++t) {
        for (int i = 0; i < rows; ++i) out[t][i] *= matrix.factors[batch.matrix];
      }
    }
    if (matrix.bias) {
      const float* bias = matrix.bias + static_cast<size_t>(batch.matrix) * matrix.rows + row;
      for (int t = 0; t < batch.count; ++t) kernels_.add(out[t], bias, 1, rows, out[t]);
    }
    return out;
  }

 private:
  const Kernels& kernels_;
  float* memory_;
  void* scratch_;
};

}  // namespace moebox
