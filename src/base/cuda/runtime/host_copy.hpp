// Brings tensors to the host, so that ATTENTILE_CHECK can look at their values.
#pragma once

#include <cstddef>
#include <vector>

#include "base/cuda/runtime/device.hpp"
#include "base/validation/argument.hpp"

namespace attentile::cuda {

class HostCopy {
 public:
  explicit HostCopy(const Queue& queue) : queue_(queue) {}

  // Waits for the queue. Returns the first element, in a copy that lasts as long as this object.
  const std::byte* operator()(const Argument& tensor);

 private:
  Queue queue_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace attentile::cuda
