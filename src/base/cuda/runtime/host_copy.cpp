#include "base/cuda/runtime/host_copy.hpp"

#include "base/cuda/runtime/check.hpp"
#include "base/validation/overlap.hpp"

namespace attentile::cuda {

const std::byte* HostCopy::operator()(const Argument& tensor) {
  const AddressRange range = address_range(tensor);
  const uintptr_t before_first = tensor.address() - range.begin;
  const std::byte* const lowest = static_cast<std::byte*>(tensor.view().data) - before_first;
  auto* const stream = static_cast<cudaStream_t>(queue_.stream);
  bytes_.resize(range.end - range.begin);
  check(cudaMemcpyAsync(bytes_.data(), lowest, bytes_.size(), cudaMemcpyDeviceToHost, stream),
        "reading values to check");
  check(cudaStreamSynchronize(stream), "reading values to check");
  return bytes_.data() + before_first;
}

}  // namespace attentile::cuda
