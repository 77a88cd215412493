// Writes a tile's rows to global memory.
#pragma once

#include <cstdint>

#include "attention/gpu/alarm.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "base/strided.hpp"

namespace attentile::cuda {

// Swaps `high` of the lane without the bit for `low` of the lane with it.
ATTENTILE_DEVICE void exchange(uint32_t& low, uint32_t& high, unsigned thread, int lane_bit) {
  const bool has_bit = (thread & lane_bit) != 0;
  const uint32_t received = __shfl_xor_sync(kWholeWarp, has_bit ? low : high, lane_bit);
  low = has_bit ? received : low;
  high = has_bit ? high : received;
}

// Stores factors[r] times each of the first `count` rows, from `first_column` on, where
// place_of(row) says that the row begins. In 16 bits the four threads of a row trade words first,
// so that each writes 16 bytes at a time. In float32 they fill a sector of 32 bytes as they are.
template <typename Element, int kColumns, typename PlaceOf>
ATTENTILE_DEVICE void scatter_rows(const ResultRows& target, int count, PlaceOf place_of,
                                   const Accumulator<kColumns>& source,
                                   const float (&factors)[kThreadRows], int first_column = 0) {
  constexpr int kThreadColumns = sizeof(Element) == 2 ? 8 : 2;
  static_assert(kColumns % (4 * kThreadColumns) == 0);
  // Read anew, or its bits would be kept in registers all through a persistent kernel.
  const unsigned thread = fresh_thread_index();
  const int own_column = first_column + thread % 4 * kThreadColumns;
  FiniteCheck<Element> check;
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    Element* const row = place_of(thread_row(r)) + own_column;
    const int columns_left = thread_row(r) < count ? target.columns - own_column : 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += 4 * kThreadColumns) {
      const auto value = [&](int offset) { return source.at(r, column + offset) * factors[r]; };
      if constexpr (sizeof(Element) == 2) {
        const auto word = [&](int offset) {
          return pack_pair<Element>(value(offset), value(offset + 1));
        };
        uint4 vector{word(0), word(8), word(16), word(24)};
        exchange(vector.x, vector.y, thread, 1);
        exchange(vector.z, vector.w, thread, 1);
        exchange(vector.x, vector.z, thread, 2);
        exchange(vector.y, vector.w, thread, 2);
        if (column >= columns_left) continue;
        *reinterpret_cast<uint4*>(row + column) = vector;
        check.add(vector.x, vector.y, vector.z, vector.w);
      } else {
        const float2 pair{value(0), value(1)};
        if (column >= columns_left) continue;
        *reinterpret_cast<float2*>(row + column) = pair;
        check.add(__float_as_uint(pair.x), __float_as_uint(pair.y));
      }
    }
  }
  if (check.failed()) raise_alarm(target.alarm);
}

// The same for neighbouring rows of one head.
template <typename Element, int kColumns>
ATTENTILE_DEVICE void store_rows(const ResultRows& target, const RowSpan& rows,
                                 const Accumulator<kColumns>& source,
                                 const float (&factors)[kThreadRows], int first_column = 0) {
  scatter_rows<Element>(
      target, rows.count,
      [&](int row) { return target.row<Element>(rows.item, rows.head, rows.first + row); }, source,
      factors, first_column);
}

// For results that leave by way of shared memory.
template <typename Element, int kColumns>
ATTENTILE_DEVICE void check_rows(const ResultRows& target, const RowSpan& rows,
                                 const Fragments<Element, kColumns>& source) {
  FiniteCheck<Element> checks[kThreadRows];
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) checks[i % kThreadRows].add(source.words[i]);
  const int rows_left = rows.count - thread_row(0);
  if ((checks[0].failed() && rows_left > 0) || (checks[1].failed() && rows_left > 8))
    raise_alarm(target.alarm);
}

// For one warp, from a tile of 16-bit elements in shared memory.
template <int kRows, int kColumns>
ATTENTILE_DEVICE void store_rows(const GlobalRows& target, const RowSpan& rows,
                                 const SharedTile<kRows, kColumns>& source) {
  const auto* const bytes = reinterpret_cast<const unsigned char*>(&source);
#pragma unroll 1
  for (int row = lane_index() / 8; row < rows.count; row += kWarpThreads / 8) {
    auto* const vectors =
        reinterpret_cast<uint4*>(target.row<uint16_t>(rows.item, rows.head, rows.first + row));
#pragma unroll 1
    for (int vector = lane_index() % 8; vector * 8 < target.columns; vector += 8)
      vectors[vector] =
          *reinterpret_cast<const uint4*>(bytes + swizzled_offset(kRows, row, vector));
  }
}

// Zeroes rows whatever they hold: a factor of 0 would let NaN through.
template <int kColumns>
ATTENTILE_DEVICE void clear_rows(Accumulator<kColumns>& tile, bool first, bool second) {
  if (__any_sync(kWholeWarp, first || second)) {
    tile.for_each([&](float& value, int r, int) { value = (r == 0 ? first : second) ? 0 : value; });
  }
}

}  // namespace attentile::cuda
