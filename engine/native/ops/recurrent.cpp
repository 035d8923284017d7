// The ops that keep a state in slots. A task owns some columns of a state, and alone reads and writes them.
#include <cmath>

#include "ops/ops.h"

namespace moebox {
namespace {

struct Convolution {
  Buffer out, x;
  std::vector<float> taps;  // [tap][column]
  Recurrence state;

  int tap_count() const { return static_cast<int>(taps.size()) / x.width; }
};

struct DeltaRule {
  Buffer out, qkv, decay, strength;
  std::vector<float> rate, bias;
  Recurrence state;  // each head's, laid out as DeltaChunk says
  int key_heads;
  bool tiled;
  float epsilon;
};

constexpr int kMostTaps = 16, kConvolvedColumns = 512, kConvolvedTokens = 2 * kMostTaps;
constexpr int kTasksForEachThread = 2;

// Null at the start of a sequence.
const float* source_of(const Recurrence& state, const Segment& segment) {
  return segment.start ? state.slot(segment.pages[state.group][0]) : nullptr;
}

// Calls body(tokens, slot) for each state that the segment keeps, in order: the one after that many of its tokens.
template <class Body>
void each_target(const Recurrence& state, const Segment& segment, const Body& body) {
  const std::vector<int>& table = segment.pages[state.group];
  const int last = static_cast<int>(table.size()) - 1;
  for (int index = 1; index <= last; ++index) {
    if (table[index] >= 0) body(segment.count() - (last - index), state.slot(table[index]));
  }
}

// Some columns of the tokens from `first` on. Only the first tokens read the state, so their task also writes it.
void convolve_part(const Convolution& op, const Kernels& kernels, const Segment& segment, int first, int column) {
  static constexpr float kZeros[kConvolvedColumns] = {};
  const int width = op.x.width, count = std::min(kConvolvedColumns, width - column), earlier = op.tap_count() - 1;
  const float* const source = source_of(op.state, segment);
  auto input = [&](int token) -> const float* {
    if (token >= 0) return op.x.row(segment.first_row + token) + column;
    return source ? source + (earlier + token) * width + column : kZeros;
  };
  const float *rows[kMostTaps], *taps[kMostTaps];
  for (int tap = 0; tap <= earlier; ++tap) taps[tap] = op.taps.data() + tap * width + column;
  for (int token = first; token < std::min(segment.count(), first + kConvolvedTokens); ++token) {
    for (int tap = 0; tap <= earlier; ++tap) rows[tap] = input(token - earlier + tap);
    kernels.convolve(rows, taps, earlier + 1, count, op.out.row(segment.first_row + token) + column);
  }
  if (first) return;
  each_target(op.state, segment, [&](int tokens, float* slot) {
    for (int row = 0; row < earlier; ++row) {
      std::copy_n(input(tokens - earlier + row), count, slot + row * width + column);
    }
  });
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Takes some columns of one value head's state through a whole segment.
void delta_part(const DeltaRule& op, const Context& c, int thread, const Segment& segment, int head, int column,
                int columns) {
  const int heads = op.decay.width, value_size = op.out.width / heads, key_width = (op.qkv.width - op.out.width) / 2;
  const int key_size = key_width / op.key_heads, value_at = head * value_size + column;
  const int key_at = (op.tiled ? head % op.key_heads : head / (heads / op.key_heads)) * key_size;
  const size_t state_at = static_cast<size_t>(value_at) * key_size;
  float* const scratch = c.own(thread).take<float>(2 * kDeltaTokens * key_size);
  const float* const source = source_of(op.state, segment);
  const float* before = source ? source + state_at : nullptr;
  int done = 0;
  each_target(op.state, segment, [&](int end, float* slot) {
    float* const after = slot + state_at;
    if (!before) {
      std::fill_n(after, columns * key_size, 0.0f);
      before = after;
    }
    while (done < end) {
      const int row = segment.first_row + done, tokens = std::min(kDeltaTokens, end - done);
      float decay[kDeltaTokens], strength[kDeltaTokens];
      for (int t = 0; t < tokens; ++t) {
        decay[t] = std::exp(op.rate[head] * softplus(op.decay.row(row + t)[head] + op.bias[head]));
        strength[t] = 1 / (1 + std::exp(-op.strength.row(row + t)[head]));
      }
      const float* const inputs = op.qkv.row(row);
      c.kernels.delta_rule({.q = inputs + key_at,
                            .k = inputs + key_width + key_at,
                            .v = inputs + 2 * key_width + value_at,
                            .input_stride = op.qkv.width,
                            .decay = decay,
                            .strength = strength,
                            .tokens = tokens,
                            .key_size = key_size,
                            .columns = columns,
                            .epsilon = op.epsilon,
                            .before = before,
                            .after = after,
                            .out = op.out.row(row) + value_at,
                            .out_stride = op.out.width,
                            .scratch = scratch});
      before = after;
      done += tokens;
    }
  });
}

void run(const Convolution& op, Context c) {
  require(op.tap_count() <= kMostTaps, "a convolution has too many taps");
  const int strips = divide_up(op.x.width, kConvolvedColumns);
  auto parts = [](const Segment& segment) { return divide_up(segment.count(), kConvolvedTokens); };
  int count = 0;
  for (const Segment& segment : c.step.segments) count += parts(segment);
  c.pool.run(count * strips, [&](int task, int) {
    const Segment* segment = c.step.segments.data();
    int part = task / strips;
    while (part >= parts(*segment)) part -= parts(*segment++);
    convolve_part(op, c.kernels, *segment, part * kConvolvedTokens, task % strips * kConvolvedColumns);
  });
}

void run(const DeltaRule& op, Context c) {
  // Each part of a head works out its tokens' dot products again, so heads are cut only to give every thread work.
  const int heads = op.decay.width, value_size = op.out.width / heads, segments = std::ssize(c.step.segments);
  const int wanted = divide_up(kTasksForEachThread * c.pool.threads(), heads);
  const int step = divide_up(value_size, wanted * kDeltaColumns) * kDeltaColumns, parts = divide_up(value_size, step);
  // Segments vary fastest, so that a long one is spread over all the threads' runs of tasks.
  c.pool.run(heads * parts * segments, [&](int task, int thread) {
    const int part = task / segments, column = part % parts * step;
    delta_part(op, c, thread, c.step.segments[task % segments], part / parts, column,
               std::min(step, value_size - column));
  });
}

const OpTable table([](nb::module_& m) {
  using Floats = std::vector<float>;
  bind_op<Convolution, Buffer, Buffer, Floats, Recurrence>(m, "Convolution");
  bind_op<DeltaRule, Buffer, Buffer, Buffer, Buffer, Floats, Floats, Recurrence, int, bool, float>(m, "DeltaRule");
});

}  // namespace
}  // namespace moebox
