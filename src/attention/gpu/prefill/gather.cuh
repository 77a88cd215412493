// Gathers rows from anywhere into a swizzled tile. Each lane knows where one row lies, and the
// warp copies those rows with cp.async, so pages of any size cost the same.
#pragma once

#include "attention/gpu/alarm.cuh"
#include "attention/gpu/prefill/work.cuh"
#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/float8.cuh"
#include "base/swizzle.hpp"

namespace attentile::cuda::prefill {

// One warp's quarter of a tile of 16-bit elements. Every method is for the whole warp. Columns past
// the source's features become zeros.
template <int kRows, int kColumns>
class TileQuarter {
 public:
  static constexpr int kWarpRows = kRows / kGroupWarps;
  static_assert(kWarpRows % 8 == 0 && kWarpRows <= kWarpThreads);

  // The one whose number in the source this lane must bring.
  static ATTENTILE_DEVICE int own_row() {
    return first_row() + fresh_thread_index() % kWarpThreads % kWarpRows;
  }

  ATTENTILE_DEVICE explicit TileQuarter(void* tile) : tile_(static_cast<unsigned char*>(tile)) {}

  // The numbers are those of the lanes from `first_lane` on.
  ATTENTILE_DEVICE void start(const NumberedRows& source, uint32_t own, int first_lane = 0) const {
    start_copies<2>(source, own, first_lane);
  }

  // Each 16 numbers land where the first eight of them belong, until widen() converts them.
  ATTENTILE_DEVICE void start_float8(const NumberedRows& source, uint32_t own,
                                     int first_lane) const {
    start_copies<1>(source, own, first_lane);
  }

  // A thread touches only what it copied itself, so it need not wait for the others' copies.
  template <typename Element>
  ATTENTILE_DEVICE void widen() const {
    unsigned offset = own_offset<1>();
    uint4 next = vector_at(offset);
#pragma unroll 1
    for (int row = 8; row <= kWarpRows; row += 8, offset += 8 * kPanelRowBytes) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint4 stored = next;
        if (panel + 1 < kPanels) {
          next = vector_at(offset + (panel + 1) * kPanelBytes);
        } else if (row < kWarpRows) {
          next = vector_at(offset + 8 * kPanelRowBytes);
        }
        vector_at(offset + panel * kPanelBytes) = widened<Element>(stored.x, stored.y);
        vector_at((offset ^ 16) + panel * kPanelBytes) = widened<Element>(stored.z, stored.w);
      }
    }
  }

 private:
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  static ATTENTILE_DEVICE int first_row() {
    return fresh_thread_index() / kWarpThreads * kWarpRows;
  }

  // That copy one row of a panel, whose stored numbers have kBytes each.
  template <int kBytes>
  static constexpr int kRowLanes = kPanelColumns* kBytes / 16;

  template <int kBytes>
  static ATTENTILE_DEVICE unsigned own_offset() {
    const unsigned lane = fresh_thread_index() % kWarpThreads;
    const unsigned row = lane / kRowLanes<kBytes>;
    const unsigned vector = lane % kRowLanes<kBytes> * (2 / kBytes);
    return (first_row() + row) * kPanelRowBytes + (vector ^ row) * 16;
  }

  template <int kBytes>
  ATTENTILE_DEVICE void start_copies(const NumberedRows& source, uint32_t own,
                                     int first_lane) const {
    constexpr int kLanes = kRowLanes<kBytes>;
    constexpr int kRowsAtOnce = kWarpThreads / kLanes;
    const unsigned lane = fresh_thread_index() % kWarpThreads;
    // Shuffles queue behind copies, so all of them go first.
    uint32_t numbers[kWarpRows / kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kRowsAtOnce)
      numbers[row / kRowsAtOnce] = __shfl_sync(kWholeWarp, own, first_lane + row + lane / kLanes);
    const uint32_t target = shared_address(tile_) + own_offset<kBytes>();
    const char* const first = source.data + lane % kLanes * 16;
    const int bytes_left = source.features * kBytes - static_cast<int>(lane % kLanes * 16);
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kRowsAtOnce) {
      const char* const from = first + uint64_t{numbers[row / kRowsAtOnce]} * source.unit;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int byte = panel * kPanelColumns * kBytes;
        copy_vector((target ^ row % 8 * 16) + row * kPanelRowBytes + panel * kPanelBytes,
                    from + byte, byte < bytes_left);
      }
    }
  }

  ATTENTILE_DEVICE uint4& vector_at(unsigned offset) const {
    return *reinterpret_cast<uint4*>(tile_ + offset);
  }

  template <typename Element>
  static ATTENTILE_DEVICE uint4 widened(uint32_t first, uint32_t second) {
    const uint2 low = widen_float8<Element>(first);
    const uint2 high = widen_float8<Element>(second);
    return {low.x, low.y, high.x, high.y};
  }

  unsigned char* tile_;
};

// Starts the copy of a tile of queries, from the work's row `first_row` on.
template <int kRows, int kColumns>
ATTENTILE_DEVICE void gather_queries(void* tile, const Call& call, const Work& work,
                                     int first_row) {
  using Quarter = TileQuarter<kRows, kColumns>;
  const Work::Place place = work.place(call, first_row + Quarter::own_row());
  Quarter(tile).start(call.q, work.query_number(call, place));
}

// Where this lane's key lies, in a run of kTiles tiles. Making one starts the read of the page
// table, so it should be made well before it is used. The work's last key stands in for those after
// it, which are masked. If it has none, any will do, since the rows are then cleared.
template <int kKeys, int kTiles = 1>
class OwnKey {
  static constexpr int kWarpRows = TileQuarter<kKeys, kPanelColumns>::kWarpRows;

 public:
  ATTENTILE_DEVICE OwnKey(const Call& call, const Work& work, int first_key) {
    first_key += fresh_thread_index() / kWarpRows % kTiles * kKeys;
    const int key =
        smaller(first_key + TileQuarter<kKeys, kPanelColumns>::own_row(), work.keys.end - 1);
    const auto [entry, row] = call.page_size.divide(larger(key, 0));
    row_ = row;
    outer_ = call.cache.paged() ? 0 : work.item;
    if (call.cache.paged() && key >= 0) outer_ = call.cache.page(work.item, entry);
  }

  // A page that does not exist spoils the sequence, and the first page is read in its place.
  ATTENTILE_DEVICE void check(const Call& call, const Work& work) {
    if (static_cast<uint32_t>(outer_) < call.outer_count) [[likely]]
      return;
    call.list.entries[work.listed].spoiled = 1;
    raise_alarm(call.out.alarm);
    outer_ = 0;
  }

  // Starts the copy of the run's `index`-th tile of keys or values.
  template <int kColumns>
  ATTENTILE_DEVICE void gather(void* tile, const NumberedRows& source, int head, bool float8,
                               int index = 0) const {
    const TileQuarter<kKeys, kColumns> quarter(tile);
    const uint32_t own = source.number(outer_, head, row_);
    float8 ? quarter.start_float8(source, own, index * kWarpRows)
           : quarter.start(source, own, index * kWarpRows);
  }

 private:
  int outer_;
  int row_;
};

}  // namespace attentile::cuda::prefill
