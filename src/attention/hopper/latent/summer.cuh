// A warpgroup that adds up the weights times one half of the values, and writes the results. Over
// a float8 cache it also widens that half of each tile.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/latent/block.cuh"
#include "attention/hopper/latent/widen.cuh"

namespace attentile::cuda::hopper::latent {

// sums += weights x half. It returns when the product has ended.
template <typename Element>
ATTENTILE_DEVICE void add_half_product(Accumulator<kHalfColumns>& sums, const Tail& weights,
                                       const Half& half) {
  // ptxas wants one instruction's registers within the 128 that the block starts with.
  constexpr int kPartColumns = kHalfColumns / 2;
  auto* const parts = reinterpret_cast<Accumulator<kPartColumns>*>(&sums);
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    auto values = half.over_rows(part * kPartColumns / kPanelColumns);
    // An address has the block's rank in its top byte, which would spill into the panels' stride.
    values.address &= 0xffffff;
    start_product<Element>(parts[part], Into::add, weights.over_columns(), values);
  }
  sums.finish();
}

template <typename Element, typename Call>
class Summer {
 public:
  ATTENTILE_DEVICE Summer(const Call& call, Block& block, int half)
      : call_(call), block_(block), half_(half) {}

  ATTENTILE_DEVICE void run() {
    block_.follow_work([&](Work& work, uint32_t round) {
      round = warp_uniform(round);
      Sums sums;
      sums.clear();
      const int first = warp_uniform(tiles_);
      tiles_ = first + warp_uniform(work.steps);
      if (call_.float8 && half_ == 0) pass_queries_on(round + 2 * first);
#pragma unroll 1
      for (int tile = first - (call_.float8 ? kWidenedAhead : 0); tile < tiles_; ++tile) {
        if (tile >= first) add_tile(sums, round, tile);
        if (call_.float8 && tile + kWidenedAhead < tiles_) widen_tile(round, tile + kWidenedAhead);
      }
      work.finished.wait(round / Block::kWorkSlots % 2);
      const float2 factors = row_pair(work.factors);
      clear_rows(sums, factors.x == 0, factors.y == 0);
      if (work.segment.whole()) return write_results(sums, work.segment.task, factors);
      multiply(sums, factors);
      write_partial(sums, work.segment);
    });
  }

 private:
  using Sums = Accumulator<kHalfColumns>;
  static constexpr int kWidenedAhead = 2;  // tiles

  // Works and tiles are counted from the block's first. Each work's queries take one slot.
  ATTENTILE_DEVICE Block::HalfCursor half_of(uint32_t round, int tile) const {
    if constexpr (Call::kOwnValues) tile = 2 * tile + 1;
    return Block::HalfCursor::at(round + 1 + 2 * tile + half_);
  }

  ATTENTILE_DEVICE void pass_queries_on(uint32_t item) {
    const auto [slot, parity] = Block::HalfCursor::at(item);
    block_.narrow[slot].wait(parity);
    arrive_as_warp(block_.full[slot]);
  }

  // The summers have time for this between their products, and the loaders would be too few.
  ATTENTILE_DEVICE void widen_tile(uint32_t round, int tile) {
    const auto [slot, parity] = half_of(round, tile);
    block_.narrow[slot].wait(parity);
    widen<Element>(block_.halves[slot]);
    if (half_ == 1) widen<Element>(block_.tails[Block::TileCursor::at(tile).slot]);
    fence_shared_writes();
    arrive_as_warp(block_.full[slot]);
  }

  static ATTENTILE_DEVICE void multiply(Sums& sums, float2 factors) {
    sums.for_each([&](float& sum, int r, int) { sum *= r == 0 ? factors.x : factors.y; });
  }

  ATTENTILE_DEVICE void add_tile(Sums& sums, uint32_t round, int number) {
    const auto [tile, parity] = Block::TileCursor::at(number);
    const auto [slot, slot_parity] = half_of(round, number);
    block_.weighed[tile].wait(parity);
    if constexpr (Call::kOwnValues) block_.full[slot].wait(slot_parity);
    const float2 corrections = row_pair(block_.corrections[tile]);
    fence_shared_writes();  // on behalf of the scorer, which has no time to spare
    if (__any_sync(kWholeWarp, corrections.x != 1 || corrections.y != 1)) [[unlikely]]
      multiply(sums, corrections);
    if (half_ == 1 && !Call::kOwnValues) block_.back_due[tile].wait(parity);
    add_half_product<Element>(sums, block_.tails[tile], block_.halves[slot]);
    block_.release_half(slot, call_.plan.cluster);
  }

  ATTENTILE_DEVICE Alarm alarm() const {
    if constexpr (Call::kListed) {
      return call_.alarm;
    } else {
      return {&report_of(call_, blockIdx.x).alarm};
    }
  }

  ATTENTILE_DEVICE void write_results(const Sums& sums, const Task& task, float2 factors) const {
    const ResultRows target{{call_.out.data, call_.out.strides, call_.value_features}, alarm()};
    const auto place_of = [&](int row) {
      const Task::Place place = task.place(call_, row);
      return target.row<Element>(task.item, place.head, place.token);
    };
    scatter_rows<Element>(target, task.rows, place_of, sums, {factors.x, factors.y},
                          half_ * kHalfColumns);
  }

  ATTENTILE_DEVICE void write_partial(const Sums& sums, const Segment& segment) const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (thread_row(r) >= segment.task.rows) continue;
      float* const row = segment.parts.at(segment.parts.own, thread_row(r)) + half_ * kHalfColumns +
                         thread_first_column();
#pragma unroll
      for (int column = 0; column < kHalfColumns; column += 8)
        *reinterpret_cast<float2*>(row + column) = {sums.at(r, column), sums.at(r, column + 1)};
    }
  }

  const Call& call_;
  Block& block_;
  int half_;
  int tiles_ = 0;  // up to the end of the current work
};

}  // namespace attentile::cuda::hopper::latent
