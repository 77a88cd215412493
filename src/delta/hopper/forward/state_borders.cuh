// Moves a slice of the state between a warpgroup's registers and global memory.
#pragma once

#include "base/cuda/ptx/opaque.cuh"
#include "delta/hopper/forward/itinerary.cuh"

namespace attentile::cuda::delta_kernels::forward {

// For a warp: brings what a step will read from memory, other than q and k, into the L2 cache.
ATTENTILE_DEVICE void prefetch_values_and_state(const Parameters& parameters, const Step& step,
                                                int lane) {
  const int slices = parameters.plan.slices;
  if (elect_one()) {
    BoxOrigin origin{step.column, step.rows.first, step.rows.head, step.rows.item};
    prefetch_box(parameters.v, origin);
    origin.column += kSliceColumns;
    if (slices == 2) prefetch_box(parameters.v, origin);
  }
  __syncwarp();
  const Call& call = parameters.call;
  const States& states = call.initial_state;
  if (!warp_uniform(step.start == Border::caller) || !states.present() || states.column != 1)
    return;
  constexpr int kLineColumns = 32;
  const int column = step.column + lane % 4 * kLineColumns;
  const bool present =
      lane % 4 * kLineColumns < slices * kSliceColumns && column < call.value_features;
  const float* const first = states.matrix(step.state, step.rows.head) + column;
#pragma unroll 1
  for (int row = 0; row < call.key_features; row += 8) {
    const int feature = row + lane / 4;
    prefetch_line(first + feature * states.strides.row, present && feature < call.key_features);
  }
}

// The registers hold the transpose: a row for each of the slice's columns.
template <int kFeatures>
class StateBorders {
  using State = Accumulator<kFeatures>;

 public:
  ATTENTILE_DEVICE StateBorders(const Parameters& parameters, const Step& step, int block,
                                int group)
      : parameters_(parameters),
        call_(parameters.call),
        step_(step),
        block_(block),
        group_(group) {}

  ATTENTILE_DEVICE void read(State& state) const {
    const bool handed = warp_uniform(step_.start == Border::other_block);
    const int giver = block_ - parameters_.plan.team;
    if (handed) {
      const volatile int& done = finished_warps(giver);
      while (warp_uniform(done) < parameters_.plan.slices * kGroupWarps) {
      }
      __threadfence();
    }
    state.clear();
    visit(state, handed ? handed_by(giver) : callers(call_.initial_state, step_.state),
          [](float& value, const float* address) { value = *address; });
    if (!handed) store(state, callers(call_.backup, step_.sequence));
  }

  ATTENTILE_DEVICE void write(State& state) const {
    const bool handed = warp_uniform(step_.end == Border::other_block);
    store(state, handed ? handed_by(block_) : callers(call_.final_state, step_.state));
    if (!handed) return;
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) atomicAdd(&finished_warps(block_), 1);
  }

 private:
  struct Slice {
    float* first;  // null if there is none
    int64_t row;
    int64_t column;
  };

  ATTENTILE_DEVICE int first_column() const { return step_.column + group_ * kSliceColumns; }
  ATTENTILE_DEVICE int& finished_warps(int block) const { return call_.counters[1 + block]; }

  ATTENTILE_DEVICE Slice callers(const States& states, int64_t index) const {
    if (!states.present()) return {};
    return {states.matrix(index, step_.rows.head) + first_column() * states.column,
            states.strides.row, states.column};
  }

  ATTENTILE_DEVICE Slice handed_by(int block) const {
    const Plan& plan = parameters_.plan;
    auto* const all = reinterpret_cast<float*>(parameters_.workspace + plan.handed_states);
    return {all + (block * plan.slices + group_) * kFeatures * kSliceColumns, kSliceColumns, 1};
  }

  ATTENTILE_DEVICE void store(State& state, const Slice& slice) const {
    visit(state, slice, [](float value, float* address) { *address = value; });
  }

  // Calls move(value, address) for this thread's elements, except for the padding.
  template <typename Move>
  ATTENTILE_DEVICE void visit(State& state, const Slice& slice, Move move) const {
    if (warp_uniform(slice.first == nullptr)) return;
    const int first_feature = fresh_thread_index() % 4 * 2;
    const int columns = call_.value_features - first_column() - thread_row(0);
    const int features[] = {columns > 0 ? call_.key_features - first_feature : 0,
                            columns > 8 ? call_.key_features - first_feature : 0};
    float* address = slice.first + thread_row(0) * slice.column + first_feature * slice.row;
    // Neighbours in memory follow each other, since few cache lines can be on their way at once.
#pragma unroll
    for (int feature = 0; feature < kFeatures; feature += feature % 2 == 0 ? 1 : 7) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        float* const own = held(address + 8 * r * slice.column);
        if (feature < features[r]) move(state.at(r, feature), own);
      }
      address = held(address + (feature % 2 == 0 ? 1 : 7) * slice.row);
    }
  }

  const Parameters& parameters_;
  const Call& call_;
  const Step& step_;
  int block_;
  int group_;
};

}  // namespace attentile::cuda::delta_kernels::forward
