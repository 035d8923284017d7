// The lookup tables of the formats that have one. They come from the gguf package, and are filled in before any use.
#pragma once

#include "formats/scalars.h"

namespace moebox {

struct Tables {
  i8 iq1[2048][8], iq2_xxs[256][8], iq2_xs[512][8], iq2_s[1024][8];
  i8 iq3_xxs[256][4], iq3_s[512][4];
  i8 iq4[16], fp4[16];  // the values of fp4 are doubled, to be whole
};

alignas(64) MOEBOX_GLOBAL Tables tables;

}  // namespace moebox
