// Put before a kernel file, this lets a CPU with only AVX2 run it. SIMDe stands in for AVX-512 and VNNI. AMX is a model
// of the tile registers that follows Intel's manual, and aborts where the real ones would fault.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/abs.h>
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/movm.h>
#include <simde/x86/avx512/set1.h>

#include <cassert>
#include <cstring>

namespace {

// Not inlined, or the unrolled kernels would take minutes to compile.
template <auto Function, class... Arguments>
[[gnu::noinline]] auto emulated(Arguments... arguments) {
  return Function(arguments...);
}

template <class Whole, class Half>
Whole both(Half low, Half high) {
  const Half halves[] = {low, high};
  return __builtin_bit_cast(Whole, halves);
}

inline __m128i low(__m256i x) { return _mm256_castsi256_si128(x); }
inline __m128i high(__m256i x) { return _mm256_extracti128_si256(x, 1); }
inline __m128i halves(__m512 x, int side) {
  return _mm256_cvtps_ph((__m256)simde_mm512_extracti64x4_epi64((__m512i)x, side), _MM_FROUND_TO_NEAREST_INT);
}

struct Tiles {
  struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes;
  uint8_t data[8][16][64];

  void configure(const void* source) {
    *this = {};
    memcpy(&shapes, source, 64);
    assert(shapes.palette == 1);
    for (const uint8_t byte : shapes.reserved) assert(!byte);
    for (int i = 0; i < 16; ++i) {
      assert(shapes.rows[i] <= (i < 8 ? 16 : 0) && shapes.row_bytes[i] <= 64 &&
             !shapes.rows[i] == !shapes.row_bytes[i]);
    }
  }

  auto& tile(int i) {
    assert(shapes.palette == 1 && shapes.rows[i] && shapes.row_bytes[i] % 4 == 0);
    return data[i];
  }

  [[gnu::noinline]] void zero(int i) { memset(tile(i), 0, sizeof data[i]); }

  [[gnu::noinline]] void load(int i, const void* base, size_t stride) {
    zero(i);
    for (int r = 0; r < shapes.rows[i]; ++r) memcpy(data[i][r], (const char*)base + r * stride, shapes.row_bytes[i]);
  }

  [[gnu::noinline]] void store(int i, void* base, size_t stride) {
    for (int r = 0; r < shapes.rows[i]; ++r) memcpy((char*)base + r * stride, tile(i)[r], shapes.row_bytes[i]);
  }

  // Signed bytes in `a`, unsigned in `b`.
  [[gnu::noinline]] void multiply(int c, int a, int b) {
    assert(c != a && c != b && a != b && shapes.rows[c] == shapes.rows[a]);
    assert(shapes.row_bytes[c] == shapes.row_bytes[b] && shapes.row_bytes[a] == 4 * shapes.rows[b]);
    const auto &left = tile(a), &right = tile(b);
    for (int m = 0; m < shapes.rows[c]; ++m) {
      int sums[16];
      memcpy(sums, tile(c)[m], sizeof sums);
      for (int k = 0; k < shapes.row_bytes[a]; ++k) {
        for (int n = 0; n < shapes.row_bytes[c] / 4; ++n) sums[n] += int8_t(left[m][k]) * right[k / 4][4 * n + k % 4];
      }
      memcpy(data[c][m], sums, sizeof sums);
    }
  }
};

thread_local Tiles tiles;

}  // namespace

#undef _mm512_cvtps_ph
#undef _mm512_extracti64x4_epi64
#undef _mm256_dpbusd_epi32
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud

#define _mm256_dpbusd_avx_epi32 emulated<simde_mm256_dpbusd_epi32>
#define _mm256_dpbusd_epi32 emulated<simde_mm256_dpbusd_epi32>
#define _mm256_movm_epi8 emulated<simde_mm256_movm_epi8>
#define _mm512_abs_epi8 emulated<simde_mm512_abs_epi8>
#define _mm512_add_epi16 emulated<simde_mm512_add_epi16>
#define _mm512_castps512_ps256 emulated<simde_mm512_castps512_ps256>
#define _mm512_dpbusd_epi32 emulated<simde_mm512_dpbusd_epi32>
#define _mm512_extracti64x4_epi64 emulated<simde_mm512_extracti64x4_epi64>
#define _mm512_madd_epi16 emulated<simde_mm512_madd_epi16>
#define _mm512_maddubs_epi16 emulated<simde_mm512_maddubs_epi16>
#define _mm512_movepi8_mask emulated<simde_mm512_movepi8_mask>
#define _mm512_movm_epi8 emulated<simde_mm512_movm_epi8>
#define _mm512_set1_epi16 simde_mm512_set1_epi16

// Debian's SIMDe lacks these.
#define _mm512_cvtepu16_epi32(x) both<__m512i>(_mm256_cvtepu16_epi32(low(x)), _mm256_cvtepu16_epi32(high(x)))
#define _mm512_cvtph_ps(x) both<__m512>(_mm256_cvtph_ps(low(x)), _mm256_cvtph_ps(high(x)))
#define _mm512_cvtps_ph(x, rounding) both<__m256i>(halves(x, 0), halves(x, 1))

#define _tile_loadconfig tiles.configure
#define _tile_release() (tiles = {})
#define _tile_zero tiles.zero
#define _tile_loadd tiles.load
#define _tile_stored tiles.store
#define _tile_dpbsud tiles.multiply
