// What the sweeps of a backward pass leave for one chunk of one head, in tiles stored by lanes.
#pragma once

#include "delta/portable/launches.hpp"
#include "delta/portable/tiles.cuh"

namespace attentile::cuda::delta_kernels::portable {

template <typename Element>
struct Traces {
  using Plain = typename Format<Element>::Plain;
  using Fine = typename Format<Element>::Fine;

  // [key step][value step], with a row for each key feature, as right factors.
  std::byte* state;       // before the chunk
  std::byte* grad_state;  // of the state after it
  // [value step][tile of tokens], with a row for each token.
  std::byte* errors;        // fine, as right factors: v less what the state predicts
  std::byte* grad_updates;  // as left factors: the gradient of beta times that

  ATTENTILE_DEVICE Traces(const Launch& launch, int head, int chunk) {
    const PortableDeltaPlan& plan = launch.plan;
    const int state_bytes = plan.key_steps * plan.value_steps * Plain::kBytes;
    const int tiles = plan.value_steps * kChunkTiles;
    state = launch.part_of(plan.states_offset, state_bytes, head, chunk);
    grad_state = launch.part_of(plan.grad_states_offset, state_bytes, head, chunk);
    errors = launch.part_of(plan.errors_offset, tiles * Fine::kBytes, head, chunk);
    grad_updates = launch.part_of(plan.grad_updates_offset, tiles * Plain::kBytes, head, chunk);
  }
};

}  // namespace attentile::cuda::delta_kernels::portable
