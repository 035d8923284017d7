#include "probe.h"

#include <algorithm>
#include <chrono>

namespace moebox {

double read_bandwidth(Pool& pool, const unsigned char* memory, size_t size) {
  constexpr size_t kPiece = 1 << 20, kLine = 64, kAhead = 3072;
  constexpr int kPasses = 5;
  const Pool::Membership membership(pool);
  const int pieces = static_cast<int>(size / kPiece);
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(pieces, [&](int piece, int) {
      const unsigned char* first = memory + piece * kPiece;
      for (const unsigned char* line = first; line < first + kPiece; line += kLine) {
        __builtin_prefetch(line + kAhead);
        *static_cast<const volatile unsigned char*>(line);  // one byte brings its whole line from memory
      }
    });
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, pieces * kPiece / took.count());
  }
  return best;
}

}  // namespace moebox
