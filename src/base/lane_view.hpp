// Linear attention works on lanes: one head of one batch item each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/layout.hpp"

namespace attentile {

// Planning refuses a call with 2^31 lanes or more, so their numbers divide in 32 bits.
struct Lane {
  const BatchShape& batch;
  uint32_t item;
  uint32_t head;

  ATTENTILE_HOST_DEVICE Lane(const BatchShape& shape, int64_t at_item, int64_t at_head)
      : batch(shape), item(static_cast<uint32_t>(at_item)), head(static_cast<uint32_t>(at_head)) {}
};

// Takes the lowest digit off a mixed-radix number.
ATTENTILE_HOST_DEVICE uint32_t next_digit(uint32_t& number, int64_t radix) {
  const uint32_t digit = number % static_cast<uint32_t>(radix);
  number /= static_cast<uint32_t>(radix);
  return digit;
}

// A tensor or a buffer of the workspace, as lanes see it.
struct LaneView {
  std::byte* data = nullptr;
  Layout layout;
  int64_t part = 0;         // the stride between a lane's segments, chunks or partial results
  int64_t group = 1;        // how many lanes share each of its heads
  bool first_only = false;  // whether the other lanes of a group must leave it alone

  ATTENTILE_HOST_DEVICE bool present() const { return layout.present(); }

  ATTENTILE_HOST_DEVICE bool serves(const Lane& lane) const {
    return present() && (!first_only || lane.head % static_cast<uint32_t>(group) == 0);
  }

  // In elements.
  ATTENTILE_HOST_DEVICE int64_t offset(const Lane& lane, int64_t part_index = 0) const {
    int64_t sum = lane.head / static_cast<uint32_t>(group) * layout.head + part_index * part;
    uint32_t item = lane.item;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // a kernel has a dozen views, and most calls have one axis
#endif
    for (int axis = lane.batch.axes - 1; axis > 0; --axis) {
      sum += next_digit(item, lane.batch.sizes[axis]) * layout.batch[axis];
    }
    return sum + item * layout.batch[0];
  }

  // Null if the view does not serve the lane.
  template <typename Element>
  ATTENTILE_HOST_DEVICE Element* find(const Lane& lane, int64_t part_index = 0) const {
    if (!serves(lane)) return nullptr;
    return reinterpret_cast<Element*>(data) + offset(lane, part_index);
  }

  // Of a tensor of int32 or int64 that has batch axes only.
  ATTENTILE_HOST_DEVICE int64_t integer(const Lane& lane) const {
    if (layout.type == ElementType::int32) return *find<const int32_t>(lane);
    return *find<const int64_t>(lane);
  }
};

}  // namespace attentile
