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
                                 call.lists.block_queries.divide(owner.query).quotient)),
        mask_row_(call.mask.strides.offset(owner.item, owner.first_head, owner.query)),
        first_key_(call.k.data + call.k.strides.offset(owner.item, owner.key_head, 0)),
        visible_(call.geometry.keys_of(owner.item, owner.first_head, owner.query)) {}

  // For a whole warp: the positions that are left without the last entries, as far as those are
  // void or lie outside the query's range of keys.
  ATTENTILE_DEVICE int length() const {
    const int entries = call_.lists.wide ? used_entries<true>() : used_entries<false>();
    return entries * call_.lists.block_keys.value();
  }

  // Hidden or not.
  ATTENTILE_DEVICE int named_key(int position, int end) const {
    return position < end ? call_.lists.key_at(list_, position) : Lists::kVoid;
  }

  // A key that the query sees, kVoid or kPastTheEnd.
  ATTENTILE_DEVICE int key_at(int position, int end) const {
    const int key = named_key(position, end);
    if (key < 0) return key;
    const auto& mask = call_.mask;
    const bool seen = visible_.begin <= key && key < visible_.end &&
                      (!mask.present() || mask.data[mask_row_ + key * mask.column] != 0);
    return seen ? key : Lists::kVoid;
  }

  // Null unless it is a key.
  ATTENTILE_DEVICE const char* address(int key) const {
    return key < 0 ? nullptr : first_key_ + key * call_.k.strides.row;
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
  Range<int> visible_;
};

}  // namespace attentile::cuda::hopper::latent
