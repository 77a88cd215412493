// Streams the products of one row of CSR x CSR through a warp or a block, a batch at a time.
#pragma once

#include <cstdint>

#include "csr/gpu/threads.cuh"
#include "csr/scratch.hpp"

namespace attentile::cuda::csr_kernels {

// What all the kernels of CSR x CSR are given. They run only on indices that have been checked.
struct ProductTask {
  SparseProduct step;
  GpuProductScratch scratch;
  int multiprocessors;
  int dense_warps;  // how many dense accumulators run at once; 0 if the result is too wide
};

// One row of y, or a piece of one, as a row of x uses it.
struct alignas(16) ScaledRow {
  int64_t shift;  // from the number of a product to its entry of y
  float factor;
  int length;  // of a piece
};

// In shared memory, one for each warp.
using ScaledRows = ScaledRow[kWarpThreads];

// kSteps products in each lane, whose loads were in flight together. Where a lane has none, the
// column is kNoColumn.
template <int kSteps>
struct ProductBatch {
  int steps;  // no later one has any
  int columns[kSteps];
  float values[kSteps];

  // Calls visit(step) for every step that has products, and for up to kAtOnce - 1 more.
  template <int kAtOnce = 1, typename Visit>
  ATTENTILE_DEVICE void for_each_step(Visit visit) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % kAtOnce == 0 && step >= steps) break;
      visit(step);
    }
  }
};

// The rows of y that 32 entries of x name, laid end to end.
struct ProductRun {
  int64_t start;  // of this lane's row, or INT64_MAX if that is empty
  int64_t total;
};

class RowProducts {
 public:
  ATTENTILE_DEVICE RowProducts(const ProductTask& task, int64_t row) : task_(task) {
    const SparseProduct& step = task.step;
    const int64_t item = row / step.out.height;
    const ItemStarts starts = step.items.at(item);
    entries_ = step.x.row(row + (starts.x - item) * step.x.height);
    y_first_ = starts.y * step.y.height;
  }

  // For a warp whose lanes all have this row. The shuffles show the compiler that they agree, so
  // that it need not test for divergence.
  ATTENTILE_DEVICE RowProducts& for_whole_warp() {
    entries_ = {__shfl_sync(kWholeWarp, entries_.begin, 0),
                __shfl_sync(kWholeWarp, entries_.end, 0)};
    return *this;
  }

  ATTENTILE_DEVICE Range entries() const { return entries_; }

  // It is empty past the last entry.
  ATTENTILE_DEVICE Range row_of_y(int64_t entry) const {
    if (entry >= entries_.end) return {};
    return task_.step.y.row(y_first_ + task_.step.x.columns.integer(entry));
  }

  // For a warp. The rows of y are laid end to end, so lanes are busy however short those are.
  template <int kSteps, bool kValues, typename Visit>
  ATTENTILE_DEVICE void for_each_full_batch(ScaledRows& rows, Visit visit) const {
    for (int64_t first = entries_.begin; first < entries_.end; first += kWarpThreads) {
      const ProductRun run = lay_out<kValues>(rows, first);
      __syncwarp();
      for (int64_t base = 0; base < run.total; base += kSteps * kWarpThreads) {
        visit(load_full_batch<kSteps, kValues>(rows, run, base));
      }
      __syncwarp();
    }
  }

  // For a warp, and fewer than 2^31 products. Each step is a piece of a single row of y. That
  // leaves lanes idle, but takes a third of the instructions, and sorted columns cannot clash.
  template <int kSteps, bool kValues, typename Visit>
  ATTENTILE_DEVICE void for_each_batch_of_pieces(ScaledRows& pieces, Visit visit) const {
    const Operand y = operand_from(lane_index());
    for (int64_t first = entries_.begin; first < entries_.end; first += kWarpThreads) {
      const Range own = row_of_y(first + lane_index());
      const float factor = factor_of<kValues>(first + lane_index());
      const auto length = static_cast<int>(own.size());
      const Prefix<int> steps = warp_prefix(ceil_div(length, kWarpThreads));
      for (int base = 0; base < steps.total; base += kWarpThreads) {
        const int step = base + lane_index();
        int owner = 0;
#pragma unroll
        for (int bit = kWarpThreads / 2; bit > 0; bit /= 2) {
          if (__shfl_sync(kWholeWarp, steps.before, owner + bit) <= step) owner += bit;
        }
        const int skipped = (step - __shfl_sync(kWholeWarp, steps.before, owner)) * kWarpThreads;
        pieces[lane_index()] = {__shfl_sync(kWholeWarp, own.begin, owner) + skipped,
                                __shfl_sync(kWholeWarp, factor, owner),
                                __shfl_sync(kWholeWarp, length, owner) - skipped};
        __syncwarp();
        const int count = smaller(steps.total - base, kWarpThreads);
#pragma unroll 1
        for (int done = 0; done < count; done += kSteps) {
          ProductBatch<kSteps> batch;
          batch.steps = count - done;
#pragma unroll
          for (int i = 0; i < kSteps; ++i) {
            const ScaledRow piece = pieces[done + i];
            y.load<kValues>(batch, i, piece, 0, lane_index() < piece.length);
          }
          visit(batch);
        }
        __syncwarp();
      }
    }
  }

  // For a warp: lists the rows that the 32 entries from `first` on name, but for the empty ones.
  template <bool kValues>
  ATTENTILE_DEVICE ProductRun lay_out(ScaledRows& rows, int64_t first) const {
    const Range own = row_of_y(first + lane_index());
    const float factor = factor_of<kValues>(first + lane_index());
    const Prefix<int64_t> products = warp_prefix(own.size());
    const int rank = lanes_before(__ballot_sync(kWholeWarp, own.size() > 0));
    if (own.size() == 0) return {INT64_MAX, products.total};
    rows[rank] = {own.begin - products.before, factor, 0};
    return {products.before, products.total};
  }

  // For a warp: the run's products from number `base` on.
  template <int kSteps, bool kValues>
  ATTENTILE_DEVICE ProductBatch<kSteps> load_full_batch(const ScaledRows& rows, ProductRun run,
                                                        int64_t base) const {
    constexpr int kBatch = kSteps * kWarpThreads;
    const auto start = static_cast<int>(clamped<int64_t>(run.start - base, -1, kBatch));
    const auto count = static_cast<int>(smaller<int64_t>(run.total - base, kBatch));
    int rows_started = __popc(__ballot_sync(kWholeWarp, start < 0));
    const Operand y = operand_from(base + lane_index());
    ProductBatch<kSteps> batch;
    batch.steps = ceil_div(count, kWarpThreads);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // A bit for each product that starts a row, so that counting bits finds a product's row.
      const unsigned starts =
          __reduce_or_sync(kWholeWarp, start >> 5 == step ? 1U << (start & 31) : 0U);
      const ScaledRow row = rows[rows_started + lanes_up_to(starts) - 1];
      rows_started += __popc(starts);
      y.load<kValues>(batch, step, row, step * kWarpThreads,
                      step * kWarpThreads + lane_index() < count);
    }
    return batch;
  }

 private:
  template <bool kValues>
  ATTENTILE_DEVICE float factor_of(int64_t entry) const {
    return kValues && entry < entries_.end ? value_at(task_.step.x.values, entry) : 0;
  }

  // The entries of y, as one lane reads them.
  struct Operand {
    const int32_t* columns;
    const float* values;

    template <bool kValues, int kSteps>
    ATTENTILE_DEVICE void load(ProductBatch<kSteps>& batch, int step, const ScaledRow& row,
                               int product, bool present) const {
      batch.columns[step] = present ? __ldg(columns + row.shift + product) : kNoColumn;
      const float value = kValues && present ? __ldg(values + row.shift + product) : 0;
      batch.values[step] = __fmul_rn(row.factor, value);
    }
  };

  ATTENTILE_DEVICE Operand operand_from(int64_t product) const {
    const PackedOperand& y = task_.scratch.packed;
    return {held(y.columns + product), held(static_cast<const float*>(y.values) + product)};
  }

  const ProductTask& task_;
  Range entries_;
  int64_t y_first_;
};

// In shared memory. Each warp lays out a run, and then all warps take turns at the batches of all
// runs, so that one long row of y does not keep the others waiting.
template <int kBlockWarps>
class BlockProducts {
 public:
  // Ends with a block barrier. `again` says that the last call was for the same row.
  template <int kSteps, bool kValues, typename Visit>
  ATTENTILE_DEVICE void for_each_batch(const RowProducts& products, bool again, Visit visit) {
    constexpr int kEntries = kBlockWarps * kWarpThreads;
    constexpr int kBatch = kSteps * kWarpThreads;
    const Range entries = products.entries();
    const int warp = warp_index();
    const int lane = lane_index();
    for (int64_t first = entries.begin; first < entries.end; first += kEntries) {
      if (!again || entries.size() > kEntries) {
        const ProductRun run = products.lay_out<kValues>(rows_[warp], first + warp * kWarpThreads);
        starts_[warp][lane] = run.start;
        if (lane == 0) totals_[warp] = run.total;
        __syncthreads();
      }
      const int64_t own = lane < kBlockWarps ? ceil_div<int64_t>(totals_[lane], kBatch) : 0;
      const Prefix<int64_t> batches = warp_prefix(own);
      for (int64_t batch = warp; batch < batches.total; batch += kBlockWarps) {
        const int run = __popc(__ballot_sync(kWholeWarp, batches.before + own <= batch));
        const int64_t base = (batch - __shfl_sync(kWholeWarp, batches.before, run)) * kBatch;
        visit(products.load_full_batch<kSteps, kValues>(rows_[run],
                                                        {starts_[run][lane], totals_[run]}, base));
      }
      __syncthreads();
    }
  }

 private:
  ScaledRows rows_[kBlockWarps];
  int64_t starts_[kBlockWarps][kWarpThreads];
  int64_t totals_[kBlockWarps];
};

}  // namespace attentile::cuda::csr_kernels
