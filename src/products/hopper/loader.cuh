// The warp that works out a block's tasks, and has the copy engine fetch their steps.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"
#include "products/hopper/block.cuh"

namespace attentile::cuda::products_kernels {

template <typename Block>
class Loader {
 public:
  ATTENTILE_DEVICE Loader(const HopperParameters& parameters, Block& block)
      : parameters_(parameters),
        schedule_(parameters.schedule),
        block_(block),
        left_policy_(parameters.streams_left) {}

  // The first batch needs no barrier, so it is written while they are set up.
  ATTENTILE_DEVICE void write_batch(uint32_t batch) const {
    const int round = batch * Block::kBatch + lane_index();
    if (lane_index() >= Block::kBatch || !parameters_.works_in(round)) return;
    const TileRun run = schedule_.run_at(parameters_.place_in(round), kTerms);
    const products::Operands<int64_t> boxes = parameters_.item_boxes.offsets(run.item);
    block_.tasks[batch % 2][lane_index()] = {
        run, MatrixBox::of(boxes.left), MatrixBox::of(boxes.right), MatrixBox::of(boxes.result)};
  }

  ATTENTILE_DEVICE void run() {
#pragma unroll 1
    for (uint32_t round = 0; parameters_.works_in(round); ++round) {
      const uint32_t batch = round / Block::kBatch;
      if (round % Block::kBatch == 0) {
        if (rarely(batch > 0)) {
          __syncwarp();
          block_.batch_ring.acquire(batch);
          write_batch(batch);
        }
        block_.batch_ring.publish(batch);
      }
      load(block_.tasks[batch % 2][round % Block::kBatch]);
    }
  }

 private:
  static constexpr int kTerms = Block::kTerms;

  ATTENTILE_DEVICE void load(const Task& task) {
    const TileRun run = task.uniform_run();
    const MatrixBox first_left = task.left.uniform();
    const MatrixBox first_right = task.right.uniform();
    Range<int> group_terms[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      group_terms[group] = schedule_.extent.terms_of(run.first_row + group * kBandSize, kBandSize);
    }
    bool loads_left = !Block::kUnalignedLeft;
#pragma unroll 1
    for (int column = run.first_column; column < run.live_columns;
         column += schedule_.column_step(), loads_left = loads_left && !schedule_.keeps_left) {
#pragma unroll 1
      for (int summand = 0; summand < schedule_.summands; ++summand) {
        MatrixBox left = first_left;
        MatrixBox right = first_right;
        if (rarely(summand > 0)) {
          const products::Operands<int64_t> boxes = parameters_.summand_boxes.offsets(summand);
          left = moved(left, boxes.left);
          right = moved(right, boxes.right);
        }
#pragma unroll 1
        for (int term = run.first_term; term < run.end_term; term += kTerms) {
          const int left_slot = loads_left ? block_.left_ring.acquire(left_steps_++) : 0;
          const int slot = block_.step_ring.acquire(steps_);
          if (elect_one()) {
            bool wanted[kGroups];
            int bands = Block::kRightBands;
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
              wanted[group] = loads_left && meets_step(group_terms[group], term, kTerms);
              bands += wanted[group] ? 1 : 0;
            }
            Barrier& done = expect(slot, bands * Band::kBytes);
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
              if (!wanted[group]) continue;
              load_band(block_.left[left_slot][group].bytes, parameters_.left_map, parameters_.left,
                        run.first_row + group * kBandSize, term, left, done, left_policy_);
            }
#pragma unroll
            for (int band = 0; band < Block::kRightBands; ++band) {
              load_band(block_.right[slot][band].bytes, parameters_.right_map, parameters_.right,
                        column + band * kBandSize, term, right, done, CachePolicy(false));
            }
          }
          ++steps_;
        }
      }
    }
  }

  static ATTENTILE_DEVICE MatrixBox moved(MatrixBox box, int64_t packed) {
    const MatrixBox by = MatrixBox::of(packed).uniform();
    return {box.head + by.head, box.item + by.item};
  }

  ATTENTILE_DEVICE Barrier& expect(int slot, uint32_t bytes) const {
    if (!Block::transforms(parameters_)) return block_.step_ring.expect(steps_, bytes);
    block_.landed[slot].arrive_expecting(bytes);
    return block_.landed[slot];
  }

  static ATTENTILE_DEVICE void load_band(unsigned char* band, const CUtensorMap& map,
                                         const Factor& factor, int first, int term,
                                         MatrixBox matrix, Barrier& done, CachePolicy policy) {
    BoxOrigin origin = {(factor.transposed ? first : term) * Block::kUnits,
                        factor.transposed ? term : first, matrix.head, matrix.item};
    copy_box(band, map, origin, done, policy);
    if (Block::kFloat32 && factor.transposed) {
      origin.column += kPanelColumns;
      copy_box(band + Band::kBytes / 2, map, origin, done, policy);
    }
  }

  const HopperParameters& parameters_;
  const products::HopperSchedule& schedule_;
  Block& block_;
  CachePolicy left_policy_;
  uint32_t left_steps_ = 0;
  uint32_t steps_ = 0;
};

}  // namespace attentile::cuda::products_kernels
