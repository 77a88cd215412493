// The passes around the CPU kernels, for offsets, lengths and pages that have been checked.
#pragma once

#include "attention/packed/plan.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

void append_to_cache(const AttentionProblem& problem, const AttentionData& data);
void gather_packed_inputs(const BoundTileMap& bound, int workers, const Threads& threads);
void deliver_packed_results(const BoundTileMap& bound, int workers, const Threads& threads);

}  // namespace attentile::cpu
