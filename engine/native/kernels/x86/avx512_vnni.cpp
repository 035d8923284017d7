// Kernels for x86-64 with AVX-512 and VNNI, and with AMX too. A compiler never emits AMX unasked, so they can share a
// file.
#define MOEBOX_AVX2
#define MOEBOX_AVX512
#define MOEBOX_VNNI

#include "kernels/x86/amx.h"

namespace moebox {

// Until the probe has chosen: the fastest way on Zen 5.
constexpr Reading kOneRun{.strips = 1, .prefetch_bytes = 8192};

Kernels avx512_vnni_kernels() { return make_table<Integers<VnniTiles>>(AllFormats{}, kOneRun); }
Kernels amx_kernels() { return make_table<AmxIntegers>(AllFormats{}, kOneRun); }

}  // namespace moebox
