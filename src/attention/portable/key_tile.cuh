// The work of a block that keeps a tile of keys while the queries that see them pass by, from every
// query head of a group.
#pragma once

#include "attention/portable/live_steps.cuh"
#include "attention/portable/score_tile.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::portable {

// It lies in shared memory, and so spares the main loop its registers.
template <typename Shape>
class KeyTile {
 public:
  // For a whole warp. Under a causal mask the first keys are seen by the most queries, so they go
  // first.
  ATTENTILE_DEVICE KeyTile(const Inputs& inputs, const PortableLaunch& launch) {
    const Geometry& geometry = inputs.geometry;
    const unsigned column_blocks = Shape::kWide ? launch.column_blocks : 1;
    const TileSchedule::Tile tile = launch.schedule.tile(blockIdx.x / column_blocks);
    rows_ = {tile.item, tile.head, tile.rank * Shape::kKept,
             geometry.keys - tile.rank * Shape::kKept};
    if (inputs.key_owners.present()) rows_ = inputs.key_owners.rows_from(tile.head, rows_.first);
    origin_ = geometry.key_tokens(rows_.item).begin;
    first_column_ = blockIdx.x % column_blocks * Shape::kFeatures;
    const int heads = inputs.query_heads / launch.schedule.heads_per_item;
    first_head_ = tile.head * heads;

    queries_ = geometry.query_tokens(rows_.item).size();
    q_ = inputs.query_rows(inputs.q, rows_.item, 0);
    grad_out_ = inputs.query_rows(inputs.grad_out, rows_.item, 0);
    first_block_ = inputs.first_block(rows_.item, 0);

    const int first = rows_.first;
    const int end = first + smaller(rows_.count, int{Shape::kKept});
    const Range<int64_t> band =
        geometry.band.queries_of({first, end}, geometry.offset_of(rows_.item), queries_);
    if (end <= first || band.empty()) return;
    const Range<int> queries{static_cast<int>(band.begin), static_cast<int>(band.end)};
    first_tile_ = queries.begin / Shape::kPassing;
    tiles_per_head_ = ceil_div(queries.end, Shape::kPassing) - first_tile_;
    candidates_ = heads * tiles_per_head_;
    seen_ = geometry.band_of(rows_.item, queries).intersect({first, end});
    if (geometry.irregular()) {
      Range<int> seen;
      for (int index = lane_index(); index < candidates_; index += kWarpThreads) {
        seen = seen.bounding_range(seen_by(inputs, place({index, 0})));
      }
      seen_ = warp_bounding_range(seen);
    }
  }

  // Its flags are 0 after the last.
  ATTENTILE_DEVICE TilePlace next_place(const Inputs& inputs, LiveSteps& steps) const {
    const Geometry& geometry = inputs.geometry;
    return place(steps.next(candidates_, [&](int index) -> int {
      if (!geometry.irregular()) return kTileLive;
      const TilePlace at = place({index, 0});
      const Range<int> seen = seen_by(inputs, at);
      const Range<int> queries{at.first_query,
                               smaller(at.first_query + Shape::kPassing, geometry.queries)};
      return seen.empty() ? 0 : geometry.tile_flags(at.item, at.head, queries, seen);
    }));
  }

  // Keys outside the bounding range of those that are seen are never read.
  ATTENTILE_DEVICE TileRows keys(const Inputs& inputs) const {
    return {inputs.keys(rows_.item, first_head_), rows_.first, seen_};
  }
  ATTENTILE_DEVICE TileRows values(const Inputs& inputs) const {
    return {inputs.values(rows_.item, first_head_), rows_.first, seen_};
  }

  ATTENTILE_DEVICE TileRows queries(const Inputs& inputs, const TilePlace& at) const {
    return passing(q_, inputs.q, at);
  }
  ATTENTILE_DEVICE TileRows grad_out(const Inputs& inputs, const TilePlace& at) const {
    return passing(grad_out_, inputs.grad_out, at);
  }
  ATTENTILE_DEVICE int block_number(const Inputs& inputs, int head, unsigned query) const {
    return first_block_ + head * inputs.blocks_per_head + query / QueryBlock::kQueries;
  }

  // As they lie in the tensors. Their head is the group, and the tile map may have tiles of none.
  ATTENTILE_DEVICE RowSpan tokens() const {
    return {rows_.item, rows_.head, origin_ + rows_.first, rows_.count};
  }
  ATTENTILE_DEVICE int first_column() const { return Shape::kWide ? first_column_ : 0; }

 private:
  // The sizes come from the parameters, which take no register.
  ATTENTILE_DEVICE TileRows passing(const OperandRows& first_head, const OperandTensor& tensor,
                                    const TilePlace& at) const {
    return {{first_head.data + at.head * tensor.strides.head, tensor.strides.row, tensor.columns,
             first_head.magnitudes + at.head * tensor.magnitude_strides.head},
            at.first_query,
            {0, queries_}};
  }

  ATTENTILE_DEVICE TilePlace place(Step step) const {
    const unsigned index = step.index;
    const int head = first_head_ + index / tiles_per_head_;
    const int tile = first_tile_ + index % tiles_per_head_;
    return {rows_.item, head, tile * Shape::kPassing, rows_.first, step.flags};
  }

  ATTENTILE_DEVICE Range<int> seen_by(const Inputs& inputs, const TilePlace& at) const {
    return inputs.blocks[block_number(inputs, at.head, at.first_query)].seen.intersect(seen_);
  }

  RowSpan rows_;
  int origin_;
  int queries_;  // this and the next three are the item's
  OperandRows q_;
  OperandRows grad_out_;
  int first_block_;
  int first_column_;  // of the results
  int first_head_;
  int first_tile_ = 0;
  unsigned tiles_per_head_ = 1;
  int candidates_ = 0;
  Range<int> seen_;
};

}  // namespace attentile::cuda::portable
