// The second kernel. It carries the state forward through the chunks, and the state's gradient
// back. Neither needs the other, so they run at the same time, in different blocks.
//
// A warpgroup holds 64 value features of the transposed state in its accumulators. With everything
// transposed, the result of each product is the left operand of the next, and stays in registers:
//
//   forward:  E^T = (V^T + (S^T K^T) read) N^T        S^T = S^T carry + (E^T write) K
//   reverse:  Z^T = (dO^T P + (dS^T K^T) read) M     dS^T = dS^T carry + (Z^T write) K
//                                                           + (dO^T query_in) Q
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/hopper/backward/sweep_ring.cuh"

namespace attentile::cuda::delta_kernels::backward {
namespace {

template <typename Element, int kPanels, bool kReverse>
class Sweeper {
  static constexpr int kFeatures = kPanels * kPanelColumns;

 public:
  ATTENTILE_DEVICE Sweeper(const Round& round, const SweepTask& task, SweepShared& shared,
                           int group)
      : round_(round), task_(task), shared_(shared), layout_(round.layout, task), group_(group) {}

  ATTENTILE_DEVICE void run() {
    const Call& call = round_.call;
    state_.clear();
    for_each_entry(kReverse ? call.grad_final_state : call.initial_state,
                   [](float& value, const float& entry) { value = entry; });
    SlotCursor cursor;
#pragma unroll 1
    for (int n = 0; n < task_.chunks(); ++n) {
      const int slot = take(cursor);
      const uint32_t first = shared_.panels[0].address() + layout_.offset(slot);
      if (warp_uniform(shared_.numbers[slot].split) == 0) {
        step<false>(first, shared_.numbers[slot]);
      } else {
        const int low_slot = take(cursor);
        to_low_piece_ = (low_slot - slot) * layout_.bytes;
        step<true>(first, shared_.numbers[slot]);
        if (lane_index() == 0) shared_.empty[low_slot].arrive();
      }
      if (lane_index() == 0) shared_.empty[slot].arrive();
    }
    if constexpr (kReverse) {
      bool finite = true;
      for_each_entry(call.grad_initial_state, [&](float value, float& entry) {
        entry = value;
        finite &= isfinite(value);
      });
      if (!finite) round_.raise_flag(task_.number, task_.head);
    }
  }

 private:
  ATTENTILE_DEVICE int slice() const { return task_.first_slice + group_; }

  template <typename Visit>
  ATTENTILE_DEVICE void for_each_entry(const States& states, Visit visit) {
    if (!states.present()) return;
    const Call& call = round_.call;
    const int row = slice() * kPanelColumns + thread_row(0);
    float* const first =
        states.matrix(task_.sequence.state, round_.first_key_head * call.group + task_.head) +
        row * states.column + thread_first_column() * states.strides.row;
    state_.for_each([&](float& value, int r, int column) {
      if (row + 8 * r < call.value_features && thread_first_column() + column < call.key_features) {
        visit(value, first[8 * r * states.column + column * states.strides.row]);
      }
    });
  }

  ATTENTILE_DEVICE int take(SlotCursor& cursor) const {
    const int slot = cursor.slot;
    shared_.full[slot].wait(cursor.parity);
    cursor.advance(layout_);
    return slot;
  }

  template <bool kSplit>
  ATTENTILE_DEVICE void step(uint32_t slot, const SweepNumbers& numbers) {
    const bool keys_have_pieces = round_.layout.feature_decay;
    const uint32_t values = slot + SlotLayout::values(group_);
    fence_shared_writes();
    if constexpr (kSplit) hand_over<true>(piece_of<Element>(state_, 1), handed_++);

    Accumulator<64> given;
    if constexpr (kReverse) {
      const uint32_t scores = slot + layout_.scores;
      start_product<Element>(given, Into::overwrite, OverRows{values}, OverRows{scores});
      if constexpr (kSplit) {
        start_product<Element>(given, Into::add, OverRows{values},
                               OverRows{scores + to_low_piece_});
      }
    }
    Accumulator<64> read;
    Fragments<Element, kFeatures> rounded_state;
    start<kSplit>(read, Into::overwrite, state_, rounded_state,
                  OverColumns<kPanels>{slot + layout_.read_keys}, keys_have_pieces);
    hand_over<true>(rounded_state, handed_);
    scale_columns(state_, numbers.carry);

    Fragments<Element, 64> rounded_gradients;
    if constexpr (kReverse) {
      Accumulator<64> gradients = load_transposed<Element>(values);
      scale_columns(gradients, numbers.query_in);
      start<kSplit>(state_, Into::add, gradients, rounded_gradients,
                    OverRows{slot + layout_.queries}, keys_have_pieces);
      read.finish<1>();
      given.pin_all();
    } else {
      given = load_transposed<Element>(values);
      read.finish();
    }
    given.for_each([&](float& value, int r, int column) {
      value = fmaf(read.at(r, column), column_entry(numbers.read[kReverse], column), value);
    });

    Accumulator<64> errors;
    Fragments<Element, 64> rounded;
    using Inverse = std::conditional_t<kReverse, OverColumns<>, OverRows>;
    start<kSplit>(errors, Into::overwrite, given, rounded, Inverse{slot}, true);
    errors.finish();
    if constexpr (kSplit) hand_over<false>(piece_of<Element>(errors, 1), handed_ - 1);

    Accumulator<64> updates = errors;
    scale_columns(updates, numbers.write[kReverse]);
    start<kSplit>(state_, Into::add, updates, rounded, OverRows{slot + layout_.written_keys},
                  keys_have_pieces);
    hand_over<false>(piece_of<Element>(errors, 0), handed_++);
    state_.finish();
  }

  // Starts the product of `left`, which it rounds, and `right`.
  template <bool kSplit, int kColumns, int kDepth, typename Right>
  ATTENTILE_DEVICE void start(Accumulator<kColumns>& sums, Into into,
                              const Accumulator<kDepth>& left, Fragments<Element, kDepth>& rounded,
                              Right right, bool right_has_pieces) const {
    if constexpr (kSplit) {
      start_product<Element>(sums, into, piece_of<Element>(left, 1), right);
      sums.finish();
      if (right_has_pieces) {
        start_product<Element>(sums, Into::add, piece_of<Element>(left, 0),
                               Right{right.address + to_low_piece_});
        sums.finish();
      }
    }
    rounded.round_from(left);
    start_product<Element>(sums, kSplit ? Into::add : into, rounded, right);
  }

  // Gives the state, or else the errors, to the warp that stores them.
  template <bool kState, typename Result>
  ATTENTILE_DEVICE void hand_over(const Result& result, uint32_t item) const {
    Ring<1>& ring = shared_.results[group_][kState];
    ring.acquire(item);
    if constexpr (kState) {
      store_tile(shared_.result(group_, kPanels, kState), result);
    } else {
      store_transposed(shared_.result(group_, kPanels, kState), result);
    }
    ring.publish(item);
  }

  const Round& round_;
  const SweepTask& task_;
  SweepShared& shared_;
  SlotLayout layout_;
  int group_;
  uint32_t handed_ = 0;  // pieces of either result
  uint32_t to_low_piece_ = 0;
  Accumulator<kFeatures> state_;
};

template <typename Element, int kPanels>
__global__ void __launch_bounds__((kSweepGroups + 1) * kGroupThreads, 1)
    delta_sweeps_kernel(const __grid_constant__ Round round) {
  auto& shared = dynamic_shared_memory<SweepShared>();
  const SweepTask task(round);
  if (threadIdx.x == 0) {
    shared.init(task.slices);
    fence_shared_writes();
  }
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (task.chunks() == 0) return;
  const int group = warp_index() / kGroupWarps - 1;
  if (group < 0) {
    shrink_registers<40>();
    const int stores_for = warp_index() - kLoaderWarps;
    if (stores_for < 0) {
      SweepLoader<Element>(round, task, shared).run();
    } else if (stores_for < task.slices) {
      store_results(round, task, shared, stores_for);
    }
  } else {
    grow_registers<232>();
    if (group >= task.slices) return;
    if (task.reverse) {
      Sweeper<Element, kPanels, true>(round, task, shared, group).run();
    } else {
      Sweeper<Element, kPanels, false>(round, task, shared, group).run();
    }
  }
}

}  // namespace

void launch_sweeps(const Round& round, void* stream) {
  const int64_t blocks =
      int64_t{2} * round.call.sequences.count * round.value_heads() * SweepTask::parts(round);
  with_kernel<kMostKeyPanels>(
      round.call.q.type, round.layout.key_panels - 1, [&]<typename Element, int kIndex>() {
        launch_kernel<delta_sweeps_kernel<Element, kIndex + 1>, sizeof(SweepShared)>(
            {.blocks = blocks, .threads = (kSweepGroups + 1) * kGroupThreads, .early = true},
            stream, round);
      });
}

}  // namespace attentile::cuda::delta_kernels::backward
