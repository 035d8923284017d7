// The threads that run the kernels. The thread that calls `run` is the first of them.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace moebox {

class Pool {
 public:
  using Node = std::pair<int, std::vector<int>>;  // a NUMA node's count of threads, and the CPUs that they may run on

  using Cpus = std::vector<std::vector<int>>;  // for each thread, where it may run; none stands for its node's

  // `cpus` may be empty. With no `nodes`, all threads are of one. `few` is empty, or has a count for each node.
  Pool(int threads, const Cpus& cpus, std::vector<Node> nodes = {}, std::vector<int> few = {});
  ~Pool();

  int threads() const { return static_cast<int>(seats_.size()); }
  int nodes() const { return static_cast<int>(tasks_.size()); }
  int threads_on(int node) const { return starts_[node + 1] - starts_[node]; }
  int working_on(int node) const { return narrow_.load(std::memory_order_relaxed) ? few_[node] : threads_on(node); }
  bool pinned_as_asked() const { return pinned_as_asked_; }
  uint64_t barriers() const { return round_ / 2; }  // how often the threads have been waited for

  // While the pool is narrow, only the first `few` threads of each node work, and the others sleep.
  void set_narrow(bool narrow);

  // Calls body(node, task, thread) for each of a node's count(node) tasks, on that node's threads, and returns when all
  // have ended. If any threw, so does this.
  //
  // Each thread starts on its own run of consecutive tasks, so that it streams through memory, and then takes from
  // others'. Nothing waits for a thread that holds no task, so a slow or sleeping core costs little more than one task.
  template <class Count, class Body>
  void run_by_node(const Count& count, const Body& body) {
    if (const int own = count(0); threads() == 1 || (nodes() == 1 && own <= 1)) {
      for (int task = 0; task < own; ++task) body(0, task, 0);
      return;
    }
    round_.store(round_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    int tasks = 0;
    for (int node = 0; node < nodes(); ++node) {
      const int own = count(node);
      tasks_[node].store(own, std::memory_order_release);
      working_[node].store(working_on(node), std::memory_order_release);
      tasks += own;
    }
    dispatch(tasks, &body,
             [](const void* b, int node, int task, int thread) { (*static_cast<const Body*>(b))(node, task, thread); });
  }

  // The same for body(task, thread), where any node will do.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1) return body(0, 0);
    auto begin = [&](int node) { return node ? part_begin(tasks, starts_[node], threads()) : 0; };
    run_by_node([&](int node) { return begin(node + 1) - begin(node); },
                [&](int node, int task, int thread) { body(begin(node) + task, thread); });
  }

  // While it lives, the calling thread is on the pool's first CPU and treats subnormal numbers as the pool does.
  class Membership {
   public:
    explicit Membership(const Pool& pool);
    ~Membership();
    void stay() { moved_ = false; }  // on that CPU afterwards, so that the thread's next membership moves nothing

   private:
    cpu_set_t old_cpus_;
    bool moved_ = false;
    unsigned old_mode_;
  };

 private:
  using Call = void (*)(const void* body, int node, int task, int thread);

  struct Seat {
    int node;
    std::vector<int> cpus;
  };

  struct alignas(128) Line {
    std::atomic<uint64_t> word{0};
  };

  // Rounded up, so that the first thread, which is already awake, is the first to have a task.
  static int part_begin(int64_t tasks, int part, int parts) { return (tasks * part + parts - 1) / parts; }

  void announce(uint64_t round);
  void dispatch(int tasks, const void* body, Call call);
  void work(int thread, uint64_t round);
  void serve(int thread);
  void stop();

  std::vector<Seat> seats_;
  std::vector<int> starts_;  // the first thread of each node, and then the count of all
  std::vector<int> few_;
  std::vector<Line> shares_, teams_;
  std::vector<std::atomic<int>> tasks_, working_;  // of each node, in this round
  std::vector<std::thread> workers_;
  bool pinned_as_asked_ = true;
  std::mutex failure_lock_;
  std::exception_ptr failure_;
  alignas(128) std::atomic<uint64_t> round_{0};  // odd while the next round's counts are being written
  std::atomic<bool> stopping_{false};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<uint32_t> alarm_{0};
  alignas(128) std::atomic<uint32_t> narrow_{0};
};

}  // namespace moebox
