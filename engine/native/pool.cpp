#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <stdexcept>
#include <utility>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace moebox {
namespace {

using namespace std::chrono_literals;

// A waiting thread spins through the gaps within a step, yields through the gap between two steps, and then sleeps.
constexpr auto kSpinFor = 50us;
constexpr auto kYieldFor = 2ms;

constexpr int kTeamThreads = 8;
constexpr int kTakenBits = 22;

// x86 takes a hundred cycles over a subnormal number, so they are flushed to zero. Returns the mode before.
#ifdef __x86_64__
void relax() { _mm_pause(); }
void set_float_mode(unsigned mode) { _mm_setcsr(mode); }
unsigned flush_subnormals() {
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | 0x8040);
  return mode;
}
#else
void relax() { asm volatile("yield"); }
void set_float_mode(unsigned) {}
unsigned flush_subnormals() { return 0; }
#endif

// Returns whether `done` came true before it was time to sleep.
template <class Done>
bool spin_until(Done done) {
  for (const auto start = std::chrono::steady_clock::now();;) {
    for (int i = 0; i < 64; ++i) {
      if (done()) return true;
      relax();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYieldFor) return false;
    if (waited > kSpinFor) sched_yield();
  }
}

cpu_set_t set_of(const std::vector<int>& cpus) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  return set;
}

bool pin(pthread_t thread, const std::vector<int>& cpus) {
  const cpu_set_t set = set_of(cpus);
  return pthread_setaffinity_np(thread, sizeof set, &set) == 0;
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

// A share holds a round's number above the count of tasks taken in it, so a new round need not write to any share.
// Returns `size` or more where there is no task left, or where the round is over.
int64_t claim(std::atomic<uint64_t>& share, uint64_t round, int size) {
  const uint64_t untouched = round << kTakenBits;
  for (uint64_t word = share.load(std::memory_order_relaxed);;) {
    const int64_t taken = std::max<int64_t>(0, word - untouched);
    if (taken >= size || share.compare_exchange_weak(word, untouched + taken + 1, std::memory_order_relaxed)) {
      return taken;
    }
  }
}

}  // namespace

Pool::Pool(int threads, const Cpus& cpus, std::vector<Node> nodes, std::vector<int> few)
    : seats_(std::max(threads, 0)), few_(std::move(few)), shares_(seats_.size()), teams_(seats_.size()) {
  if (nodes.empty()) nodes = {{threads, {}}};
  starts_ = {0};
  for (const auto& [count, allowed] : nodes) starts_.push_back(starts_.back() + count);
  if (starts_.back() != threads || std::ranges::any_of(nodes, [](const Node& node) { return node.first < 1; }) ||
      (!cpus.empty() && cpus.size() != seats_.size())) {
    throw std::invalid_argument("a pool needs threads on each node, and a CPU for each thread or for none");
  }
  tasks_ = std::vector<std::atomic<int>>(nodes.size());
  working_ = std::vector<std::atomic<int>>(nodes.size());
  few_.resize(nodes.size(), threads);
  for (int node = 0; node < this->nodes(); ++node) {
    few_[node] = std::clamp(few_[node], 1, threads_on(node));
    for (int thread = starts_[node]; thread < starts_[node + 1]; ++thread) {
      seats_[thread] = {node, cpus.empty() || cpus[thread].empty() ? nodes[node].second : cpus[thread]};
    }
  }
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&Pool::serve, this, thread);
      if (!seats_[thread].cpus.empty()) pinned_as_asked_ &= pin(workers_.back().native_handle(), seats_[thread].cpus);
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  set_narrow(false);
  announce(round_ + 2);
  for (std::thread& worker : workers_) worker.join();
}

void Pool::set_narrow(bool narrow) {
  if (narrow_.load(std::memory_order_relaxed) == narrow) return;
  narrow_ = narrow;
  if (!narrow) futex(narrow_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void Pool::announce(uint64_t round) {
  round_ = round;
  if (sleepers_ > 0) {
    ++alarm_;
    futex(alarm_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }
}

void Pool::dispatch(int tasks, const void* body, Call call) {
  const uint64_t round = round_.load(std::memory_order_relaxed) + 1;
  body_ = body, call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  announce(round);
  work(0, round);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

// A thread may be any number of rounds late. It reads the body only once it has a task, and a round cannot end before
// that task does. It helps the threads 1, 2, 4, ... places after it, which evens the load with few looks.
void Pool::work(int thread, uint64_t round) {
  const int node = seats_[thread].node, first = starts_[node];
  const int count = working_[node].load(std::memory_order_acquire);
  const int tasks = tasks_[node].load(std::memory_order_acquire);
  if (round_.load(std::memory_order_relaxed) != round || thread - first >= count) return;
  auto begin = [&](int place) { return part_begin(tasks, std::min(place, count), count); };
  for (int distance = 0; distance < count; distance = std::max(1, 2 * distance)) {
    const int place = (thread - first + distance) % count, own = begin(place), size = begin(place + 1) - own;
    int finished = 0;
    for (int64_t taken; size && (taken = claim(shares_[first + place].word, round, size)) < size; ++finished) {
      try {
        call_(body_, node, own + static_cast<int>(taken), thread);
      } catch (...) {
        const std::lock_guard lock(failure_lock_);
        failure_ = std::current_exception();
      }
    }
    if (!finished) continue;

    // Tasks are counted by team first, or a hundred threads would queue for one cache line.
    const int leader = place / kTeamThreads * kTeamThreads, all = begin(leader + kTeamThreads) - begin(leader);
    std::atomic<uint64_t>& done = teams_[first + leader].word;
    if (done.fetch_add(finished, std::memory_order_acq_rel) + finished == static_cast<uint64_t>(all)) {
      done.store(0, std::memory_order_relaxed);
      if (unfinished_.fetch_sub(all, std::memory_order_release) == all) return;
    }
  }
}

void Pool::serve(int thread) {
  pthread_setname_np(pthread_self(), "moebox-kernels");
  flush_subnormals();
  uint64_t seen = 0, round = 0;
  auto is_new = [&] { return (round = round_) != seen && round % 2 == 0; };
  const int node = seats_[thread].node;
  const bool is_spare = thread - starts_[node] >= few_[node];
  for (;; work(thread, seen = round)) {
    while (is_spare && narrow_) futex(narrow_, FUTEX_WAIT_PRIVATE, 1);
    if (!spin_until(is_new)) {
      ++sleepers_;
      for (uint32_t alarm = alarm_; !is_new(); alarm = alarm_) futex(alarm_, FUTEX_WAIT_PRIVATE, alarm);
      --sleepers_;
    }
    if (stopping_) return;
  }
}

Pool::Membership::Membership(const Pool& pool) : old_mode_(flush_subnormals()) {
  const std::vector<int>& cpus = pool.seats_[0].cpus;
  const cpu_set_t seat = set_of(cpus);
  moved_ = !cpus.empty() && sched_getaffinity(0, sizeof old_cpus_, &old_cpus_) == 0 && !CPU_EQUAL(&old_cpus_, &seat) &&
           pin(pthread_self(), cpus);
}

Pool::Membership::~Membership() {
  if (moved_) sched_setaffinity(0, sizeof old_cpus_, &old_cpus_);
  set_float_mode(old_mode_);
}

}  // namespace moebox
