// The second attempt at a call in which something overflowed.
#pragma once

#include "linear/cpu/kernels.hpp"

namespace attentile::cpu {

// Runs the call on float64 copies of its tensors, which it allocates, and replaces the results that
// are not finite.
void rerun_in_float64(const LinearCall& call);

}  // namespace attentile::cpu
