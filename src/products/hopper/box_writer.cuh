// Writes a warp's 16 rows of a tile by the copy engine, so that the warp can go on to the next.
#pragma once

#include "base/cuda/ptx/bulk_copy.cuh"
#include "base/cuda/ptx/cache.cuh"
#include "products/hopper/block.cuh"

namespace attentile::cuda::products_kernels {

template <typename Block>
class BoxWriter {
 public:
  using Sums = Accumulator<Block::Grid::kColumns>;

  ATTENTILE_DEVICE BoxWriter(const HopperParameters& parameters, unsigned char* staging,
                             MatrixBox matrix, int first_row)
      : parameters_(parameters),
        staging_(staging),
        matrix_(matrix),
        first_row_(first_row),
        policy_(parameters.streams_result) {}

  ATTENTILE_DEVICE void write_whole(Sums& sums, int column) const {
    scale(sums);
    store(sums, column, kPanels);
  }

  // For a tile that may reach above the diagonal.
  ATTENTILE_DEVICE void write_edge(Sums& sums, int column) const {
    const products::HopperSchedule& schedule = parameters_.schedule;
    // The first row has this many of the tile's columns, and each further row one more.
    const int computed = first_row_ + schedule.extent.highest_column + 1 - column;
    const int whole = schedule.fills ? kColumns : smaller(computed, kColumns);
    if (first_row_ >= schedule.extent.rows || whole + kRows <= 1) return;
    scale(sums);
    if (schedule.fills && computed < kColumns) fill_above(sums, computed, parameters_.fill);
    int panel = static_cast<unsigned>(larger(whole, 0)) / kPanelWidth;
    store(sums, column, panel);
#pragma unroll 1
    for (; panel * kPanelWidth < smaller(whole + kRows - 1, kColumns); ++panel) {
      write_up_to_diagonal(staging_ + panel * kPanelBytes, column + panel * kPanelWidth,
                           computed - panel * kPanelWidth);
    }
  }

  // A row that stops at the diagonal writes a part of a sector, and such a store holds up the L2
  // cache while it fetches the rest. In float32 the arithmetic hides that.
  ATTENTILE_DEVICE void prefetch_diagonal() const {
    const products::HopperSchedule& schedule = parameters_.schedule;
    if (Block::kFloat32 || schedule.fills || !parameters_.stores_boxes) return;
    const int row = first_row_ + lane_index();
    const int column = row + schedule.extent.highest_column;
    const bool inside =
        row < schedule.extent.rows && column >= 0 && column < schedule.extent.columns;
    if (lane_index() < kRows && inside && (column + 1) % kSectorWidth != 0) {
      prefetch_line(row_start(row) + column, true);
    }
  }

  static ATTENTILE_DEVICE void wait_for_staging() {
    wait_for_bulk_reads();
    __syncwarp();
  }

 private:
  using Element = typename Block::Element;
  static constexpr int kRows = products::kStoredRows;
  static constexpr int kColumns = Block::Grid::kColumns;
  static constexpr int kWidth = Vector<Element>::kWidth;
  static constexpr int kSectorWidth = 32 / sizeof(Element);
  static constexpr int kPanelWidth = kPanelRowBytes / sizeof(Element);
  static constexpr int kPanels = kColumns / kPanelWidth;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  ATTENTILE_DEVICE Element* row_start(int row) const {
    return reinterpret_cast<Element*>(parameters_.result) +
           parameters_.result_strides.offset(matrix_.item, matrix_.head, row);
  }

  ATTENTILE_DEVICE void scale(Sums& sums) const {
    sums.for_each([&](float& value, int, int) { value *= parameters_.scale; });
  }

  // Stages the whole tile, and starts to store its first panels.
  ATTENTILE_DEVICE void store(const Sums& sums, int column, int panels) const {
    wait_for_staging();
    stage(sums);
    fence_shared_writes();
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel >= panels) break;
      const int first = column * Block::kUnits + panel * kPanelColumns;
      store_box(parameters_.result_map, {first, first_row_, matrix_.head, matrix_.item},
                staging_ + panel * kPanelBytes, policy_);
    }
    commit_bulk_stores();
  }

  ATTENTILE_DEVICE void stage(const Sums& sums) const {
    const int lane = lane_index();
    if constexpr (Block::kFloat32) {
      const int first = swizzled_offset(kRows, lane / 4, lane % 4 / 2) + lane % 2 * 8;
#pragma unroll
      for (int i = 0; i < Sums::kValues / 2; ++i) {
        const int offset = (first ^ i / 2 % 4 * 32) + (i / 8 * kRows + i % 2 * 8) * kPanelRowBytes;
        *reinterpret_cast<float2*>(staging_ + offset) = {sums.values[2 * i],
                                                         sums.values[2 * i + 1]};
      }
    } else {
      Fragments<Element, kColumns> rounded;
      rounded.round_from(sums);
      const int first = swizzled_offset(kRows, lane % kRows, lane / kRows);
#pragma unroll
      for (int i = 0; i < rounded.kSteps; ++i) {
        const int offset = (first ^ i % 4 * 32) + i / 4 * kRows * kPanelRowBytes;
        store_matrices(shared_address(staging_) + offset, rounded.words + 4 * i);
      }
    }
  }

  // The copy engine cannot stop at the diagonal. Eight lanes take a row: its whole vectors, and the
  // elements that follow them.
  ATTENTILE_DEVICE void write_up_to_diagonal(const unsigned char* panel, int column,
                                             int computed) const {
    constexpr int kRowsAtOnce = kWarpThreads / 8;
    constexpr int kPasses = kRows / kRowsAtOnce;
    const unsigned lane = fresh_thread_index() % kWarpThreads;
    const unsigned own = lane % 8;
    const int rows = parameters_.schedule.extent.rows - first_row_;
    unsigned ends[kPasses];
    uint4 vectors[kPasses];
    Element tails[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsAtOnce + lane / 8;
      ends[pass] = row < rows ? clamped(computed + row, 0, kPanelWidth) : 0;
      const auto staged = [&](unsigned vector) {
        return panel + row * kPanelRowBytes + (vector ^ row) % 8 * 16;
      };
      vectors[pass] = *reinterpret_cast<const uint4*>(staged(own));
      tails[pass] = reinterpret_cast<const Element*>(staged(ends[pass] / kWidth))[own % kWidth];
    }
    const RowStrides& strides = parameters_.result_strides;
    Element* target = row_start(first_row_ + lane / 8) + column;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, target += kRowsAtOnce * strides.row) {
      const unsigned tail = ends[pass] / kWidth * kWidth + own;
      if (own < ends[pass] / kWidth) reinterpret_cast<uint4*>(target)[own] = vectors[pass];
      if (tail < ends[pass]) target[tail] = tails[pass];
    }
  }

  const HopperParameters& parameters_;
  unsigned char* staging_;
  MatrixBox matrix_;
  int first_row_;
  CachePolicy policy_;
};

}  // namespace attentile::cuda::products_kernels
