#include "probe.h"

#include <algorithm>
#include <chrono>

#include "formats/kquants.h"
#include "kernels/strips.h"

namespace moebox {
namespace {

// Tasks a second, in the fastest of a few passes.
template <class Body>
double best_rate(Pool& pool, int tasks, const Body& body) {
  constexpr int kPasses = 5;
  const Pool::Membership membership(pool);
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(tasks, body);
    best = std::max(best, tasks / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace

// As decode reads: in strips, and whole lines. Touching one byte of each line is slower on Zen 3, by a quarter.
double read_bandwidth(Pool& pool, const unsigned char* memory, size_t size) {
  constexpr size_t kPiece = 1 << 20, kStrip = kPiece / kStrips, kAhead = kPrefetchBytes / kStrips, kRun = 256;
  return kPiece * best_rate(pool, static_cast<int>(size / kPiece), [&](int piece, int) {
           for (size_t at = 0; at < kStrip; at += kRun) {
             const size_t ahead = at + kAhead < kStrip ? kAhead : kAhead + kPiece - kStrip;
             for (int strip = 0; strip < kStrips; ++strip) {
               const u8* run = memory + piece * kPiece + strip * kStrip + at;
               MOEBOX_UNROLL for (size_t line = 0; line < kRun; line += kCacheLine) {
                 __builtin_prefetch(run + line + ahead);
                 MOEBOX_UNROLL for (int word = 0; word < kCacheLine / 8; ++word) {
                   reinterpret_cast<const volatile u64*>(run + line)[word];
                 }
               }
             }
           }
         });
}

double int8_throughput(Pool& pool, const Kernels& kernels) {
  constexpr int kSpans = 4, kTokens = 128, kTasksEach = 16;
  struct alignas(64) Own {
    u8 scratch[product_scratch(kSpans * kSpan)];
    float out[kTokens][kProductRows];
  };
  std::vector<Own> own(pool.threads());
  const std::vector<u8> weights(kProductRows * kSpans * Q4_K::kBytes, 0x21);
  const std::vector<Span> spans(kTokens * kSpans);
  const void* inputs[kTokens];
  for (int t = 0; t < kTokens; ++t) inputs[t] = &spans[t * kSpans];
  return 2.0 * kProductRows * kSpans * kSpan * kTokens *
         best_rate(pool, kTasksEach * pool.threads(), [&](int, int thread) {
           kernels.formats[Q4_K::kType].multiply({weights.data(),
                                                  kSpans * Q4_K::kBytes,
                                                  kProductRows,
                                                  kSpans * kSpan,
                                                  inputs,
                                                  kTokens,
                                                  {own[thread].out[0]},
                                                  weights.data(),
                                                  own[thread].scratch});
         });
}

}  // namespace moebox
