// Brings rows from anywhere into shared memory. A lane looks each row's address up, and its warp
// then copies those rows, so a page of any size costs the same.
#pragma once

#include <cstdint>

#include "attention/decode/task.cuh"
#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda::decode {

// Eight neighbouring lanes copy one row of a panel. Between them they look up the four rows that
// they will copy of the keys, and then those of the values.
inline constexpr int kPanelThreads = kPanelRowBytes / 16;
inline constexpr int kRowsAtOnce = kWarpThreads / kPanelThreads;
inline constexpr int kFirstValueLane = kPanelThreads / 2;

ATTENTILE_DEVICE bool looks_up_values() { return lane_index() % kPanelThreads >= kFirstValueLane; }

// A tile in shared memory. Each warp loads an equal run of its rows.
struct SharedRows {
  int offset;
  int pitch;
  int count;

  ATTENTILE_DEVICE int of_each_warp() const { return count / DecodeTiles::kWarps; }

  ATTENTILE_DEVICE int row_to_look_up() const {
    const int row = lane_index() % kFirstValueLane * kRowsAtOnce + lane_index() / kPanelThreads;
    return own_warp() * of_each_warp() + (row & (of_each_warp() - 1));
  }

  // The address of this lane's first copy.
  ATTENTILE_DEVICE uint32_t corner() const {
    const unsigned row = own_warp() * of_each_warp() + lane_index() / kPanelThreads;
    return shared_address(shared_memory()) + offset + row / kBlockRows * kBlockRows * pitch +
           swizzled_offset(kBlockRows, row % kBlockRows, lane_index() % kPanelThreads);
  }
};

// What the lanes of a warp have looked up. The whole warp constructs it.
struct RowAddresses {
  const char* own;
  unsigned present;  // a bit for each of this lane's eight

  ATTENTILE_DEVICE RowAddresses(const char* address, bool wanted)
      : own(address),
        present(__ballot_sync(kWholeWarp, wanted) >> (lane_index() & -kPanelThreads)) {}
};

template <typename Element>
ATTENTILE_DEVICE Vector<Element> gather_vector(const char* first, int64_t stride,
                                               int present_bytes) {
  Vector<Element> vector;
#pragma unroll
  for (int i = 0; i < vector.kWidth; ++i) {
    const bool present = i * int{sizeof(Element)} < present_bytes;
    vector.elements[i] = present ? reinterpret_cast<const Element*>(first)[i * stride] : Element{};
  }
  return vector;
}

// Starts the copy of this warp's rows, whose addresses are in each eight lanes from `first_lane`
// on. Absent rows, and features that the source lacks, become zeros.
template <typename Tier, typename Element, int kUnrolling, typename Copy>
ATTENTILE_DEVICE void load_rows(const SharedRows& target, uint32_t corner,
                                const RowAddresses& addresses, int first_lane,
                                const RowSource& source, int features, Copy start_copy) {
  const int first_byte = lane_index() % kPanelThreads * 16;
  const int present_bytes = features * int{sizeof(Element)} - first_byte;
  // Calls copy(shared address, source row, byte of that row, whether the row has that byte).
  const auto for_each_vector = [&]<int kRows, int kPanels>(auto copy) {
#pragma unroll kRows
    for (int row = 0; row < target.of_each_warp(); row += kRowsAtOnce) {
      const int lane = first_lane + row / kRowsAtOnce;
      const auto from =
          __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(addresses.own), lane, kPanelThreads);
      const bool present = (addresses.present >> lane & 1) != 0;
#pragma unroll kPanels
      for (int byte = 0; byte < target.pitch; byte += kPanelRowBytes) {
        copy((corner ^ (row & 7) * 16) + row * kPanelRowBytes + byte * kBlockRows,
             reinterpret_cast<const char*>(from), first_byte + byte,
             present && byte < present_bytes);
      }
    }
  };
  if (Tier::kFixed || source.in_vectors) [[likely]] {
    for_each_vector.template operator()<kUnrolling, Tier::kFixed ? 4 : 2>(
        [&](uint32_t to, const char* row, int byte, bool present) {
          start_copy(to, row + byte, present);
        });
  } else if constexpr (sizeof(Element) == 4) {
    for_each_vector.template operator()<1, 1>(
        [&](uint32_t to, const char* row, int byte, bool present) {
#pragma unroll
          for (int word = 0; word < 16; word += 4) {
            copy_word(to + word, row + (byte + word) * source.column,
                      present && byte + word < features * 4);
          }
        });
  } else {
    for_each_vector.template operator()<1, 1>(
        [&](uint32_t to, const char* row, int byte, bool present) {
          char* const memory = shared_memory();
          *reinterpret_cast<Vector<Element>*>(memory + (to - shared_address(memory))) =
              gather_vector<Element>(row + byte * source.column, source.column,
                                     present ? features * int{sizeof(Element)} - byte : 0);
        });
  }
}

// Copies one tile of keys and values after another. A page is asked for a tile early, so that the
// copies never wait for the page table. A contiguous cache counts as one page for each sequence.
template <typename Tier>
class KeyLoader {
  using Stored = Tier::Stored;

 public:
  ATTENTILE_DEVICE KeyLoader(const Parameters& call, const DecodeTiles& tiles, const Task& task,
                             Range<int> keys)
      : call_(call), tiles_(tiles), task_(task), tile_(keys), page_(call.paged ? 0 : task.item) {
    table_ = call.cache.page_table + task.item * call.cache.table_item_stride;
    own_key_ = Tier::kept(key_rows().row_to_look_up());
    look_up();
    corner_ = Tier::kept(key_rows().corner());
    const auto head_of = [&](const RowSource& source) {
      const int head = source.heads_served.divide(task.first_head).quotient;
      return source.data + head * source.strides.head;
    };
    const int64_t column_bytes = call.v.column * int{sizeof(Stored)};
    const bool values = looks_up_values();
    head_ = values ? head_of(call.v) + task.first_column * column_bytes - Tier::kFirstValueByte
                   : head_of(call.k);
    page_bytes_ = Tier::kept(values ? call.v.strides.batch : call.k.strides.batch);
    row_bytes_ = Tier::kept(values ? call.v.strides.row : call.k.strides.row);
  }

  // Into the stage at this offset. It does nothing after the last tile.
  ATTENTILE_DEVICE void start_tile(int stage) {
    if (tile_.empty()) [[unlikely]]
      return;
    const bool exists = page_ < call_.pages;
    missed_a_page_ |= exists ? 0 : 1;
    const RowAddresses addresses(head_ + page_ * page_bytes_ + row_ * row_bytes_,
                                 wanted() && exists);
    tile_.begin += tiles_.keys;
    look_up();
    if constexpr (Tier::kPaired) {  // the other copies would have the L2 cache fetch 128 bytes
      load<4>(stage, addresses, [](uint32_t to, const char* from, bool present) {
        copy_prefix(to, from, present ? 16 : 0);
      });
    } else if constexpr (Tier::kFixed) {
      load<4>(stage, addresses, StreamingCopy(call_.evicts_first));
    } else {
      load<2>(stage, addresses, copy_vector);
    }
  }

  ATTENTILE_DEVICE bool missed_a_page() const { return missed_a_page_ != 0; }

 private:
  ATTENTILE_DEVICE SharedRows key_rows() const { return {0, tiles_.key_pitch, tiles_.keys}; }

  template <int kUnrolling, typename Copy>
  ATTENTILE_DEVICE void load(int stage, const RowAddresses& addresses, Copy copy) const {
    const SharedRows keys = key_rows();
    const uint32_t corner = Tier::kFixed ? unhoisted(corner_ + stage) : corner_ + stage;
    if constexpr (Tier::kPaired) {
      const bool values = looks_up_values();
      return load_rows<Tier, Stored, kUnrolling>(
          keys, corner, addresses, values ? kFirstValueLane : 0, call_.k,
          values ? Tier::kFirstValueByte + call_.v.features : call_.k.features, copy);
    }
    load_rows<Tier, Stored, kUnrolling>(keys, corner, addresses, 0, call_.k, call_.k.features,
                                        copy);
    if (tiles_.value_pitch == 0) return;
    const int key_bytes = keys.count * keys.pitch;
    const SharedRows values{stage + key_bytes, tiles_.value_pitch, tiles_.keys};
    load_rows<Tier, Stored, kUnrolling>(values, Tier::kFixed ? corner + key_bytes : values.corner(),
                                        addresses, kFirstValueLane, call_.v,
                                        call_.v.features - task_.first_column, copy);
  }

  ATTENTILE_DEVICE bool wanted() const { return tile_.begin + own_key_ < tile_.end; }

  // A key that is not wanted keeps the page before it.
  ATTENTILE_DEVICE void look_up() {
    const auto [entry, row] = call_.page_size.divide(tile_.begin + own_key_);
    const int32_t* const address =
        table_ + static_cast<unsigned>(entry) * call_.cache.table_page_stride;
    row_ = row;
    if (call_.paged && wanted()) page_ = *address;
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  const Task& task_;
  Range<int> tile_;  // from the next tile's first key to the end of all
  int own_key_;      // within a tile
  uint32_t corner_;
  const int32_t* table_;
  const char* head_;
  int64_t page_bytes_;
  int64_t row_bytes_;
  unsigned page_;
  unsigned row_;
  int missed_a_page_ = 0;
};

}  // namespace attentile::cuda::decode
