// Brings the left operand's values and positions to shared memory, as they are stored.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"
#include "vnm/hopper/pipeline.cuh"

namespace attentile::cuda::vnm_kernels {

// For the last kThreads of the block's first warpgroup.
template <typename Shape, int kThreads>
class LeftLoader {
 public:
  using Memory = HopperMemory<Shape>;

  ATTENTILE_DEVICE LeftLoader(const HopperProduct& call, Memory& shared)
      : call_(call), shared_(shared), cursor_(shared.left) {}

  ATTENTILE_DEVICE void start(const HopperTile<Shape>& tile) {
    const int thread = threadIdx.x % kThreads;
    rows_ = tile.rows;
    origin_ = tile.origin(call_.values.strides, tile.first_row, 0);
    values_ = tile.at(call_.values, tile.first_row + thread / kWarpThreads, lane_index() * 2);
    const bool by_words = call_.positions_by_words;
    positions_ = tile.at(call_.positions, tile.first_row + (by_words ? thread / 4 : thread),
                         by_words ? thread % 4 : 0);
  }

  ATTENTILE_DEVICE void load(int step) {
    if (call_.sparse && step % 2 != 0) return;
    const int slot = cursor_.wait_until_empty();
    Barrier& full = shared_.left[slot].full;
    if (call_.values_by_words) {
      copy_value_words(slot);
    } else if (threadIdx.x == kGroupThreads - kWarpThreads) {
      full.arrive_expecting(sizeof(shared_.values[slot]));
      copy_box(&shared_.values[slot], call_.values_map, origin_, full);
    }
    if (call_.sparse) copy_positions(slot, step * vnm::kStepWords);
    arrive_after_copies(full);
    origin_.column += kPanelColumns;
  }

 private:
  // Calls copy(down, source) for every kStep-th of the rows. Those that the tile lacks are left as
  // they are, since they only reach results that are not written.
  template <int kStep, typename T, typename Copy>
  static ATTENTILE_DEVICE void for_each_row(int rows, const T* source, int64_t stride, Copy copy) {
    if (rows > Shape::kRows - kStep) {
#pragma unroll
      for (int down = 0; down < Shape::kRows; down += kStep, source += kStep * stride)
        copy(down, source);
    } else {
#pragma unroll 1
      for (int down = 0; down < rows; down += kStep, source += kStep * stride) copy(down, source);
    }
  }

  // For rows that the copy engine cannot address. A warp copies one at a time.
  ATTENTILE_DEVICE void copy_value_words(int slot) const {
    const int row = threadIdx.x % kThreads / kWarpThreads;
    const bool present = origin_.column + lane_index() * 2 < call_.kept;
    const uint32_t target = shared_.values[slot].address() + lane_index() % 4 * 4 +
                            swizzled_offset(Shape::kRows, row, lane_index() / 4);
    const auto copy = [&](int down, const uint16_t* source) {
      copy_word((target ^ down % 8 * 16) + down * kPanelRowBytes, source, present);
    };
    for_each_row<kThreads / kWarpThreads>(rows_ - row, values_ + origin_.column,
                                          call_.values.strides.row, copy);
  }

  // Words pass through the L1 cache, and so take bandwidth from wgmma. Vectors do not.
  ATTENTILE_DEVICE void copy_positions(int slot, int first_word) const {
    const int thread = threadIdx.x % kThreads;
    if (!call_.positions_by_words) {
#pragma unroll
      for (int down = 0; down < Shape::kRows; down += kThreads) {
        if (thread + down >= rows_) break;
        copy_vector(shared_address(shared_.positions[slot][thread + down]),
                    positions_ + down * call_.positions.strides.row + first_word);
      }
      return;
    }
    const bool present = first_word + thread % 4 < call_.words;
    const uint32_t target = shared_address(shared_.positions[slot]) + thread * 4;
    const auto copy = [&](int down, const uint32_t* source) {
      copy_word(target + down * sizeof(shared_.positions[0][0]), source, present);
    };
    for_each_row<kThreads / 4>(rows_ - thread / 4, positions_ + first_word * call_.positions.column,
                               call_.positions.strides.row, copy);
  }

  const HopperProduct& call_;
  Memory& shared_;
  Cursor<Memory::kLeftStages> cursor_;
  int rows_ = 0;
  BoxOrigin origin_ = {};
  const uint16_t* values_ = nullptr;
  const uint32_t* positions_ = nullptr;
};

}  // namespace attentile::cuda::vnm_kernels
