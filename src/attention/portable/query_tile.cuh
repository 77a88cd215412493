// The work of a block that keeps a tile of queries while tiles of keys pass by.
#pragma once

#include "attention/portable/live_steps.cuh"
#include "attention/portable/score_tile.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::portable {

// A copy of this lies in shared memory, and spares the main loop a dozen registers.
struct QueryWork {
  RowSpan rows;      // the tile map may have tiles without any
  int origin;        // where the item's queries begin in their tensors
  int first_column;  // of the result
  OperandRows keys;
  OperandRows values;
  Range<int> seen;  // the bounding range of its queries' keys; no other key is read

  // Under a causal mask the last queries see the most keys, so they go first.
  template <typename Shape>
  static ATTENTILE_DEVICE QueryWork of_block(const Inputs& inputs, const PortableLaunch& launch) {
    const unsigned column_blocks = Shape::kWide ? launch.column_blocks : 1;
    const TileSchedule::Tile tile = launch.schedule.tile(blockIdx.x / column_blocks);
    const int first = (launch.schedule.tiles_per_head - 1 - tile.rank) * Shape::kKept;
    RowSpan rows{tile.item, tile.head, first, inputs.geometry.queries - first};
    if (inputs.query_owners.present()) rows = inputs.query_owners.rows_from(tile.head, first);
    rows.count = smaller(rows.count, int{Shape::kKept});
    return {rows,
            inputs.geometry.query_tokens(rows.item).begin,
            static_cast<int>(blockIdx.x % column_blocks * Shape::kFeatures),
            inputs.keys(rows.item, rows.head),
            inputs.values(rows.item, rows.head),
            {}};
  }

  ATTENTILE_DEVICE Range<int> queries() const { return {rows.first, rows.first + rows.count}; }

  ATTENTILE_DEVICE RowSpan tokens() const {
    return {rows.item, rows.head, origin + rows.first, rows.count};
  }

  ATTENTILE_DEVICE TileRows own_rows(const OperandTensor& tensor) const {
    const int first = tokens().first;
    return {tensor.rows(rows.item, rows.head), first, {first, first + rows.count}};
  }
};

template <typename Shape>
class QueryTile {
 public:
  static constexpr int kFactCount = Shape::kKept / kFactQueries;

  ATTENTILE_DEVICE QueryTile(const Inputs& inputs, QueryWork& shared_work)
      : inputs_(inputs), work_(shared_work) {}

  // Returns the block's work. After a barrier it is in shared memory too.
  ATTENTILE_DEVICE QueryWork begin(const PortableLaunch& launch) {
    const QueryWork work = QueryWork::of_block<Shape>(inputs_, launch);
    if (threadIdx.x == 0) work_ = work;
    return work;
  }

  // For the whole block, once the facts are there.
  template <typename Facts>
  ATTENTILE_DEVICE Step first_step(const Facts* facts) {
    if (threadIdx.x < kWarpThreads) {
      Range<int> seen;
#pragma unroll
      for (int first = 0; first < Shape::kKept; first += kWarpThreads) {
        const Facts& some = facts[first / kFactQueries];
        const int entry = first % kFactQueries + lane_index();
        seen = seen.bounding_range({some.key_begin[entry], some.key_end[entry]});
      }
      seen = warp_bounding_range(seen);
      if (threadIdx.x == 0) work_.seen = seen;
    }
    __syncthreads();
    steps_ = LiveSteps(work_.seen.begin / Shape::kPassing);
    return next_step();
  }

  ATTENTILE_DEVICE Step next_step() {
    return steps_.next(ceil_div<unsigned>(work_.seen.end, Shape::kPassing), [&](int index) {
      const int first = index * Shape::kPassing;
      return inputs_.geometry.tile_flags(rows().item, rows().head, work_.queries(),
                                         work_.seen.intersect({first, first + Shape::kPassing}));
    });
  }

  ATTENTILE_DEVICE TilePlace place(Step step) const {
    return {rows().item, rows().head, rows().first, step.index * Shape::kPassing, step.flags};
  }

  ATTENTILE_DEVICE TileRows queries() const { return work_.own_rows(inputs_.q); }
  ATTENTILE_DEVICE TileRows grad_out() const { return work_.own_rows(inputs_.grad_out); }
  ATTENTILE_DEVICE TileRows keys(Step step) const { return passing(work_.keys, inputs_.k, step); }
  ATTENTILE_DEVICE TileRows values(Step step) const {
    return passing(work_.values, inputs_.v, step);
  }

  ATTENTILE_DEVICE const RowSpan& rows() const { return work_.rows; }
  ATTENTILE_DEVICE RowSpan tokens() const { return work_.tokens(); }
  ATTENTILE_DEVICE int first_column() const { return Shape::kWide ? work_.first_column : 0; }

 private:
  // The sizes come from the parameters, which take no register.
  ATTENTILE_DEVICE TileRows passing(const OperandRows& head, const OperandTensor& tensor,
                                    Step step) const {
    return {{head.data, tensor.strides.row, tensor.columns, head.magnitudes},
            step.index * Shape::kPassing,
            work_.seen};
  }

  const Inputs& inputs_;
  QueryWork& work_;
  LiveSteps steps_{0};
};

}  // namespace attentile::cuda::portable
