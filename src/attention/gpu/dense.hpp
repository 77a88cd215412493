// Softmax attention on a GPU.
#pragma once

#include <cstddef>

#include "attention/cached/page_table.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/plans/gpu_plan.hpp"
#include "attention/problem.hpp"
#include "base/cuda/runtime/device.hpp"

namespace attentile::cuda {

// Enqueues the planned copies and kernels. It neither allocates nor waits. `packed_map` is needed
// if the problem has packed sequences. Only the Hopper forward kernel takes `pages`.
void run_attention(const GpuAttentionPlan& plan, const AttentionData& data, std::byte* workspace,
                   const Queue& queue, const varlen::PackedTileMap* packed_map = nullptr,
                   const PageTable& pages = {});

}  // namespace attentile::cuda
