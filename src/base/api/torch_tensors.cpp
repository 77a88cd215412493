// Lets the Python package repeat a call without reading each tensor's attributes in Python, which
// would take longer than all the rest. It links neither Python nor PyTorch: the package passes the
// functions that it needs. The public header does not declare it.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attentile/attentile.h"

namespace {

// DLTensor, as version 1 of DLPack fixes it.
struct ExportedTensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

// These two are declared again in _native/pattern.py.
struct Slot {
  int32_t offset;        // of the attentile_tensor in the block; negative if there must be none
  int32_t growing_axis;  // whose size may differ from the block's; negative if none may
};

struct Pattern {
  void* (*tuple_item)(void* tuple, ptrdiff_t index);
  int (*export_tensor)(void* tensor, ExportedTensor* exported);
  int32_t (*storage_bytes)(void* handle, int64_t* bytes);
  int32_t (*storage_offset)(void* handle, int64_t* elements);
  int64_t handle_offset;  // within a tensor's Python object
  const void* none;
  int32_t device_type;  // DLPack's
  int32_t device_index;
  int64_t count;
  int64_t fixed_strides;  // so many of the first tensors must keep their strides
  const Slot* slots;
};

attentile_dtype dtype_of(const ExportedTensor& tensor) {
  enum Code : uint8_t { kInteger = 0, kFloat = 2, kBFloat = 4, kBool = 6 };
  const auto is = [&](Code code, int bits) {
    return tensor.type_code == code && tensor.type_bits == bits && tensor.type_lanes == 1;
  };
  if (is(kBFloat, 16)) return ATTENTILE_BFLOAT16;
  if (is(kFloat, 16)) return ATTENTILE_FLOAT16;
  if (is(kFloat, 32)) return ATTENTILE_FLOAT32;
  if (is(kFloat, 64)) return ATTENTILE_FLOAT64;
  if (is(kInteger, 32)) return ATTENTILE_INT32;
  if (is(kInteger, 64)) return ATTENTILE_INT64;
  return is(kBool, 8) ? ATTENTILE_BOOL : ATTENTILE_ABSENT;
}

bool is_like(const ExportedTensor& tensor, const attentile_tensor& view, const Pattern& pattern,
             int growing_axis) {
  if (tensor.device_type != pattern.device_type ||
      (pattern.device_index >= 0 && tensor.device_index != pattern.device_index) ||
      dtype_of(tensor) != view.dtype || tensor.rank != view.rank ||
      (tensor.rank > 0 && tensor.strides == nullptr)) {
    return false;
  }
  for (int axis = 0; axis < view.rank; ++axis) {
    if (axis != growing_axis && tensor.shape[axis] != view.shape[axis]) return false;
  }
  return true;
}

// PyTorch lets a storage be freed or shrunk under its tensors, whose strides are never negative.
bool lies_in_storage(void* object, const ExportedTensor& tensor, const Pattern& pattern) {
  void* const handle = static_cast<std::byte*>(object) + pattern.handle_offset;
  int64_t bytes = 0;
  int64_t last = 0;
  if (pattern.storage_bytes(handle, &bytes) != 0 || pattern.storage_offset(handle, &last) != 0) {
    return false;
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return (last + 1) * (tensor.type_bits / 8) <= bytes;
}

}  // namespace

// If a tuple of tensors is like those that the block describes, writes them into it and returns 1.
// The caller holds the GIL.
extern "C" ATTENTILE_API int attentile_torch_fill_block(void* tensors, const void* of_pattern,
                                                        void* block) {
  const Pattern& pattern = *static_cast<const Pattern*>(of_pattern);
  for (int64_t index = 0; index < pattern.count; ++index) {
    const Slot slot = pattern.slots[index];
    void* const item = pattern.tuple_item(tensors, index);
    if (item == nullptr || (item == pattern.none) != (slot.offset < 0)) return 0;
    if (slot.offset < 0) continue;

    auto& view = *reinterpret_cast<attentile_tensor*>(static_cast<std::byte*>(block) + slot.offset);
    ExportedTensor tensor{};
    if (pattern.export_tensor(item, &tensor) != 0 ||
        !is_like(tensor, view, pattern, slot.growing_axis) ||
        !lies_in_storage(item, tensor, pattern) ||
        (index < pattern.fixed_strides &&
         !std::equal(view.strides, view.strides + view.rank, tensor.strides))) {
      return 0;
    }
    view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
    std::copy_n(tensor.shape, view.rank, view.shape);
    std::copy_n(tensor.strides, view.rank, view.strides);
  }
  return 1;
}
