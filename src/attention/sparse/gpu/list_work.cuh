// The work of a block that keeps some rows of one list while a part of the list's keys passes by.
#pragma once

#include "attention/gpu/alarm.cuh"
#include "attention/sparse/gpu/row_inputs.cuh"
#include "attention/sparse/list_tiling.hpp"
#include "base/cuda/ptx/cache.cuh"

namespace attentile::cuda::listed {

struct ListInputs : RowInputs {
  int tile_rows;
  Divisor row_tiles;
  Divisor splits;
  int split_positions;
  bool masks_lists;  // all the rows of a list share their row of the mask
  bool masks_rows;
  int64_t block_count;

  ListInputs(const Arguments& args, const ListTiling& tiling)
      : RowInputs(args),
        tile_rows(tiling.tile_rows),
        row_tiles(tiling.row_tiles),
        splits(tiling.splits),
        split_positions(tiling.split_positions),
        masks_lists(mask.present() && (group_heads.value() == 1 || mask.strides.head == 0) &&
                    (lists.block_queries.value() == 1 || mask.strides.row == 0)),
        masks_rows(mask.present() && !masks_lists),
        block_count(count_lists(args.problem, args.plan) * tiling.splits * tiling.row_tiles) {}
};

class ListWork {
 public:
  // Neighbouring blocks share their keys, and the longest lists of a causal call go first.
  ATTENTILE_DEVICE explicit ListWork(const ListInputs& inputs) : inputs_(inputs) {
    const auto [part, row_tile] = inputs.row_tiles.divide(blockIdx.x);
    const auto [list, split] = inputs.splits.divide(part);
    const auto [matrix, rank] = inputs.query_blocks.divide(list);
    matrix_ = inputs.matrix_at(matrix);
    query_block_ = inputs.lists.query_blocks - 1 - rank;
    first_row_ = row_tile * inputs.tile_rows;
    split_ = split;
  }

  ATTENTILE_DEVICE Matrix matrix() const { return matrix_; }
  ATTENTILE_DEVICE int item() const { return matrix_.item; }
  ATTENTILE_DEVICE int split() const { return split_; }
  ATTENTILE_DEVICE Row row_at(int row) const {
    return inputs_.row_at(matrix_, query_block_, first_row_ + row);
  }

  // From the block's first on. It may be more than the block keeps, or negative.
  ATTENTILE_DEVICE int rows() const {
    const int queries = inputs_.lists.block_queries.value();
    return smaller(queries, inputs_.geometry.queries - query_block_ * queries) *
               inputs_.group_heads.value() -
           first_row_;
  }

  ATTENTILE_DEVICE Range<int> positions() const {
    const int first = split_ * inputs_.split_positions;
    return {first, smaller(first + inputs_.split_positions, inputs_.lists.positions())};
  }

  // For the whole block: has the first entries brought to the L2 cache.
  ATTENTILE_DEVICE void prefetch_entries() const {
    const Lists& lists = inputs_.lists;
    const int position = positions().begin + threadIdx.x * 8;
    const int64_t offset = lists.list_of(item(), row_at(0).head, query_block_) +
                           lists.block_keys.divide(position).quotient * lists.column;
    prefetch_line(static_cast<const char*>(lists.data) + offset * (lists.wide ? 8 : 4),
                  position < positions().end);
  }

  // For a warp, from the position `first` on. A key that is outside `seen`, or that the mask hides
  // from the whole list, becomes void.
  template <int kBatch>
  ATTENTILE_DEVICE void look_up(int (&keys)[kBatch], int first, Range<int> seen) const {
    const Row row = row_at(0);
    const int64_t list = inputs_.lists.list_of(item(), row.head, query_block_);
    const int own = first + lane_index();
    const int end = positions().end;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      keys[i] = inputs_.lists.key_at(list, smaller(own + i * kWarpThreads, end - 1));
    bool bad = false;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      bad |= keys[i] == Lists::kPastTheEnd;
      if (own + i * kWarpThreads >= end || !holds(seen, keys[i])) keys[i] = Lists::kVoid;
    }
    if (bad) raise_alarm(inputs_.alarm);
    if (!inputs_.masks_lists) return;
    const uint8_t* const shown = &inputs_.mask.at(item(), row.head, row.query);
#pragma unroll
    for (int& key : keys) {
      if (shown[larger(key, 0) * inputs_.mask.column] == 0) key = Lists::kVoid;
    }
  }

 protected:
  const ListInputs& inputs_;

 private:
  Matrix matrix_;
  int query_block_;
  int first_row_;
  int split_;
};

}  // namespace attentile::cuda::listed
