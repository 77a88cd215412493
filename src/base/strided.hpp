// Tensors as one GPU launch sees them: [item, head, row, column], with strides in elements.
#pragma once

#include <cstdint>

#include "base/element_type.hpp"
#include "base/host_device.hpp"

namespace attentile {

struct RowStrides {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t row = 0;

  ATTENTILE_HOST_DEVICE int64_t offset(int item, int at_head, int at_row) const {
    return item * batch + at_head * head + at_row * row;
  }
};

// Some rows of one head. `count` may be negative, or more than a tile holds.
struct RowSpan {
  int item;
  int head;
  int first;
  int count;
};

// In all of these, `data` is null if the tensor is absent.
template <typename T>
struct Strided {
  T* data = nullptr;
  RowStrides strides;
  int64_t column = 0;

  ATTENTILE_HOST_DEVICE bool present() const { return data != nullptr; }
  ATTENTILE_HOST_DEVICE T& at(int item, int head, int row, int at_column = 0) const {
    return data[strides.offset(item, head, row) + at_column * column];
  }
};

// Numbers whose type is known only at run time.
struct Numbers {
  void* data = nullptr;
  RowStrides strides;
  int64_t column = 0;
  ElementType type = ElementType::absent;

  ATTENTILE_HOST_DEVICE bool present() const { return data != nullptr; }
  ATTENTILE_HOST_DEVICE int64_t offset(int item, int head, int row, int at_column = 0) const {
    return strides.offset(item, head, row) + at_column * column;
  }
};

// A tensor whose rows are whole, aligned vectors of 16 bytes.
struct GlobalRows {
  void* data = nullptr;
  RowStrides strides;
  int columns = 0;

  ATTENTILE_HOST_DEVICE bool present() const { return data != nullptr; }
  template <typename Element>
  ATTENTILE_HOST_DEVICE Element* row(int item, int head, int at_row) const {
    return static_cast<Element*>(data) + strides.offset(item, head, at_row);
  }
};

}  // namespace attentile
