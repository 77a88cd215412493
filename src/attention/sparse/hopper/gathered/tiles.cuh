// How rows reach a tile in shared memory, which of its keys they see, and how a tile of results is
// added to global memory.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/sparse/gpu/row_inputs.cuh"
#include "attention/sparse/hopper/gathered/launches.hpp"
#include "attention/sparse/hopper/whole_lines.cuh"
#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/ptx/vector_add.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::listed::gathered {

using gathered_tiles::kGroups;
using gathered_tiles::kRows;
inline constexpr int kThreads = kGroups * kGroupThreads;
inline constexpr int kWarpRows = kRows / kGroupWarps;
inline constexpr int kRowLanes = kPanelRowBytes / 16;  // that copy one row of a panel
inline constexpr int kMostPanels = gathered_tiles::kMostFeatures / kPanelColumns;
inline constexpr int kPanelBytes = kRows * kPanelRowBytes;

// Each lane follows one of its warp's 16 rows of a tile. A row that does not exist has a negative
// query.
ATTENTILE_DEVICE int followed_row() {
  const unsigned thread = fresh_thread_index();
  return thread % kGroupThreads / kWarpThreads * kWarpRows + thread % kWarpRows;
}

// What the lane that follows this thread's r-th row of the scores holds.
template <typename T>
ATTENTILE_DEVICE T of_row(T value, int r) {
  return __shfl_sync(kWholeWarp, value, lane_index() / 4 + r * 8);
}

// Lets the tensor cores see what any thread of the block has written to shared memory.
ATTENTILE_DEVICE void share_writes() {
  fence_shared_writes();
  __syncthreads();
}

// A thread's share of the copies into a tile: one vector in every panel of four rows.
template <typename Element>
class RowCopies {
 public:
  static constexpr int kCount = 4;

  // A row that is not present becomes zeros, and is not read.
  ATTENTILE_DEVICE void set(int i, const Element* row, bool present) {
    rows_[i] = row + own_column();
    present_[i] = present;
  }

  // The rows go to `first_row` and every kRowStep-th after it. So do zeros, from `columns` on.
  template <int kTileRows, int kRowStep, typename Copy>
  ATTENTILE_DEVICE void start(uint32_t tile, int first_row, int panels, int columns,
                              Copy copy) const {
    // As StreamingCopy needs it.
    const uint32_t first =
        unhoisted(tile + swizzled_offset(kTileRows, first_row, lane_index() % kRowLanes));
#pragma unroll
    for (int panel = 0; panel < kMostPanels; ++panel) {
      if (panel > 0 && panel >= panels) break;
      const bool has_column = own_column() + panel * kPanelColumns < columns;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int row = i * kRowStep;
        copy((first ^ row % 8 * 16) + (panel * kTileRows + row) * kPanelRowBytes,
             rows_[i] + panel * kPanelColumns, present_[i] & has_column);
      }
    }
  }

 private:
  static ATTENTILE_DEVICE int own_column() { return lane_index() % kRowLanes * 8; }

  const Element* rows_[kCount];
  bool present_[kCount];
};

// For a warp: the rows that its lanes follow.
template <typename Element>
ATTENTILE_DEVICE void gather_rows(uint32_t tile, int panels, const GlobalRows& tensor, int item,
                                  Row own) {
  constexpr int kRowStep = kWarpThreads / kRowLanes;
  const auto address = reinterpret_cast<uint64_t>(
      own.query >= 0 ? tensor.row<Element>(item, own.head, own.query) : nullptr);
  RowCopies<Element> copies;
#pragma unroll
  for (int i = 0; i < copies.kCount; ++i) {
    const uint64_t row = __shfl_sync(kWholeWarp, address, i * kRowStep + lane_index() / kRowLanes);
    copies.set(i, reinterpret_cast<const Element*>(row), row != 0);
  }
  copies.template start<kRows, kRowStep>(
      tile, threadIdx.x % kGroupThreads / kWarpThreads * kWarpRows + lane_index() / kRowLanes,
      panels, tensor.columns, copy_vector);
}

// For a warpgroup: 64 keys or values, to the tile's rows from `first_row` on. `first` is the row of
// key 0, and key_of(row) is negative where there is none.
template <typename Element, int kTileRows, typename KeyOf, typename Copy>
ATTENTILE_DEVICE void gather_keys(uint32_t tile, int first_row, int panels,
                                  const GlobalRows& tensor, const Element* first, KeyOf key_of,
                                  Copy copy) {
  constexpr int kRowStep = kGroupThreads / kRowLanes;
  const int own = first_row + fresh_thread_index() % kGroupThreads / kRowLanes;
  RowCopies<Element> copies;
#pragma unroll
  for (int i = 0; i < copies.kCount; ++i) {
    const int key = key_of(own + i * kRowStep);
    copies.set(i, first + static_cast<unsigned>(key) * tensor.strides.row, key >= 0);
  }
  copies.template start<kTileRows, kRowStep>(tile, own, panels, tensor.columns, copy);
}

// Q K^T for any number of panels. Each warp takes its own rows of Q through registers, so their
// copies need neither a barrier nor a fence. It waits for each panel, and leaves the tensor cores
// to other groups.
template <typename Element, int kKeys>
ATTENTILE_DEVICE Accumulator<kKeys> find_scores(uint32_t queries, uint32_t keys, int panels) {
  const uint32_t first = queries + swizzled_offset(kRows, followed_row(), lane_index() / kWarpRows);
  Accumulator<kKeys> scores;
  const auto multiply = [&](Into into, int panel) {
    Fragments<Element, kPanelColumns> rows;
#pragma unroll
    for (int step = 0; step < rows.kSteps; ++step)
      load_matrices(rows.words + 4 * step, (first ^ step * 32) + panel * kPanelBytes);
    start_product<Element>(
        scores, into, rows,
        SharedOperand<kKeys, kPanelColumns, false>{keys + panel * kKeys * kPanelRowBytes});
    scores.finish();
  };
  multiply(Into::overwrite, 0);
#pragma unroll 1
  for (int panel = 1; panel < panels; ++panel) multiply(Into::add, panel);
  return scores;
}

// Which of kKeys keys this thread's two rows of the scores see: a bit for each of its columns.
template <int kKeys>
class ShownKeys {
 public:
  // For the keys from `first_key` on. `keys` are those that the row may see.
  ATTENTILE_DEVICE void find_in_run(int r, const RowInputs& inputs, int item, Row row,
                                    Range<int> keys, int first_key) {
    const int own_key = first_key + fresh_thread_index() % 4 * 2;
    const auto bits_before = [&](int key) {
      const unsigned column = clamped(key - own_key, 0, kKeys);
      return static_cast<uint32_t>((uint64_t{1} << column / 8 * 2 + smaller(column % 8, 2U)) - 1);
    };
    bits_[r] = bits_before(keys.end) & ~bits_before(keys.begin);
    if (inputs.mask.present()) [[unlikely]]
      apply_mask(r, inputs, item, row, [&](int column) { return own_key + column; });
  }

  // Likewise for any keys, of which the void ones are negative.
  ATTENTILE_DEVICE void find_in_list(int r, const RowInputs& inputs, int item, Row row,
                                     Range<int> keys, const int* listed, bool masks) {
    bits_[r] = 0;
#pragma unroll
    for (int bit = 0; bit < kKeys / 4; ++bit)
      bits_[r] |= holds(keys, column_entry(listed, column_of(bit))) ? 1U << bit : 0;
    if (!masks) [[likely]]
      return;
    apply_mask(r, inputs, item, row,
               [&](int column) { return listed[thread_first_column() + column]; });
  }

  ATTENTILE_DEVICE bool all(int r) const { return bits_[r] == ~0U >> (32 - kKeys / 4); }

  ATTENTILE_DEVICE void hide_others(Accumulator<kKeys>& logits) const {
    logits.for_each([&](float& logit, int r, int column) {
      if ((bits_[r] & 1U << (column / 8 * 2 + column % 2)) == 0) logit = -kInfinity;
    });
  }

 private:
  static ATTENTILE_DEVICE int column_of(unsigned bit) { return bit / 2 * 8 + bit % 2; }

  template <typename KeyOf>
  ATTENTILE_DEVICE void apply_mask(int r, const RowInputs& inputs, int item, Row row,
                                   KeyOf key_of) {
    const uint32_t wanted = bits_[r];
    const uint8_t* const bytes = &inputs.mask.at(item, row.head, row.query);
#pragma unroll 4
    for (unsigned bit = 0; bit < kKeys / 4; ++bit) {
      const uint8_t byte =
          (wanted >> bit & 1) != 0 ? bytes[key_of(column_of(bit)) * inputs.mask.column] : 0;
      bits_[r] &= ~(uint32_t{byte == 0} << bit);
    }
  }

  uint32_t bits_[kThreadRows];
};

// Adds the first `columns` of each row to the floats at place_of(row), unless that is null.
template <int kColumns, typename PlaceOf>
ATTENTILE_DEVICE void add_rows(const Accumulator<kColumns>& terms, int columns, PlaceOf place_of) {
  const unsigned thread = fresh_thread_index();
  const int first = thread % 2 * 8 + thread / 2 % 2 * 4 + thread / 4 % 2 * 16;
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    float* const rows[] = {place_of(thread_row(r) & ~1), place_of(thread_row(r) | 1)};
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      uint32_t words[2][4];
      trade_into_lines(terms, r, column, thread, words);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (rows[i] == nullptr || first + column >= columns) continue;
        add_to_global(reinterpret_cast<float4*>(rows[i] + first + column),
                      {__uint_as_float(words[i][0]), __uint_as_float(words[i][1]),
                       __uint_as_float(words[i][2]), __uint_as_float(words[i][3])});
      }
    }
  }
}

}  // namespace attentile::cuda::listed::gathered
