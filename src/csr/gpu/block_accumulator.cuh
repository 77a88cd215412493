// How a whole block adds up a row of CSR x CSR that is too wide or too heavy for a warp.
//
// A bitmap of the row's columns gives each its rank, which is both its place in the result and its
// slot among the sums. Warps add to the slots in any order.
#pragma once

#include <cstdint>

#include "csr/gpu/fixed_point_sums.cuh"
#include "csr/gpu/row_products.cuh"

namespace attentile::cuda::csr_kernels {

template <bool kValues>
class BitmapRow {
 public:
  static constexpr int kWarps = 16;
  static constexpr int kThreads = kWarps * kWarpThreads;

  // Returns the number of entries, and stores those that fit in `room`.
  ATTENTILE_DEVICE int64_t add_up(const ProductTask& task, int64_t row, Range room) {
    const RowProducts products = RowProducts(task, row).for_whole_warp();
    // All the row's products together stay below 2^63.
    const int bits = __clzll(task.scratch.row_products[row]) - 1;
    int64_t found = 0;
    for (int first = 0; first != kNoColumn;) {
      const Window window{first, task.scratch.window_words, cells_};
      first = mark_columns(products, window);
      const int count = rank_columns(window);
      if (kValues && count > 0 && found + count <= room.size()) {
        store(task, products, window, {room.begin + found, room.begin + found + count}, bits);
      }
      found += count;
      __syncthreads();
    }
    return found;
  }

 private:
  static constexpr int kSteps = 4;

  // 32 columns, and how many of the window's come before them.
  struct alignas(8) Cell {
    uint32_t bits;
    int rank;
  };

  struct Window {
    int first;
    int words;
    Cell* cells;

    // The last window may reach past kNoColumn.
    ATTENTILE_DEVICE bool holds(int column) const {
      return column != kNoColumn && static_cast<unsigned>(column - first) < words * 32U;
    }
    ATTENTILE_DEVICE int rank_of(int column) const {
      const unsigned bit = column - first;
      const Cell cell = cells[bit / 32];
      return cell.rank + __popc(cell.bits & ((1U << bit % 32) - 1));
    }
  };

  // Returns the row's first column past the window, so that empty stretches are skipped.
  ATTENTILE_DEVICE int mark_columns(const RowProducts& products, const Window& window) {
    for (int word = threadIdx.x; word < window.words; word += kThreads) cells_[word] = {};
    if (threadIdx.x == 0) next_window_ = kNoColumn;
    __syncthreads();
    const auto mark = [&](const ProductBatch<kSteps>& batch) {
      int next = kNoColumn;
#pragma unroll
      for (const int column : batch.columns) {
        const unsigned bit = column - window.first;
        if (window.holds(column)) {
          atomicOr(&cells_[bit / 32].bits, 1U << bit % 32);
        } else if (column > window.first) {
          next = smaller(next, column);
        }
      }
      next = __reduce_min_sync(kWholeWarp, next);
      if (next != kNoColumn && lane_index() == 0) atomicMin(&next_window_, next);
    };
    products_.template for_each_batch<kSteps, kValues>(products, window.first > 0, mark);
    return next_window_;
  }

  ATTENTILE_DEVICE int rank_columns(const Window& window) {
    const int span = ceil_div(window.words, kThreads) | 1;  // odd, so that lanes spread over banks
    const int begin = threadIdx.x * span;
    const int end = smaller(begin + span, window.words);
    int count = 0;
    for (int word = begin; word < end; ++word) count += __popc(cells_[word].bits);
    const Prefix<int> prefix = block_prefix<kWarps>(count);
    for (int word = begin, rank = prefix.before; kValues && word < end; ++word) {
      cells_[word].rank = rank;
      rank += __popc(cells_[word].bits);
    }
    return prefix.total;
  }

  ATTENTILE_DEVICE void store(const ProductTask& task, const RowProducts& products,
                              const Window& window, Range room, int bits) {
    const GpuProductScratch& scratch = task.scratch;
    const Sparse& out = task.step.out;
    if (room.size() <= scratch.shared_slots) {
      auto* const totals = reinterpret_cast<unsigned long long*>(cells_ + window.words);
      auto* const peaks = reinterpret_cast<uint32_t*>(totals + room.size());
      store_values(FixedPointSums<true>{totals, peaks, bits}, products, window, out, room);
    } else {
      const int64_t first =
          scratch.slots_of_block > 0 ? blockIdx.x * scratch.slots_of_block : room.begin;
      store_values(FixedPointSums<false>{scratch.totals + first, scratch.peaks + first, bits},
                   products, window, out, room);
    }
    for (int word = threadIdx.x; word < window.words; word += kThreads) {
      int64_t entry = room.begin + cells_[word].rank;
      for (uint32_t left = cells_[word].bits; left != 0; left &= left - 1) {
        out.columns.at<int32_t>(entry++) = window.first + word * 32 + (__ffs(left) - 1);
      }
    }
  }

  template <typename Sums>
  ATTENTILE_DEVICE void store_values(const Sums& sums, const RowProducts& products,
                                     const Window& window, const Sparse& out, Range room) {
    const auto count = static_cast<int>(room.size());
    for (int slot = threadIdx.x; slot < count; slot += kThreads) sums.clear(slot);
    __syncthreads();
    products_.template for_each_batch<kSteps, true>(products, true, [&](const auto& batch) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int column = batch.columns[step];
        if (window.holds(column)) sums.announce(window.rank_of(column), batch.values[step]);
      }
    });
    products_.template for_each_batch<kSteps, true>(products, true, [&](const auto& batch) {
      int slots[kSteps];
      uint32_t peaks[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        slots[step] = window.holds(batch.columns[step]) ? window.rank_of(batch.columns[step]) : -1;
        peaks[step] = slots[step] >= 0 ? sums.peaks[slots[step]] : 0;
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (slots[step] >= 0) sums.add(slots[step], peaks[step], batch.values[step]);
      }
    });
#pragma unroll 4
    for (int slot = threadIdx.x; slot < count; slot += kThreads) {
      set_value(out.values, room.begin + slot, sums.value(slot));
    }
  }

  BlockProducts<kWarps> products_;
  Cell cells_[kBlockAccumulatorBytes / sizeof(Cell)];  // the window's, and then the sums
  int next_window_;
};

}  // namespace attentile::cuda::csr_kernels
