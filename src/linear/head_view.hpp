// Linear attention works on one head of one batch item at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/layout.hpp"

namespace attentile {

// Planning refuses a call with 2^31 heads or more in its batch, so their numbers divide in 32 bits.
struct HeadId {
  const BatchShape& batch;
  uint32_t item;
  uint32_t head;

  ATTENTILE_HOST_DEVICE HeadId(const BatchShape& shape, int64_t at_item, int64_t at_head)
      : batch(shape), item(static_cast<uint32_t>(at_item)), head(static_cast<uint32_t>(at_head)) {}
};

// Takes the lowest digit off a mixed-radix number.
ATTENTILE_HOST_DEVICE uint32_t next_digit(uint32_t& number, int64_t radix) {
  const uint32_t digit = number % static_cast<uint32_t>(radix);
  number /= static_cast<uint32_t>(radix);
  return digit;
}

// A tensor or a buffer of the workspace, as the heads of a sweep see it.
struct HeadView {
  std::byte* data = nullptr;
  Layout layout;
  int64_t part = 0;         // the stride between a head's segments, chunks or partial results
  int64_t group = 1;        // how many heads of the sweep share each of its own
  bool first_only = false;  // whether the other heads of a group must leave it alone

  ATTENTILE_HOST_DEVICE bool present() const { return layout.present(); }

  ATTENTILE_HOST_DEVICE bool serves(const HeadId& head_id) const {
    return present() && (!first_only || head_id.head % static_cast<uint32_t>(group) == 0);
  }

  // In elements.
  ATTENTILE_HOST_DEVICE int64_t offset(const HeadId& head_id, int64_t part_index = 0) const {
    int64_t sum = head_id.head / static_cast<uint32_t>(group) * layout.head + part_index * part;
    uint32_t item = head_id.item;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // a kernel has a dozen views, and most calls have one axis
#endif
    for (int axis = head_id.batch.axes - 1; axis > 0; --axis) {
      sum += next_digit(item, head_id.batch.sizes[axis]) * layout.batch[axis];
    }
    return sum + item * layout.batch[0];
  }

  // Null if the view does not serve the head.
  template <typename Element>
  ATTENTILE_HOST_DEVICE Element* find(const HeadId& head_id, int64_t part_index = 0) const {
    if (!serves(head_id)) return nullptr;
    return reinterpret_cast<Element*>(data) + offset(head_id, part_index);
  }

  // Of a tensor of int32 or int64 that has batch axes only.
  ATTENTILE_HOST_DEVICE int64_t integer(const HeadId& head_id) const {
    if (layout.type == ElementType::int32) return *find<const int32_t>(head_id);
    return *find<const int64_t>(head_id);
  }
};

}  // namespace attentile
