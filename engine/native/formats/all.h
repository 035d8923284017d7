// The table of weight formats.
#pragma once

#include "formats/codebooks.h"
#include "formats/floats.h"
#include "formats/grids.h"
#include "formats/kquants.h"
#include "formats/legacy.h"
#include "formats/ternary.h"

namespace moebox {

template <class... Formats>
struct FormatList {};

using AllFormats = FormatList<F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M,
                              IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, TQ1_0, TQ2_0, MXFP4, NVFP4>;

}  // namespace moebox
