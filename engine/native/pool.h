// The threads that run the kernels. The thread that calls `run` is the first of them.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace moebox {

class Pool {
 public:
  // `cpus` names a CPU for each thread, or is empty.
  Pool(int threads, std::vector<int> cpus);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }
  bool pinned_as_asked() const { return pinned_as_asked_; }

  // Calls body(task, thread) for each task, and returns when all have ended. If any threw, so does this.
  //
  // Each thread starts on its own run of consecutive tasks, so that it streams through memory, and then takes from the
  // others'. Nothing waits for a thread that holds no task, so a slow or sleeping core costs one task at most.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || threads() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 0) {
      dispatch(tasks, &body, [](const void* b, int task, int thread) { (*static_cast<const Body*>(b))(task, thread); });
    }
  }

  // While it lives, the calling thread is on the pool's first CPU and treats subnormal numbers as the pool does.
  class Membership {
   public:
    explicit Membership(const Pool& pool);
    ~Membership();

   private:
    cpu_set_t old_cpus_;
    bool moved_ = false;
    unsigned old_mode_;
  };

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(128) Share {
    std::atomic<uint64_t> tasks{0};  // the end in the high word, the next task in the low word
  };

  void dispatch(int tasks, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<int> cpus_;
  std::vector<std::thread> workers_;
  bool pinned_as_asked_ = true;
  std::mutex failure_lock_;
  std::exception_ptr failure_;
  alignas(128) std::atomic<uint32_t> round_{0};
  std::atomic<bool> stopping_{false};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace moebox
