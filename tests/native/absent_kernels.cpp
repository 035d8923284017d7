// What the linker takes for an instruction set that a build leaves out, since this CPU cannot run it.
#include <cstdlib>

#include "kernels/kernels.h"

namespace moebox {

[[gnu::weak]] Kernels avx2_kernels() { std::abort(); }
[[gnu::weak]] Kernels avx2_vnni_kernels() { std::abort(); }
[[gnu::weak]] Kernels avx512_kernels() { std::abort(); }
[[gnu::weak]] Kernels avx512_vnni_kernels() { std::abort(); }
[[gnu::weak]] Kernels amx_kernels() { std::abort(); }

}  // namespace moebox
