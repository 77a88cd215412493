// The tensors that one call reads and writes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/validation/argument.hpp"

namespace attentile {

enum class Access : uint8_t { read, write };

// How a pass uses one tensor. With no view, it ignores it.
struct TensorUse {
  const attentile_tensor* view = nullptr;
  int inner_axes = 0;  // as layout_of() takes them
  Access access = Access::read;
};

class CallMemory {
 public:
  static constexpr size_t kCapacity = 34;

  // Checks a tensor's view, and that it is on the device of the first, and then adds it. Returns an
  // argument that lasts as long as this object, and is absent if the view is, or is null.
  Argument take(const char* name, const attentile_tensor* view, Access access = Access::read);

  // The same for a tensor that must be there.
  Argument take_required(const char* name, const attentile_tensor* view,
                         Access access = Access::read);

  // Adds a copy of an argument that has passed check_view(), and checks that it does not overlap
  // itself if it is written.
  Argument add(const Argument& argument, Access access);

  // The tensor whose device is the call's.
  Argument first() const { return count_ > 0 ? entries_[0].argument() : Argument(); }

  // The checks that depend on where the tensors lie, which a call that only plans leaves out: no
  // pointer is null, and nothing written, the workspace included, overlaps anything else.
  void check_addresses(void* workspace, int64_t workspace_bytes) const;

 private:
  struct Entry {
    const char* name;
    Access access;
    attentile_tensor view;

    Argument argument() const { return {name, &view}; }
  };

  size_t count_ = 0;
  std::array<Entry, kCapacity> entries_;
};

}  // namespace attentile
