// Measures the limits that decode and prefill are held to.
#pragma once

#include <cstddef>

#include "kernels/kernels.h"
#include "pool.h"

namespace moebox {

// The fastest of a few passes of the pool's threads over `size` bytes, in bytes a second.
double read_bandwidth(Pool& pool, const unsigned char* memory, size_t size);

// The same for one pass of the Q4_K kernel with one token, which reads as `kernels.reading` says.
double decode_bandwidth(Pool& pool, const Kernels& kernels, const unsigned char* memory, size_t size);

// Operations a second, at two for a multiply and add, of the tiled kernel on 4-bit weights that are in the cache.
double int8_throughput(Pool& pool, const Kernels& kernels);

}  // namespace moebox
