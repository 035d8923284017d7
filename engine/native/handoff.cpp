#include "handoff.h"

#include <cstring>
#include <utility>

namespace moebox {

int Handoff::begin(std::vector<Segment> segments) {
  const std::lock_guard lock(busy_);
  segments_ = std::move(segments);
  return program_.run(segments_, 0, 0);
}

void Handoff::run(size_t first, size_t end) {
  const std::lock_guard lock(busy_);
  program_.run(segments_, first, end);
}

std::pair<uintptr_t, uintptr_t> Handoff::host_call(size_t first, size_t end) {
  return {reinterpret_cast<uintptr_t>(&answer),
          reinterpret_cast<uintptr_t>(&calls_.emplace_back(Call{this, first, end}))};
}

void Handoff::finish() {
  const std::lock_guard lock(busy_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Handoff::copy(const std::vector<Piece>& pieces) {
  constexpr size_t kTaskBytes = 256 << 10;
  std::vector<Piece> tasks;
  for (const auto& [target, source, size] : pieces) {
    for (size_t at = 0; at < size; at += kTaskBytes) {
      tasks.emplace_back(target + at, source + at, std::min(kTaskBytes, size - at));
    }
  }
  const std::lock_guard lock(busy_);
  const Pool::Membership membership(program_.pool());
  program_.pool().run(static_cast<int>(tasks.size()), [&](int task, int) {
    const auto& [target, source, size] = tasks[task];
    std::memcpy(reinterpret_cast<void*>(target), reinterpret_cast<const void*>(source), size);
  });
}

void Handoff::answer(void* argument) noexcept {
  const auto& [handoff, first, end] = *static_cast<const Call*>(argument);
  // Left free, it could wake on a CPU where another of the pool's threads spins, and be moved at every layer.
  Pool::Membership(handoff->program_.pool()).stay();
  try {
    handoff->run(first, end);
  } catch (...) {
    const std::lock_guard lock(handoff->busy_);
    handoff->failure_ = std::current_exception();
  }
}

}  // namespace moebox
