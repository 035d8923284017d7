#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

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

bool pin(pthread_t thread, int cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  return pthread_setaffinity_np(thread, sizeof set, &set) == 0;
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

Pool::Pool(int threads, std::vector<int> cpus) : shares_(threads), cpus_(std::move(cpus)) {
  if (threads < 1 || (!cpus_.empty() && cpus_.size() != shares_.size())) {
    throw std::invalid_argument("a pool needs a thread, and a CPU for each thread or for none");
  }
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&Pool::serve, this, thread);
      if (!cpus_.empty()) pinned_as_asked_ &= pin(workers_.back().native_handle(), cpus_[thread]);
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++round_;
  futex(round_, FUTEX_WAKE_PRIVATE, INT_MAX);
  for (std::thread& worker : workers_) worker.join();
}

void Pool::dispatch(int tasks, const void* body, Call call) {
  body_ = body, call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t count = shares_.size();
  for (uint64_t thread = 0; thread < count; ++thread) {
    shares_[thread].tasks.store((tasks * (thread + 1) / count) << 32 | tasks * thread / count,
                                std::memory_order_release);
  }
  ++round_;
  if (sleepers_ > 0) futex(round_, FUTEX_WAKE_PRIVATE, INT_MAX);
  work(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

// A thread that is late from one round may claim a task of the next. That is sound: it reads the body after the claim,
// and the round cannot end before it reports the task.
void Pool::work(int thread) {
  auto is_left = [](uint64_t tasks) { return static_cast<uint32_t>(tasks) < tasks >> 32; };
  for (int step = 0; step < threads(); ++step) {
    std::atomic<uint64_t>& share = shares_[(thread + step) % threads()].tasks;
    int finished = 0;
    while (is_left(share.load(std::memory_order_relaxed))) {
      const uint64_t claim = share.fetch_add(1, std::memory_order_acquire);
      if (!is_left(claim)) break;
      try {
        call_(body_, static_cast<uint32_t>(claim), thread);
      } catch (...) {
        const std::lock_guard lock(failure_lock_);
        failure_ = std::current_exception();
      }
      ++finished;
    }
    if (finished && unfinished_.fetch_sub(finished, std::memory_order_release) == finished) return;
  }
}

void Pool::serve(int thread) {
  pthread_setname_np(pthread_self(), "moebox-kernels");
  flush_subnormals();
  for (uint32_t seen = 0;;) {
    if (!spin_until([&] { return round_.load(std::memory_order_relaxed) != seen; })) {
      ++sleepers_;
      while (round_ == seen) futex(round_, FUTEX_WAIT_PRIVATE, seen);
      --sleepers_;
    }
    seen = round_;
    if (stopping_) return;
    work(thread);
  }
}

Pool::Membership::Membership(const Pool& pool) : old_mode_(flush_subnormals()) {
  moved_ = !pool.cpus_.empty() && sched_getaffinity(0, sizeof old_cpus_, &old_cpus_) == 0 &&
           pin(pthread_self(), pool.cpus_[0]);
}

Pool::Membership::~Membership() {
  if (moved_) sched_setaffinity(0, sizeof old_cpus_, &old_cpus_);
  set_float_mode(old_mode_);
}

}  // namespace moebox
