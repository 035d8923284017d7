// Measures the limit that decode is held to.
#pragma once

#include <cstddef>

#include "pool.h"

namespace moebox {

// The fastest of a few passes of the pool's threads over `size` bytes, in bytes a second.
double read_bandwidth(Pool& pool, const unsigned char* memory, size_t size);

}  // namespace moebox
