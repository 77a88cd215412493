// A warp that sums 16 rows of each of the block's tiles, and writes them. With only two such warps
// to a scheduler a branch costs some 30 cycles, so steps and tiles that lie clear of the diagonal
// have loops of their own with hardly any.
#pragma once

#include <cstdint>
#include <type_traits>

#include "products/hopper/box_writer.cuh"
#include "products/hopper/step_product.cuh"
#include "products/hopper/unaligned_left.cuh"
#include "products/hopper/unaligned_writer.cuh"

namespace attentile::cuda::products_kernels {

template <typename Block, bool kRightTransposed>
class Consumer {
 public:
  ATTENTILE_DEVICE Consumer(const HopperParameters& parameters, Block& block, int warp)
      : parameters_(parameters),
        schedule_(parameters.schedule),
        block_(block),
        warp_(warp),
        reader_(parameters, warp % kGroupWarps * kSlabRows) {}

  ATTENTILE_DEVICE void run() {
    block_.for_each_task(parameters_, [&](const Task& task) { sum_tiles(task); });
    wait_for_bulk_reads();
  }

 private:
  using Element = typename Block::Element;
  using Grid = typename Block::Grid;
  using Sums = Accumulator<Grid::kColumns>;
  using Writer = ResultWriter<Element, Grid>;
  static constexpr int kTerms = Block::kTerms;

  // What a warpgroup has to do in a run of tiles.
  struct Share {
    Range<int> terms;
    Range<int> plain_terms;  // a step that begins among these needs no cut
    int columns;
    int plain_columns;  // a tile that begins before this has only such steps, and is stored whole
  };

  ATTENTILE_DEVICE int group() const { return static_cast<unsigned>(warp_) / kGroupWarps; }

  ATTENTILE_DEVICE Share share_of(const TileRun& run) const {
    const products::Extent& extent = schedule_.extent;
    const int row = run.first_row + group() * kBandSize;
    Share share{extent.terms_of(row, kBandSize), {}, extent.columns_of(row + kBandSize), 0};
    if (parameters_.left.map == FeatureMap::elu_plus_one) return share;
    share.plain_terms = share.terms.intersect(
        {row + kBandSize - 1 + extent.lowest_term, row + extent.highest_term + 2 - kTerms});
    if (parameters_.stores_boxes && share.plain_terms.covers(run.first_term, 1) &&
        share.plain_terms.covers((run.end_term - 1) & -kTerms, 1)) {
      share.plain_columns =
          smaller(share.columns, row + extent.highest_column + 2 - Grid::kColumns);
    }
    return share;
  }

  ATTENTILE_DEVICE void sum_tiles(const Task& task) {
    const TileRun run = task.uniform_run();
    const Share share = share_of(run);
    const int row = run.first_row + warp_ * kSlabRows;
    const int column_step = warp_uniform(schedule_.column_step());
    // Tiles before this column leave the left factor's steps to the next.
    const int keeping_columns = schedule_.keeps_left ? run.live_columns - column_step : 0;
    const BoxWriter<Block> boxes(parameters_, block_.staging[warp_], task.result.uniform(), row);
    UnalignedWriter<Block> rows(parameters_, block_.staging[warp_], run, row);
    const int near_diagonal = share.plain_columns - 2 * column_step;
    if (run.first_column >= near_diagonal) boxes.prefetch_diagonal();
    const auto write_whole = [&](Sums& sums, int column) {
      boxes.write_whole(sums, column);
      if (column < near_diagonal && column + column_step >= near_diagonal) {
        boxes.prefetch_diagonal();
      }
    };
    int column = run.first_column;
    if constexpr (Grid::kColumns == products::kWideTileColumns && !Block::kUnalignedLeft) {
      if (run.steps == 2 && schedule_.keeps_left && column < share.plain_columns) {
        column = sum_tiles_of_two_steps(column, share.plain_columns, keeping_columns, write_whole);
      }
    }
#pragma unroll 1
    for (; column < run.end_column; column += column_step) {
      MatrixOf<Grid> tile;
      Sums& sums = tile.slabs[0];
      bool doubtful = false;
#pragma unroll 1
      for (; column < share.plain_columns; column += column_step) {
        if constexpr (Block::kFloat32) sums.clear();
        add_plain_steps(sums, run.steps, column < keeping_columns, Block::kFloat32);
        if (column < keeping_columns) left_steps_ -= run.steps;
        doubtful = Block::kFloat32 && Writer::holds_nan(tile);
        if (rarely(doubtful)) break;
        write_whole(sums, column);
      }
      if (column >= run.end_column) break;
      if (!doubtful) {
        sums.clear();
        if (column < run.live_columns) {
          add_any_steps(sums, run, column < share.columns ? share : Share{}, row,
                        column < keeping_columns);
          if (column < keeping_columns) left_steps_ -= run.steps;
        }
        doubtful = (Block::kFloat32 || schedule_.extent.cuts_terms()) && Writer::holds_nan(tile);
      }
      if (rarely(doubtful || !parameters_.stores_boxes)) {
        if (rows.write(sums, column, doubtful)) continue;
        boxes.wait_for_staging();
        const products::Operands<int64_t> item = parameters_.product.items.offsets(task.run.item);
        Writer(parameters_.product, parameters_.data, item, run.first_row, column,
               block_.staging[0], sizeof(block_.staging[0]))
            .write(tile);
      } else {
        boxes.write_edge(sums, column);
      }
    }
  }

  // Of a sum of two steps, as for scores of 65 to 128 features, the left factor stays in registers
  // and both steps are multiplied at once. Returns the column at which other tiles begin.
  template <typename Write>
  ATTENTILE_DEVICE int sum_tiles_of_two_steps(int column, int end_column, int keeping_columns,
                                              Write write) {
    begin_step(0);
    begin_step(1);
    LeftFragments<Element> left[] = {read_left(0), read_left(1)};
    for (LeftFragments<Element>& step : left) step.pin_all();
    const bool half_empty = schedule_.summands == 1 && schedule_.extent.terms <= kTerms * 3 / 2;
#pragma unroll 1
    for (; column < end_column; column += schedule_.column_step()) {
      const Band* const right[] = {begin_step(0), begin_step(1)};
      Sums sums;
      if (half_empty) {
        multiply_two_steps<kRightTransposed, 6>(sums, left, right);
      } else {
        multiply_two_steps<kRightTransposed, 8>(sums, left, right);
      }
      end_step(column < keeping_columns);
      end_step(column < keeping_columns);
      if (column < keeping_columns) left_steps_ -= 2;
      write(sums, column);
    }
    return column;
  }

  ATTENTILE_DEVICE void add_plain_steps(Sums& sums, int steps, bool keeps_left, bool accumulate) {
    const uint32_t end = steps_ + steps;
#pragma unroll 1
    do {
      const Band* const right = begin_step();
      LeftFragments<Element> left = read_left();
      add_step<kRightTransposed>(sums, left, right, accumulate);
      accumulate = true;
      end_step(keeps_left);
    } while (steps_ != end);
  }

  ATTENTILE_DEVICE void add_any_steps(Sums& sums, const TileRun& run, const Share& share, int row,
                                      bool keeps_left) {
    int term = run.first_term;
#pragma unroll 1
    for (const uint32_t end = steps_ + run.steps; steps_ != end;) {
      int steps = 1;
      if (share.plain_terms.covers(term, 1)) {
        steps = ceil_div<unsigned>(share.plain_terms.end - term, kTerms);
        add_plain_steps(sums, steps, keeps_left, true);
      } else {
        const Band* const right = begin_step();
        if (meets_step(share.terms, term, kTerms)) add_edge_step(sums, right, row, term);
        __syncwarp();
        end_step(keeps_left);
      }
      term += steps * kTerms;
      if (term >= run.end_term) term = run.first_term;
    }
  }

  ATTENTILE_DEVICE void add_edge_step(Sums& sums, const Band* right, int row, int term) const {
    const products::Extent& extent = schedule_.extent;
    LeftFragments<Element> left = read_left();
    if (rarely(parameters_.left.map == FeatureMap::elu_plus_one)) {
      map_words<Element>(FeatureMap::elu_plus_one, left.words);
    }
    // The copy engine pads the terms with zeros, but elu + 1 turns those into ones.
    left.cut(extent.terms - term, row + extent.lowest_term - term,
             row + extent.highest_term - term);
    add_step<kRightTransposed>(sums, left, right, true);
  }

  // Waits for both factors of a step that lies so far ahead, and returns the right one.
  ATTENTILE_DEVICE const Band* begin_step(uint32_t ahead = 0) const {
    if constexpr (Block::kUnalignedLeft) {
      const uint32_t step = left_steps_ + ahead;
      block_.landed[block_.left_ring.slot(step)].wait(step / Block::kStages % 2);
    }
    return block_.right[block_.step_ring.wait(steps_ + ahead)];
  }

  ATTENTILE_DEVICE LeftFragments<Element> read_left(uint32_t ahead = 0) const {
    const int slot = block_.left_ring.slot(left_steps_ + ahead);
    if constexpr (Block::kUnalignedLeft) {
      return reader_.read(block_.left[slot][group()], block_.left_shifts[slot]);
    } else {
      return reader_.read(block_.left[slot][group()]);
    }
  }

  ATTENTILE_DEVICE void end_step(bool keeps_left) {
    block_.step_ring.release(steps_++);
    if (!keeps_left) block_.left_ring.release(left_steps_);
    ++left_steps_;
  }

  const HopperParameters& parameters_;
  const products::HopperSchedule& schedule_;
  Block& block_;
  int warp_;
  std::conditional_t<Block::kUnalignedLeft, UnalignedReader<Element>, LeftReader<Element>> reader_;
  uint32_t left_steps_ = 0;
  uint32_t steps_ = 0;
};

}  // namespace attentile::cuda::products_kernels
