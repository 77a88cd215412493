// The keys that one query lists.
#pragma once

#include <cstdint>

#include "attention/sparse/hopper/latent/parameters.hpp"
#include "base/cuda/ptx/cache.cuh"

namespace attentile::cuda::hopper::latent {

// A position counts the keys of the list's entries, so each entry has a block's worth of them.
class KeyList {
 public:
  using Lists = listed::Lists;

  ATTENTILE_DEVICE KeyList(const ListedKeys& call, const ListOwner& owner)
      : call_(call),
        list_(call.lists.list_of(owner.item, owner.first_head,
                                 call.lists.block_queries.divide(owner.query).quotient) -
              call.first_entry),
        mask_row_(call.mask.strides.offset(owner.item, owner.first_head, owner.query)),
        first_key_(call.k.data + call.k.strides.offset(owner.item, owner.key_head, 0)),
        first_value_(call.v.data + call.v.strides.offset(owner.item, owner.value_head, 0)),
        visible_(call.geometry.keys_of(owner.item, owner.first_head, owner.query)) {}

  // For a whole warp: the positions that are left without the last entries, as far as those are
  // void or lie outside the query's range of keys.
  ATTENTILE_DEVICE int length() const {
    const int entries = call_.lists.wide ? used_entries<true>() : used_entries<false>();
    return entries * call_.lists.block_keys.value();
  }

  // An entry as it was loaded: even widening it would wait for the load.
  struct Entry {
    int32_t low = -1;
    int32_t high = -1;  // of an int64
  };

  ATTENTILE_DEVICE Entry entry_at(int position, int end) const {
    const Lists& lists = call_.lists;
    const int64_t offset = list_ + lists.block_keys.divide(position).quotient * lists.column;
    const int32_t* const words = static_cast<const int32_t*>(lists.data) + (offset << lists.wide);
    Entry entry;
    if (position < end) entry.low = words[0];
    if (position < end && lists.wide) entry.high = words[1];
    return entry;
  }

  // A key, hidden or not, or else kVoid or kPastTheEnd.
  ATTENTILE_DEVICE int key_of(Entry entry, int position) const {
    const Lists& lists = call_.lists;
    const int32_t high = lists.wide ? entry.high : entry.low >> 31;
    if (high < 0) return Lists::kVoid;
    if (high > 0 || entry.low < 0 || entry.low >= lists.key_blocks) return Lists::kPastTheEnd;
    return entry.low * lists.block_keys.value() + lists.block_keys.divide(position).remainder;
  }

  ATTENTILE_DEVICE int within_range(int key) const {
    return key < 0 || visible_.covers(key, 1) ? key : Lists::kVoid;
  }

  // 0 if it is a key that the mask hides.
  ATTENTILE_DEVICE uint32_t mask_at(int key) const {
    const auto& mask = call_.mask;
    return key >= 0 && mask.present() ? mask.data[mask_row_ + key * mask.column] : 1;
  }

  ATTENTILE_DEVICE int unless_hidden(int key) const {
    key = within_range(key);
    return mask_at(key) != 0 ? key : Lists::kVoid;
  }

  // Null unless it is a key.
  ATTENTILE_DEVICE const char* address(int key) const {
    return key < 0 ? nullptr : first_key_ + key * call_.k.strides.row;
  }

  ATTENTILE_DEVICE const char* value_address(int key) const {
    return key < 0 ? nullptr : first_value_ + key * call_.v.strides.row;
  }

  // For a whole warp: brings the first entries into the L2 cache.
  ATTENTILE_DEVICE void prefetch() const {
    const Lists& lists = call_.lists;
    const int bytes = lists.wide ? sizeof(int64_t) : sizeof(int32_t);
#pragma unroll
    for (int i = 0; i < kPrefetchedLines; i += kWarpThreads) {
      const int entry = (i + lane_index()) * (lists.wide ? 16 : 32);
      prefetch_line(static_cast<const char*>(lists.data) + (list_ + entry * lists.column) * bytes,
                    entry < lists.entries);
    }
  }

 private:
  static constexpr int kPrefetchedLines = 128;

  // With the type known, a lane has many loads in flight.
  template <bool kWide>
  ATTENTILE_DEVICE int used_entries() const {
    constexpr int kLaneEntries = kWide ? 8 : 16;
    Lists lists = call_.lists;
    lists.wide = kWide;
    const Divisor& size = lists.block_keys;
    const Range<int> blocks{size.divide(visible_.begin).quotient,
                            visible_.empty() ? 0 : size.divide(visible_.end - 1).quotient + 1};
    int used = 0;
#pragma unroll 1
    for (int end = lists.entries; end > 0 && used == 0; end -= kLaneEntries * kWarpThreads) {
#pragma unroll
      for (int i = kLaneEntries - 1; i >= 0; --i) {
        const int entry = larger(end - 1 - i * kWarpThreads - lane_index(), 0);
        const int block = lists.block_at(list_, entry);
        if (block == Lists::kPastTheEnd || blocks.covers(block, 1)) used = entry + 1;
      }
      used = __reduce_max_sync(kWholeWarp, used);
    }
    return used;
  }

  const ListedKeys& call_;
  int64_t list_;
  int64_t mask_row_;
  const char* first_key_;
  const char* first_value_;
  Range<int> visible_;
};

}  // namespace attentile::cuda::hopper::latent
