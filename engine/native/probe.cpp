#include "probe.h"

#include <algorithm>
#include <chrono>

#include "formats/kquants.h"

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

double read_bandwidth(Pool& pool, const unsigned char* memory, size_t size) {
  constexpr size_t kPiece = 1 << 20, kLine = 64, kAhead = 3072;
  return kPiece * best_rate(pool, static_cast<int>(size / kPiece), [&](int piece, int) {
           const unsigned char* first = memory + piece * kPiece;
           for (const unsigned char* line = first; line < first + kPiece; line += kLine) {
             __builtin_prefetch(line + kAhead);
             *static_cast<const volatile unsigned char*>(line);  // one byte brings its whole line from memory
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
           kernels.formats[Q4_K::kType].multiply({weights.data(), kSpans * Q4_K::kBytes, kProductRows, kSpans * kSpan,
                                                  inputs, kTokens, own[thread].out, weights.data(),
                                                  own[thread].scratch});
         });
}

}  // namespace moebox
