// Stands in for src/base/cuda/ptx/gather.cuh.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"

namespace attentile::cuda {

// The copies end at once.
inline void extend_until_copied(Barrier& /*barrier*/) { wait_for_all_copies(); }

// A card may always be too early.
inline bool has_ended(const Barrier& /*barrier*/, uint32_t /*parity*/) { return false; }

}  // namespace attentile::cuda
