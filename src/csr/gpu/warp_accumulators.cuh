// The two ways in which one warp adds up a row of CSR x CSR. Both return its number of entries, and
// store those that fit in `room`.
#pragma once

#include <cstdint>

#include "csr/gpu/row_products.cuh"
#include "csr/gpu/warp_sort.cuh"

namespace attentile::cuda::csr_kernels {

// For few products: lists them, sorts the list and adds neighbours. A key holds the column above
// the product's place in the list, which finds its value and fixes the order of each sum.
template <typename Key, int kMost, bool kValues>
class alignas(16) SortedRow {
 public:
  ATTENTILE_DEVICE void clear(int64_t /*width*/) {}

  ATTENTILE_DEVICE int add_up(const RowProducts& products, const Sparse& out, Range room) {
    const int count = list(products);
    if (count > 1) sort_in_warp<kMost>(keys_, count);
    int found = 0;
    if constexpr (kValues) {
      write_row(out, room, [&](auto put) { found = store(put, count); });
      return found;
    } else {
      for (int index = lane_index(); index < count; index += kWarpThreads) {
        found += int{starts_entry(index)};
      }
      return __reduce_add_sync(kWholeWarp, found);
    }
  }

 private:
  static constexpr Key kPlaces = kValues ? kMost : 1;
  static constexpr int kSteps = kMost > kMostKeysInRegisters ? 8 : 4;

  ATTENTILE_DEVICE int column_at(int index) const {
    return static_cast<int>(keys_[index] / kPlaces);
  }
  ATTENTILE_DEVICE float value_at(int index) const { return values_[keys_[index] % kMost]; }
  ATTENTILE_DEVICE bool starts_entry(int index) const {
    return index == 0 || column_at(index - 1) != column_at(index);
  }

  ATTENTILE_DEVICE int list(const RowProducts& products) {
    int count = 0;
    products.for_each_full_batch<kSteps, kValues>(rows_, [&](const auto& batch) {
      batch.for_each_step([&](int step) {
        const bool present = batch.columns[step] != kNoColumn;
        const int place = count + lane_index();
        if (present) keys_[place] = Key(batch.columns[step]) * kPlaces + (kValues ? place : 0);
        if (present && kValues) values_[place] = batch.values[step];
        count += __popc(__ballot_sync(kWholeWarp, present));
      });
    });
    return count;
  }

  template <typename Put>
  ATTENTILE_DEVICE int store(Put put, int count) const {
    int found = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kWarpThreads) {
      const int index = first + lane_index();
      const bool starts = index < count && starts_entry(index);
      const unsigned starters = __ballot_sync(kWholeWarp, starts);
      if (starts) {
        float sum = value_at(index);
#pragma unroll 1
        for (int next = index + 1; next < count && column_at(next) == column_at(index); ++next) {
          sum += value_at(next);
        }
        put(found + lanes_before(starters), column_at(index), sum, true);
      }
      found += __popc(starters);
    }
    return found;
  }

  Key keys_[kMost];
  float values_[kValues ? kMost : 1];
  ScaledRows rows_;
};

inline constexpr int kMostDenseColumns = 16384;

// For many products in a narrow matrix: a cell for every column. It is clear between rows.
template <bool kValues>
class DenseRow {
 public:
  // Only so much of the object exists.
  static ATTENTILE_HOST_DEVICE int bytes_for(int64_t width) {
    return sizeof(ScaledRows) + words_for(width) * sizeof(uint32_t);
  }

  ATTENTILE_DEVICE void clear(int64_t width) {
    for (int word = lane_index(); word < words_for(width); word += kWarpThreads) {
      words_[word] = kClear;
    }
    __syncwarp();
  }

  ATTENTILE_DEVICE int add_up(const RowProducts& products, const Sparse& out, Range room) {
    products.for_each_batch_of_pieces<kSteps, kValues>(
        pieces_, [&](const auto& batch) { kValues ? add(batch) : mark(batch); });
    const int words = words_for(out.width);
    int found = 0;
    if constexpr (kValues) {
      write_row(out, room, [&](auto put) { found = store(put, words); });
      return found;
    } else {
#pragma unroll 4
      for (int word = lane_index(); word < words; word += kWarpThreads) {
        found += __popc(words_[word]);
        words_[word] = kClear;
      }
      return __reduce_add_sync(kWholeWarp, found);
    }
  }

 private:
  // Sums start as a signalling NaN, which no arithmetic gives, so they need no marks beside them.
  // Counting needs only the marks, a byte each.
  static constexpr uint32_t kClear = kValues ? 0xff800001U : 0;
  static constexpr int kCellsOfWord = kValues ? 1 : 4;
  // Few warps fit beside their sums, so each must keep many loads in flight.
  static constexpr int kSteps = 16;
  static constexpr int kStoreLoads = 8;

  static ATTENTILE_HOST_DEVICE int words_for(int64_t width) {
    return round_up(static_cast<int>(width), kStoreLoads * kWarpThreads) / kCellsOfWord;
  }

  ATTENTILE_DEVICE void mark(const ProductBatch<kSteps>& batch) {
    batch.template for_each_step<4>([&](int step) {
      const int column = batch.columns[step];
      if (column != kNoColumn) reinterpret_cast<uint8_t*>(words_)[column] = 1;
    });
  }

  ATTENTILE_DEVICE void add(const ProductBatch<kSteps>& batch) {
    const auto add_product = [&](int step) {
      uint32_t& word = words_[batch.columns[step]];
      const float value = batch.values[step];
      word = __float_as_uint(word == kClear ? value : __uint_as_float(word) + value);
    };
    bool may_clash = false;
#pragma unroll
    for (const int column : batch.columns) may_clash |= breaks_order(column);
    if (__any_sync(kWholeWarp, may_clash)) {
      batch.for_each_step([&](int step) {
        const int column = batch.columns[step];
        add_in_turns(column, column != kNoColumn, [&] { add_product(step); });
      });
      return;
    }
    batch.template for_each_step<4>([&](int step) {
      if (batch.columns[step] != kNoColumn) add_product(step);
      __syncwarp();
    });
  }

  template <typename Put>
  ATTENTILE_DEVICE int store(Put put, int words) {
    int found = 0;
#pragma unroll 1
    for (int first = lane_index(); first - lane_index() < words;
         first += kStoreLoads * kWarpThreads) {
      uint32_t sums[kStoreLoads];
#pragma unroll
      for (int load = 0; load < kStoreLoads; ++load) {
        sums[load] = words_[first + load * kWarpThreads];
        words_[first + load * kWarpThreads] = kClear;
      }
#pragma unroll
      for (int load = 0; load < kStoreLoads; ++load) {
        const unsigned kept = __ballot_sync(kWholeWarp, sums[load] != kClear);
        put(found + lanes_before(kept), first + load * kWarpThreads, __uint_as_float(sums[load]),
            sums[load] != kClear);
        found += __popc(kept);
      }
    }
    return found;
  }

  ScaledRows pieces_;
  uint32_t words_[kMostDenseColumns / kCellsOfWord];
};

}  // namespace attentile::cuda::csr_kernels
