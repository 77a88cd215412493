// The two warpgroups that multiply a tile. Both operands stay in shared memory: wgmma.sp takes
// nearly all of its bandwidth, and other loads from it wait for the rest.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/cluster.cuh"
#include "base/cuda/ptx/sparse_mma.cuh"
#include "vnm/hopper/result_writer.cuh"

namespace attentile::cuda::vnm_kernels {

// Checks a lane's metadata: four groups of one row in the low half, and of another in the high.
class PositionCheck {
 public:
  ATTENTILE_DEVICE explicit PositionCheck(int gathered) {
    const int own = clamped((gathered - 1) % kStepColumns + 1 - lane_index() % 4 * 16, 0, 16);
    past_ = (0xffffU << (own + 3) / 4 * 4 & 0xffff) * kBothHalves;
    missing_ = own % 4 == 0 ? 0 : (4 - larger(own % 4, 2) << own / 4 * 4) * kBothHalves;
  }

  // Replaces what the tensor cores may not take, and marks its half of `faults`.
  ATTENTILE_DEVICE uint32_t clean(uint32_t bits, bool last_step, uint32_t& faults) const {
    constexpr uint32_t kLow = 0x33333333U;
    if (last_step) bits = (bits & ~past_) | (vnm::kFirstPairs & past_);
    const uint32_t seconds = bits >> 2 & kLow;
    const uint32_t ascending = seconds + (~bits & kLow);
    const uint32_t beyond = last_step ? seconds + missing_ : 0;
    const uint32_t wrong = (~ascending | beyond) & vnm::kFirstPairs;
    faults |= wrong;
    return (bits & ~((wrong >> 2) * 15)) | wrong;
  }

 private:
  static constexpr uint32_t kBothHalves = 0x10001;

  uint32_t past_;     // the groups that the last step lacks
  uint32_t missing_;  // at a last group that is not whole: how many positions it lacks
};

template <typename Element, typename Shape>
class Consumer {
 public:
  using Memory = HopperMemory<Shape>;

  ATTENTILE_DEVICE Consumer(const HopperProduct& call, Memory& shared, int warp)
      : call_(call),
        shared_(shared),
        warp_(warp),
        check_(call.gathered),
        left_(shared.left),
        right_(shared.right) {}

  ATTENTILE_DEVICE void multiply(const HopperTile<Shape>& tile) {
    Accumulator<kColumns> sums;
    sums.clear();
    sums.pin_all();
    uint32_t faults = 0;
    const bool by_rows = call_.by_rows();
    if (!call_.sparse) {
      by_rows ? add_dense<true>(sums) : add_dense<false>(sums);
    } else if (call_.threads_copy()) {
      faults = by_rows ? add_sparse<true, true>(sums) : add_sparse<false, true>(sums);
    } else {
      faults = by_rows ? add_sparse<true, false>(sums) : add_sparse<false, false>(sums);
    }
    write(tile, sums, faults);
  }

 private:
  // The warpgroups lie one below the other if there are rows for both.
  static constexpr int kDown = Shape::kRows / kSlabRows;
  static constexpr int kColumns = Shape::kColumns * kDown / kConsumerWarps;

  ATTENTILE_DEVICE int first_row() const { return warp_ % kDown * kSlabRows; }
  ATTENTILE_DEVICE int first_column() const {
    return kDown == kConsumerWarps ? 0 : warp_ / kDown * kColumns;
  }

  // In a cluster, an address also holds the block's rank, for which a descriptor has no room.
  template <typename Operand>
  static ATTENTILE_DEVICE uint32_t descriptor(Operand first, int step, int offset) {
    first.address %= 1 << 18;
    return first.descriptor(step) + offset / 16;
  }

  ATTENTILE_DEVICE uint32_t left_descriptor(int slot, int step) const {
    return descriptor(shared_.values[0].over_columns(first_row() / 64 * 64), step,
                      slot * sizeof(shared_.values[0]));
  }

  template <bool kByRows>
  ATTENTILE_DEVICE uint32_t right_descriptor(int slot, int step) const {
    const auto& first = shared_.dense[0];
    if constexpr (kByRows) {
      return descriptor(first.rows.over_rows(first_column() / kPanelColumns), step,
                        slot * sizeof(first));
    } else {
      return descriptor(first.columns.over_columns(first_column()), step, slot * sizeof(first));
    }
  }

  ATTENTILE_DEVICE void release_left(int slot, bool held) const {
    if (held & (lane_index() == 0)) shared_.left[slot].empty.arrive();
  }

  // Each block of the cluster writes a part of the slot.
  ATTENTILE_DEVICE void release_right(int slot, bool held) const {
    arrive_in_block(shared_.right[slot].empty, lane_index(), held & (lane_index() < call_.sharers));
  }

  // A step's product runs on through the next step's waits, so that the tensor cores never idle.
  // Returns the marks of rows whose positions are wrong.
  // What cp.async wrote needs a fence, which the copy engine's boxes do not.
  template <bool kByRows, bool kFences>
  ATTENTILE_DEVICE uint32_t add_sparse(Accumulator<kColumns>& sums) {
    uint32_t faults = 0;
    uint32_t metadata[2] = {};
    int left = 0;
    int right = 0;
    const auto take_step = [&]<int kHalf>(int step, uint32_t positions) {
      const int held = right;
      metadata[kHalf] = check_.clean(positions, step + 1 == call_.steps, faults);
      pin(metadata[kHalf]);
      right = right_.wait_until_full();
      if constexpr (kFences) fence_shared_writes();
      wgmma_fence();
      start_sparse_wgmma<Element, kColumns, kByRows, 0>(
          sums.values, left_descriptor(left, 2 * kHalf), right_descriptor<kByRows>(right, 0),
          metadata[kHalf]);
      start_sparse_wgmma<Element, kColumns, kByRows, 1>(
          sums.values, left_descriptor(left, 2 * kHalf + 1), right_descriptor<kByRows>(right, 2),
          metadata[kHalf]);
      wgmma_commit();
      wgmma_wait<1>();
      pin(metadata[1 - kHalf]);
      release_right(held, kHalf == 1 || step > 0);
    };
#pragma unroll 1
    for (int step = 0; step < call_.steps; step += 2) {
      const int held = left;
      left = left_.wait_until_full();
      const auto* const rows = &shared_.positions[left][first_row() + lane_index() / 4];
      const auto positions = [&](int at) { return rows[0][at] | uint32_t{rows[8][at]} << 16; };
      const uint32_t first = positions(lane_index() % 4);
      const uint32_t second = positions(lane_index() % 4 + 4);
      take_step.template operator()<0>(step, first);
      release_left(held, step > 0);
      if (step + 1 == call_.steps) break;
      take_step.template operator()<1>(step + 1, second);
    }
    finish(sums, left, right);
    pin(metadata[0]);
    pin(metadata[1]);
    return faults;
  }

  template <bool kByRows>
  ATTENTILE_DEVICE void add_dense(Accumulator<kColumns>& sums) {
    int left = 0;
    int right = 0;
#pragma unroll 1
    for (int step = 0; step < call_.steps; ++step) {
      const int held_left = left;
      const int held_right = right;
      left = left_.wait_until_full();
      right = right_.wait_until_full();
      if (call_.threads_copy()) fence_shared_writes();
      wgmma_fence();
#pragma unroll
      for (int part = 0; part < kStepColumns / 16; ++part) {
        Wgmma<kColumns>::template from_shared<Element, false, kByRows>(
            sums.values, left_descriptor(left, part), right_descriptor<kByRows>(right, part), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      release_left(held_left, step > 0);
      release_right(held_right, step > 0);
    }
    finish(sums, left, right);
  }

  ATTENTILE_DEVICE void finish(Accumulator<kColumns>& sums, int left, int right) const {
    sums.finish();
    release_left(left, call_.steps > 0);
    release_right(right, call_.steps > 0);
  }

  ATTENTILE_DEVICE void write(const HopperTile<Shape>& tile, const Accumulator<kColumns>& sums,
                              uint32_t faults) const {
    faults |= __shfl_xor_sync(kWholeWarp, faults, 1);
    faults |= __shfl_xor_sync(kWholeWarp, faults, 2);
    const uint32_t nans[kThreadRows] = {faults << 16 != 0 ? ~0U : 0, faults >> 16 != 0 ? ~0U : 0};
    ResultWriter<kColumns> writer;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      writer.words[i] =
          nans[i % 2] | pack_pair<Element>(sums.values[2 * i], sums.values[2 * i + 1]);
    }
    writer.strip = shared_.strips[warp_];
    writer.out =
        tile.at(call_.out, tile.first_row + first_row(), tile.first_column + first_column());
    writer.warp = warp_;
    writer.rows = tile.rows - first_row();
    writer.columns = tile.columns - first_column();
    writer.write(call_);
  }

  const HopperProduct& call_;
  Memory& shared_;
  int warp_;
  PositionCheck check_;
  Cursor<Memory::kLeftStages> left_;
  Cursor<Shape::kStages> right_;
};

}  // namespace attentile::cuda::vnm_kernels
