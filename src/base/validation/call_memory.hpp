// The memory that one call reads and writes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/validation/argument.hpp"

namespace attentile {

enum class Access : uint8_t { read, write };

class CallMemory {
 public:
  // Takes an argument that has passed check_view(), and checks that it does not overlap itself if
  // it is written. Its view must outlive this object.
  void add(const Argument& argument, Access access);

  // The checks that depend on where the tensors lie, which a call that only plans leaves out: no
  // pointer is null, and nothing written, the workspace included, overlaps anything else.
  void check_addresses(void* workspace, int64_t workspace_bytes) const;

 private:
  static constexpr size_t kCapacity = 34;

  struct Entry {
    Argument argument;
    Access access = Access::read;
  };

  size_t count_ = 0;
  std::array<Entry, kCapacity> entries_;
};

}  // namespace attentile
