// The kernels that every GPU shares, whichever family takes the chunks.
#pragma once

#include <cstddef>

#include "delta/gpu/call.hpp"
#include "delta/token_plan.hpp"

namespace attentile::cuda::delta_kernels {

// Fills the table and zeroes the flags and counters, where the call has them.
void launch_setup(const Call& call, void* stream);

// In a call with flags they take what has no chunks or is flagged, and otherwise everything.
void launch_token_forward(const Call& call, const TokenPlan& plan, void* stream);
void launch_token_backward(const Call& call, const TokenPlan& plan, std::byte* workspace,
                           void* stream);

}  // namespace attentile::cuda::delta_kernels
