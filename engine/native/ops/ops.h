// The native ops, with the fields of their namesakes in engine/graph/ops.py.
#pragma once

#include <optional>
#include <variant>

#include "ops/context.h"
#include "ops/paged.h"

namespace moebox {

struct Embed {
  Buffer out;
  Matrix table;
  float scale;
};

struct Select {
  Buffer out, x;
};

struct Norm {
  Buffer out, x;
  std::vector<float> weight;
  float epsilon;
};

struct Add {
  Buffer out, x, y;
  float scale;
  std::optional<Buffer> gate;
};

struct Angles {
  Buffer out;
  std::vector<float> frequencies;
  float magnitude;
};

struct Rope {
  Buffer out, x, angles;
  int head_size, offset;
  bool interleaved;
};

struct Projection {
  Buffer out;
  Matrix weight;
  float scale;
};

// Consecutive Matmul ops on one input, which is then rounded once and needs one wait.
struct Matmuls {
  Buffer x;
  std::vector<Projection> projections;
};

struct Attention {
  Buffer out, q, k, v;
  Cache cache;
  float scale;
  int window;
  std::vector<float> sinks;
};

struct LatentAttention {
  Buffer out, q, latent, k_rotated;
  Cache cache;
  Matrix key, value;
  bool key_absorbs;
  float scale;
};

struct Route {
  Buffer out, logits;
  bool sigmoid;
  std::vector<float> bias;
  int groups, kept_groups, group_leaders;
  bool normalise;
  float scale;
};

// Without routing, a FeedForward.
struct Experts {
  Buffer out, x;
  Matrix gate, up, down;
  Gating gating;
  std::optional<Buffer> routing;
};

void run(const Embed&, Context);
void run(const Select&, Context);
void run(const Norm&, Context);
void run(const Add&, Context);
void run(const Angles&, Context);
void run(const Rope&, Context);
void run(const Matmuls&, Context);
void run(const Attention&, Context);
void run(const LatentAttention&, Context);
void run(const Route&, Context);
void run(const Experts&, Context);

using Op = std::variant<Embed, Select, Norm, Add, Angles, Rope, Matmuls, Attention, LatentAttention, Route, Experts>;

}  // namespace moebox
