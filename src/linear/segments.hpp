// Decides into how many segments a sweep cuts each sequence.
#pragma once

#include "linear/steps.hpp"

namespace attentile {

// Sets the sweep's segments and their length. Everything else in it must be set.
void choose_segments(Sweep& sweep, const SweepTiling& tiling);

}  // namespace attentile
