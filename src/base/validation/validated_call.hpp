// What validating a call leaves, for every operation.
#pragma once

#include <cstddef>
#include <functional>
#include <variant>

#include "base/validation/call_memory.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile {

// Gives the address of a tensor's first element in host memory, so that its values can be checked.
// A check that needs several tensors at once says so; for the others, a call may spoil the last.
using OnHost = std::function<const std::byte*(const Argument&)>;

// The OnHost of tensors that are there already.
inline const std::byte* in_place(const Argument& tensor) {
  return static_cast<const std::byte*>(tensor.view().data);
}

// An operation derives a class from this, whose constructor reads the C structs, fills these
// members in, and throws Failure unless the call is valid. Problem is what planning sees, and Data
// holds the pointers that only running needs.
template <typename Problem, typename Data = std::monostate>
class ValidatedCall {
 public:
  ValidatedCall() = default;
  ValidatedCall(const ValidatedCall&) = delete;  // the arguments that it keeps point into memory_
  ValidatedCall& operator=(const ValidatedCall&) = delete;

  const Problem& problem() const { return problem_; }
  const Data& data() const { return data_; }
  const CallMemory& memory() const { return memory_; }
  DeviceId device() const { return memory_.first().device(); }

 protected:
  Problem problem_;
  Data data_;
  CallMemory memory_;
};

}  // namespace attentile
