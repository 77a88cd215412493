// The passes that run around every family's kernels for listed keys.
#pragma once

#include "attention/sparse/gpu/launch_arguments.hpp"

namespace attentile::cuda::listed {

// `whole` is the whole batch, and not a slice of it. With `only_if_alarmed` the kernels end at once
// unless the exact route is going to run.
void launch_inversion(const Arguments& whole, bool only_if_alarmed);

// Turns the KeySums into dK and dV.
void launch_sum_rounding(const Arguments& args);

// `whole` has the caller's own problem and tensors.
void launch_exact_route(const Arguments& whole);
void launch_early_exact_route(const Arguments& whole);  // what that calls on Hopper, forward

}  // namespace attentile::cuda::listed
