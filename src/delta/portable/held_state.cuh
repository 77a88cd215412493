// The 16 columns of a state that a warp of a sweep holds, as one transposed tile for each step.
// They are in shared memory, so that the number of steps can be data. Each thread has its own part.
#pragma once

#include "delta/portable/chunk_rows.cuh"

namespace attentile::cuda::delta_kernels::portable {

class HeldState {
 public:
  ATTENTILE_DEVICE HeldState(const Call& call, float4* shared, int steps, int head, int value_step)
      : call_(call),
        tiles_(shared + threadIdx.x),
        steps_(steps),
        head_(head),
        value_step_(value_step) {}

  ATTENTILE_DEVICE Tile at(int step) const {
    const float4 low = tiles_[2 * step * kGroupThreads];
    const float4 high = tiles_[(2 * step + 1) * kGroupThreads];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  ATTENTILE_DEVICE void set(int step, const Tile& tile) const {
    tiles_[2 * step * kGroupThreads] = {tile[0], tile[1], tile[2], tile[3]};
    tiles_[(2 * step + 1) * kGroupThreads] = {tile[4], tile[5], tile[6], tile[7]};
  }

  ATTENTILE_DEVICE void load(const States& states, int64_t state) const {
    float* const matrix = states.matrix(state, head_);
#pragma unroll 2
    for (int step = 0; step < steps_; ++step) {
      Tile tile{};
      if (matrix != nullptr) {
        for_each_element(states, matrix, step, [&](int i, float& element) { tile[i] = element; });
      }
      set(step, tile);
    }
  }

  ATTENTILE_DEVICE void store(const States& states, int64_t state, Watch& watch) const {
    float* const matrix = states.matrix(state, head_);
#pragma unroll 1
    for (int step = 0; matrix != nullptr && step < steps_; ++step) {
      const Tile tile = at(step);
      for_each_element(states, matrix, step, [&](int i, float& element) { element = tile[i]; });
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) watch.add(tile[i]);
    }
  }

 private:
  // Calls visit(value, element) for those of a step's values that lie inside the matrix.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_element(const States& states, float* matrix, int step,
                                         Visit visit) const {
    const int row = step * kTileSize + lane_index() % 4 * kSlots;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = value_step_ * kTileSize + feature_at(row_of(value_at(half, 0)));
      const int rows = column < call_.value_features ? call_.key_features - row : 0;
      float* element = matrix + row * states.strides.row + column * states.column;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot, element += states.strides.row) {
        element = held(element);
        if (slot < rows) visit(value_at(half, slot), *element);
      }
    }
  }

  const Call& call_;
  float4* tiles_;
  int steps_;
  int head_;
  int value_step_;
};

}  // namespace attentile::cuda::delta_kernels::portable
