// How the operands of the kernels for short rows lie in shared memory, and how they come and go.
// Threads copy them, not the copy engine: rows may then end anywhere, and need no tensor map.
#pragma once

#include <cstdint>

#include "attention/gpu/alarm.cuh"
#include "attention/hopper/short/block.cuh"
#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper::short_rows {

template <typename T>
ATTENTILE_DEVICE T& in_shared(int offset) {
  return *reinterpret_cast<T*>(&dynamic_shared_memory<unsigned char>() + offset);
}

ATTENTILE_DEVICE uint32_t address_in_shared(int offset) {
  return shared_address(&dynamic_shared_memory<unsigned char>()) + offset;
}

// Tiles that hold two matrices side by side, such as K and V. Two matrices of 32
// features thus fill one panel of the swizzled layout.
template <int kFeatures, int kRows = kTile>
struct Pairs {
  static constexpr int kVectors = kFeatures / 8;  // in a row of one side
  static constexpr int kBytes = sizeof(SharedTile<kRows, 2 * kFeatures>);

  int offset;

  ATTENTILE_DEVICE Pairs operator[](int tile) const { return {offset + tile * kBytes}; }

  ATTENTILE_DEVICE int offset_of(int side, unsigned row, unsigned vector) const {
    const unsigned index = side * kVectors + vector;
    return offset + (index / 8 * kRows + row) * kPanelRowBytes + (index ^ row) % 8 * 16;
  }

  // As SharedTile's, for one side. `first_row` is a multiple of 8.
  ATTENTILE_DEVICE SharedOperand<kRows, kFeatures, false> over_columns(int side,
                                                                       int first_row = 0) const {
    return {address_in_shared(offset_of(side, 0, 0) + first_row * kPanelRowBytes)};
  }
  template <int kDepth = kRows>
  ATTENTILE_DEVICE SharedOperand<kRows, kDepth, true> over_rows(int side) const {
    return {address_in_shared(offset_of(side, 0, 0))};
  }
};

// The 16 rows of one side of a tile whose numbers a warp holds in a product.
template <int kFeatures, int kRows = kTile>
class WarpRows {
 public:
  ATTENTILE_DEVICE WarpRows(Pairs<kFeatures, kRows> tile, int side, int first_row = 0)
      : tile_{tile.offset + first_row * kPanelRowBytes},
        side_(side),
        thread_(fresh_thread_index() % kGroupThreads) {}

  // Starts to copy the rows of `span` in. Those outside `wanted` become zeros.
  ATTENTILE_DEVICE void load(const VectorRows& tensor, const RowSpan& span,
                             Range<int> wanted) const {
    const unsigned size = vector() < tensor.vectors ? wanted.size() : 0;
    for_each_vector(tensor, span, [&](int row, int offset, const uint4* source) {
      copy_vector(address_in_shared(offset), source,
                  static_cast<unsigned>(row - wanted.begin) < size);
    });
  }

  // Zeroes the rows that have a bit in `doomed`.
  ATTENTILE_DEVICE void zero(unsigned doomed) const {
#pragma unroll 1
    for (int row = first_row(); row < first_row() + 16; row += kPassRows) {
      if ((doomed >> row % 16 & 1) != 0)
        in_shared<uint4>(tile_.offset_of(side_, row, vector())) = {};
    }
  }

  // For ldmatrix and stmatrix, of 16 columns.
  ATTENTILE_DEVICE uint32_t matrices(int step) const {
    const int first = tile_.offset_of(side_, warp_row() + thread_ % 16, thread_ / 16 % 2);
    return address_in_shared((first ^ step % 4 * 32) + step / 4 * kRows * kPanelRowBytes);
  }

  // Writes factors[r] times a product's rows to `tensor`. They pass through these rows, so that
  // they leave in whole lines.
  template <typename Element>
  ATTENTILE_DEVICE void store(const VectorRows& tensor, const RowSpan& span, Alarm alarm,
                              const Accumulator<kFeatures>& source,
                              const float (&factors)[kThreadRows]) const {
#pragma unroll
    for (int step = 0; step < kFeatures / 16; ++step) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* const pair = source.values + step * 8 + i * 2;
        words[i] = pack_pair<Element>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
      }
      store_matrices(matrices(step), words);
    }
    __syncwarp();
    const int count = vector() < tensor.vectors ? span.count : 0;
    FiniteCheck<Element> check;
    for_each_vector(tensor, span, [&](int row, int offset, uint4* target) {
      const uint4 words = row < count ? in_shared<uint4>(offset) : uint4{};
      if (row < count) __stcs(target, words);
      check.add(words.x, words.y, words.z, words.w);
    });
    if (check.failed()) raise_alarm(alarm);
    __syncwarp();
  }

 private:
  static constexpr unsigned kVectors = kFeatures / 8;
  static constexpr int kPassRows = kWarpThreads / kVectors;

  ATTENTILE_DEVICE int warp_row() const { return thread_ / kWarpThreads * 16; }
  ATTENTILE_DEVICE int first_row() const { return warp_row() + thread_ % kWarpThreads / kVectors; }
  ATTENTILE_DEVICE int vector() const { return thread_ % kVectors; }

  // Calls visit(row, offset in shared memory, address in the tensor).
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_vector(const VectorRows& tensor, const RowSpan& span,
                                        Visit visit) const {
    uint4* const address = tensor.at(span, first_row()) + vector();
    const int first = tile_.offset_of(side_, first_row(), vector());
#pragma unroll
    for (int row = 0; row < 16; row += kPassRows) {
      visit(first_row() + row, (first ^ row % 8 * 16) + row * kPanelRowBytes,
            address + uint64_t{tensor.row_stride} * static_cast<uint32_t>(row));
    }
  }

  Pairs<kFeatures, kRows> tile_;
  int side_;
  unsigned thread_;
};

enum KeySide { kKeys, kValues };

// For a warpgroup: starts to copy 64 keys from `first` on. Those out of sight become zeros.
template <int kFeatures, int kRows>
ATTENTILE_DEVICE void load_keys(Pairs<kFeatures, kRows> target, int target_row,
                                const Inputs& inputs, const Task& task, const Sequence& sequence,
                                int first, Range<int> in_sight) {
  const auto load = [&](KeySide side, const VectorRows& tensor, Divisor heads) {
    const int head = heads.divide(inputs.heads_of(task).begin).quotient;
    WarpRows(target, side, target_row)
        .load(tensor, sequence.key_rows(head, first),
              {in_sight.begin - first, in_sight.end - first});
  };
  load(kKeys, inputs.k, inputs.heads_per_key_head);
  load(kValues, inputs.v, inputs.heads_per_value_head);
}

}  // namespace attentile::cuda::hopper::short_rows
