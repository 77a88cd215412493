// Lays buffers out in the caller's workspace.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "base/failure.hpp"
#include "base/host_device.hpp"

namespace attentile {

// Back ends get a workspace aligned to this, and so is every buffer in it.
inline constexpr int64_t kWorkspaceAlignment = 256;

class WorkspaceLayout {
 public:
  // Adds a buffer whose size in bytes is the product of `factors`, and returns its offset.
  int64_t reserve(std::initializer_list<int64_t> factors) {
    constexpr int64_t kLimit = int64_t{1} << 60;
    int64_t size = 1;
    bool overflowed = false;
    for (const int64_t factor : factors) {
      if (factor == 0) return bytes_;
      overflowed |= __builtin_mul_overflow(size, factor, &size);
    }
    if (overflowed || size > kLimit - bytes_) {
      fail(Fault::unsupported, "the call needs a workspace of more than 2^60 bytes");
    }
    const int64_t offset = bytes_;
    bytes_ += round_up(size, kWorkspaceAlignment);
    return offset;
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

}  // namespace attentile
