// Brings rows from anywhere into shared memory. A lane looks each row's address up, and its warp
// then copies those rows, so a page of any size costs the same.
#pragma once

#include <cstdint>

#include "attention/decode/task.cuh"
#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda::decode {

// Each warp loads an equal run of a tile's rows.
struct SharedRows {
  char* data;
  int pitch;
  int count;

  ATTENTILE_DEVICE int of_each_warp() const { return count / DecodeTiles::kWarps; }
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

// Starts the copy of this warp's rows, whose addresses are in the lanes from `first_lane` on. Null
// rows, and features that the source lacks, become zeros.
template <typename Tier, typename Element, int kUnrolling, typename Copy>
ATTENTILE_DEVICE void load_rows(const SharedRows& target, const char* address, int first_lane,
                                const RowSource& source, int features, Copy start_copy) {
  constexpr int kPanelThreads = kPanelRowBytes / 16;
  constexpr int kRowsAtOnce = kWarpThreads / kPanelThreads;
  const int first_byte = lane_index() % kPanelThreads * 16;
  const unsigned own_row = own_warp() * target.of_each_warp() + lane_index() / kPanelThreads;
  const uint32_t corner =
      unhoisted(shared_address(target.data) + own_row / kBlockRows * kBlockRows * target.pitch +
                swizzled_offset(kBlockRows, own_row % kBlockRows, first_byte / 16));
  // Calls copy(shared address, source row, byte of that row, whether the row has that byte).
  const auto for_each_vector = [&]<int kRows, int kPanels>(auto copy) {
#pragma unroll kRows
    for (int row = 0; row < target.of_each_warp(); row += kRowsAtOnce) {
      const auto from = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(address),
                                    first_lane + row + lane_index() / kPanelThreads);
      const int present_bytes = from == 0 ? 0 : features * int{sizeof(Element)} - first_byte;
#pragma unroll kPanels
      for (int byte = 0; byte < target.pitch; byte += kPanelRowBytes) {
        copy((corner ^ (row & 7) * 16) + row * kPanelRowBytes + byte * kBlockRows,
             reinterpret_cast<const char*>(from), first_byte + byte, byte < present_bytes);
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
          *reinterpret_cast<Vector<Element>*>(target.data + (to - shared_address(target.data))) =
              gather_vector<Element>(row + byte * source.column, source.column,
                                     present ? features * int{sizeof(Element)} - byte : 0);
        });
  }
}

// Copies one tile of keys and values after another. The first half of a warp's lanes look up its
// keys, and the second its values. A page is asked for a tile early, so that the copies never wait
// for the page table.
template <typename Tier>
class KeyLoader {
  using Stored = Tier::Stored;
  static constexpr int kHalfWarp = kWarpThreads / 2;

 public:
  ATTENTILE_DEVICE KeyLoader(const Parameters& call, const DecodeTiles& tiles, const Task& task,
                             Range<int> keys)
      : call_(call), tiles_(tiles), task_(task), tile_(keys) {
    const int warp_keys = tiles.keys / DecodeTiles::kWarps;
    own_key_ = own_warp() * warp_keys + lane_index() % warp_keys;
    look_up();
    const auto head_of = [&](const RowSource& source) {
      const int head = source.heads_served.divide(task.first_head).quotient;
      return source.data + head * source.strides.head;
    };
    const int64_t column_bytes = call.v.column * int{sizeof(Stored)};
    const bool values = lane_index() >= kHalfWarp;
    head_ = values ? head_of(call.v) + task.first_column * column_bytes - Tier::kFirstValueByte
                   : head_of(call.k);
    outer_bytes_ = values ? call.v.strides.batch : call.k.strides.batch;
    row_bytes_ = values ? call.v.strides.row : call.k.strides.row;
  }

  // Does nothing after the last tile.
  ATTENTILE_DEVICE void start_tile(char* stage) {
    if (tile_.empty()) return;
    const bool missing = wanted() && call_.cache.paged() && !call_.cache.exists(outer_);
    missed_a_page_ |= missing;
    const char* const address =
        wanted() && !missing ? head_ + outer_ * outer_bytes_ + row_ * row_bytes_ : nullptr;
    tile_.begin += tiles_.keys;
    look_up();
    if constexpr (Tier::kFixed) {
      load<4>(stage, address, StreamingCopy(call_.evicts_first));
    } else {
      load<2>(stage, address, copy_vector);
    }
  }

  ATTENTILE_DEVICE bool missed_a_page() const { return missed_a_page_; }

 private:
  template <int kUnrolling, typename Copy>
  ATTENTILE_DEVICE void load(char* stage, const char* address, Copy copy) const {
    const SharedRows keys{stage, tiles_.key_pitch, tiles_.keys};
    if constexpr (Tier::kPaired) {
      const bool of_values = lane_index() * 16 % kPanelRowBytes >= Tier::kFirstValueByte;
      return load_rows<Tier, Stored, kUnrolling>(
          keys, address, of_values ? kHalfWarp : 0, call_.k,
          of_values ? Tier::kFirstValueByte + call_.v.features : call_.k.features, copy);
    }
    load_rows<Tier, Stored, kUnrolling>(keys, address, 0, call_.k, call_.k.features, copy);
    if (tiles_.value_pitch == 0) return;
    const SharedRows values{stage + keys.count * keys.pitch, tiles_.value_pitch, tiles_.keys};
    load_rows<Tier, Stored, kUnrolling>(values, address, kHalfWarp, call_.v,
                                        call_.v.features - task_.first_column, copy);
  }

  ATTENTILE_DEVICE bool wanted() const { return tile_.begin + own_key_ < tile_.end; }

  ATTENTILE_DEVICE void look_up() {
    outer_ = task_.item;
    row_ = tile_.begin + own_key_;
    if (!call_.cache.paged() || !wanted()) return;
    const auto [page, row] = call_.page_size.divide(row_);
    outer_ = call_.cache.page(task_.item, page);
    row_ = row;
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  const Task& task_;
  Range<int> tile_;  // from the next tile's first key to the end of all
  int own_key_;      // within a tile
  const char* head_;
  int64_t outer_bytes_;
  int64_t row_bytes_;
  int outer_;
  int row_;
  bool missed_a_page_ = false;
};

}  // namespace attentile::cuda::decode
