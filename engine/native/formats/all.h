// The table of weight formats.
#pragma once

#include "formats/floats.h"
#include "formats/kquants.h"
#include "formats/legacy.h"

namespace moebox {

template <class... Formats>
struct FormatList {};

using AllFormats = FormatList<F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K>;

}  // namespace moebox
