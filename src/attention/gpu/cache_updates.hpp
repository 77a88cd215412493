// The small kernels around attention over a cache.
#pragma once

#include "attention/cached/cache_index.hpp"

namespace attentile::cuda::cache {

// Turns lengths into what the tiled kernels take. A sequence with a bad length gets no keys.
void launch_prefill_sequences(const AttentionProblem& problem, const AttentionData& data,
                              PrefillSequence* sequences, void* stream);

// Fills the results of such a sequence with NaN, and those of one that sees a missing page.
void launch_spoil(const AttentionProblem& problem, const AttentionData& data, void* stream);

}  // namespace attentile::cuda::cache
