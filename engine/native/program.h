// A list of native ops, with the pool and the memory that they run on.
#pragma once

#include <chrono>

#include "ops/context.h"

namespace moebox {

// What the plan allows in a step.
struct Limits {
  int tokens, outputs, vocabulary;
  std::vector<int> pages;       // in each cache group
  std::vector<bool> recurrent;  // whether they are slots of state
};

// It owns no weight, buffer or cache: whoever builds it keeps those alive. One thread uses it at a time.
class Program {
 public:
  Program(const Kernels& kernels, int threads, const Pool::Cpus& cpus, std::vector<Pool::Node> nodes,
          std::vector<int> decode_threads, Limits limits, std::span<u8> shared_scratch, std::span<u8> thread_scratch);

  void append(Op op) { ops_.push_back(std::move(op)); }
  Pool& pool() { return pool_; }
  double busy_seconds() const { return busy_.count(); }

  // Runs the ops from `first` up to `end` on one step, and returns its number of outputs.
  int run(std::vector<Segment> segments, size_t first, size_t end);

 private:
  Step check_step(std::vector<Segment> segments) const;

  Kernels kernels_;
  Pool pool_;
  Limits limits_;
  std::span<u8> shared_scratch_, thread_scratch_;
  std::vector<Op> ops_;
  std::chrono::duration<double> busy_{};
};

}  // namespace moebox
