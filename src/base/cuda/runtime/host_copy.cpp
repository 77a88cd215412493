#include "base/cuda/runtime/host_copy.hpp"

#include "base/cuda/runtime/check.hpp"
#include "base/validation/overlap.hpp"

namespace attentile::cuda {

const std::byte* HostCopy::operator()(const Argument& tensor) {
  const AddressRange range = address_range(tensor);
  const uintptr_t before_first = tensor.address() - range.begin;
  const std::byte* const lowest = static_cast<std::byte*>(tensor.view().data) - before_first;
  auto* const stream = static_cast<cudaStream_t>(queue_.stream);
  std::vector<std::byte>& bytes = copies_.emplace_back(range.end - range.begin);
  check(cudaMemcpyAsync(bytes.data(), lowest, bytes.size(), cudaMemcpyDeviceToHost, stream),
        "reading values to check");
  check(cudaStreamSynchronize(stream), "reading values to check");
  return bytes.data() + before_first;
}

}  // namespace attentile::cuda
