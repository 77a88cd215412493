// What the CSR kernels share: the writing of rows, and sums in a fixed order.
#pragma once

#include <climits>
#include <cstdint>

#include "base/cuda/ptx/opaque.cuh"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "csr/gpu/launches.hpp"

namespace attentile::cuda::csr_kernels {

using csr::Range;  // rather than the template of that name

inline constexpr int kThreads = kLoopThreads;
inline constexpr int kWarps = kThreads / kWarpThreads;
inline constexpr float kNan = NAN;

// The column of a lane that has no entry. No matrix is that wide.
inline constexpr int kNoColumn = INT_MAX;

ATTENTILE_DEVICE float value_at(const Array& values, int64_t index) {
  return read_number({values.data, {}, 0, values.type}, index * values.stride);
}

ATTENTILE_DEVICE void set_value(const Array& values, int64_t index, float value) {
  write_number({values.data, {}, 0, values.type}, index * values.stride, value);
}

ATTENTILE_DEVICE void set_entry(const Sparse& out, int64_t entry, int column, float value) {
  out.columns.at<int32_t>(entry) = column;
  set_value(out.values, entry, value);
}

// Calls write(put), where put(place, column, value, wanted) stores an entry of one row of `out`,
// unless it is past the row's room. Types and strides are tested once for the row.
template <typename Write>
ATTENTILE_DEVICE void write_row(const Sparse& out, Range room, Write write) {
  const auto size = static_cast<unsigned>(smaller<int64_t>(room.size(), INT_MAX));
  if (out.columns.stride != 1 || out.values.stride != 1) {
    return write([&](unsigned place, int column, float value, bool wanted) {
      if (wanted && place < size) set_entry(out, room.begin + place, column, value);
    });
  }
  with_number_type(out.values.type, [&]<typename Element>() {
    int32_t* const columns = held(static_cast<int32_t*>(out.columns.data) + room.begin);
    Element* const values = held(static_cast<Element*>(out.values.data) + room.begin);
    write([&](unsigned place, int column, float value, bool wanted) {
      if (wanted & (place < size)) {
        columns[place] = column;
        values[place] = Element(value);
      }
    });
  });
}

// How many of the lanes in `mask` come before this one, and the same with this one included.
ATTENTILE_DEVICE int lanes_before(unsigned mask) {
  return __popc(mask & ((1U << lane_index()) - 1));
}
ATTENTILE_DEVICE int lanes_up_to(unsigned mask) { return __popc(mask << (31 - lane_index())); }

// Whether this lane's column fails to be above the previous lane's.
ATTENTILE_DEVICE bool breaks_order(int column) {
  const int previous = __shfl_up_sync(kWholeWarp, column, 1);
  return (lane_index() > 0) & (column != kNoColumn) & (column <= previous);
}

// Lanes whose columns increase cannot clash, so they add at once, and such runs take turns. That
// makes float sums in shared memory deterministic, and faster than atomic ones.
template <typename Add>
ATTENTILE_DEVICE void add_in_turns(int column, bool present, Add add) {
  const unsigned breaks = __ballot_sync(kWholeWarp, breaks_order(column));
  const int own_turn = present ? lanes_up_to(breaks) : -1;
#pragma unroll 1
  for (int turn = 0; turn <= __popc(breaks); ++turn) {
    if (turn == own_turn) add();
    __syncwarp();
  }
}

// Ends a row of a sparse result, in `threads` threads that have synchronised since they wrote it.
// If its offsets are not the counting call's, the row is NaN.
ATTENTILE_DEVICE void finish_row(const Sparse& out, int64_t row, int64_t found, bool counts,
                                 int thread, int threads) {
  if (counts) {
    if (thread == 0) out.row_offsets.at<int64_t>(row) = found;
    return;
  }
  const Range room = out.row(row);
  if (found == room.size()) return;
  for (int64_t entry = room.begin + thread; entry < room.end; entry += threads) {
    set_entry(out, entry, 0, kNan);
  }
}

// For a grid whose inputs had a fault.
ATTENTILE_DEVICE void spoil_entries(const Sparse& out) {
  for_each_thread_task(out.capacity, [&](int64_t entry) { set_entry(out, entry, 0, kNan); });
}

}  // namespace attentile::cuda::csr_kernels
