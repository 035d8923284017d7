#include "mapping_guard.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <mutex>

namespace moebox {

// The handler can take no lock, so a range is never freed: one whose size is 0 waits to be used again.
struct MappingGuard::Range {
  std::atomic<uintptr_t> begin{0}, fault{0};
  std::atomic<size_t> size{0};
  Range* next = nullptr;
};

namespace {

std::atomic<MappingGuard::Range*> ranges{nullptr};
std::mutex adding;
struct sigaction earlier;

void on_bus_error(int number, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  for (auto* range = ranges.load(); range && info->si_code > 0; range = range->next) {  // not one that kill() sent
    const size_t size = range->size;
    const uintptr_t begin = range->begin;
    if (address - begin >= size) continue;
    range->fault = address;
    constexpr int kZeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    if (mmap(reinterpret_cast<void*>(begin), size, PROT_READ, kZeros, -1, 0) != MAP_FAILED) return;
  }
  sigaction(number, &earlier, nullptr);
  raise(number);
}

}  // namespace

MappingGuard::MappingGuard(const void* data, size_t size) {
  const std::lock_guard lock(adding);
  if (!ranges.load()) {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier);
  }
  for (range_ = ranges; range_ && range_->size;) range_ = range_->next;
  if (!range_) ranges = range_ = new Range{.next = ranges};
  range_->begin = reinterpret_cast<uintptr_t>(data);
  range_->fault = 0;
  range_->size = size;
}

MappingGuard::~MappingGuard() { range_->size = 0; }

std::optional<size_t> MappingGuard::fault() const {
  const uintptr_t address = range_->fault;
  return address ? std::optional(address - range_->begin) : std::nullopt;
}

}  // namespace moebox
