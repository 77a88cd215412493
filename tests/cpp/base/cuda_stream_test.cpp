// The C ABI on a GPU, as an engine with no PyTorch uses it: its own memory and its own stream.
#include <gtest/gtest.h>

#ifdef ATTENTILE_WITH_CUDA

#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <vector>

#include "support/attention_case.hpp"
#include "support/kernel_family.hpp"

namespace attentile::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

DeviceMemory allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

// A copy on the GPU of all of an arena's memory, guards included.
class DeviceMirror {
 public:
  DeviceMirror(Arena& arena, cudaStream_t stream) : stream_(stream) {
    for (Arena::Block& block : arena.blocks()) {
      const Pair& pair = pairs_.emplace_back(Pair{&block, allocate(block.size())});
      check(cudaMemcpyAsync(pair.device.get(), block.data(), block.size(), cudaMemcpyDefault,
                            stream));
    }
  }

  void redirect(attentile_tensor& tensor) const {
    const auto* address = static_cast<const std::byte*>(tensor.data);
    for (const auto& [host, device] : pairs_) {
      if (address < host->data() || address >= host->data() + host->size()) continue;
      tensor.data = static_cast<std::byte*>(device.get()) + (address - host->data());
      tensor.device_type = ATTENTILE_CUDA;
    }
  }

  void copy_back() const {
    for (const auto& [host, device] : pairs_) {
      check(cudaMemcpyAsync(host->data(), device.get(), host->size(), cudaMemcpyDefault, stream_));
    }
    check(cudaStreamSynchronize(stream_));
  }

 private:
  struct Pair {
    Arena::Block* host;
    DeviceMemory device;
  };

  cudaStream_t stream_;
  std::vector<Pair> pairs_;
};

class CudaStream : public testing::Test {
 protected:
  void SetUp() override {
    if (kernel_families() == cpu_families())
      GTEST_SKIP() << "no GPU that this build has kernels for";
    // It does not wait for the default stream, so work that strayed there would race.
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }

  void TearDown() override {
    if (stream_ != nullptr) check(cudaStreamDestroy(stream_));
  }

  void expect_correct_on_gpu(Order order) const {
    AttentionCase call(ATTENTILE_BFLOAT16,
                       {.queries = 150, .keys = 201, .key_features = 64, .value_features = 64},
                       order);
    call.args.causal = 1;
    const DeviceMirror mirror(call.arena, stream_);
    attentile_attention_args args = call.args;
    attentile_attention_gradients gradients = call.gradients;
    for (attentile_tensor* tensor :
         {&args.q, &args.k, &args.v, &args.out, &args.lse, &args.row_stats, &gradients.out,
          &gradients.q, &gradients.k, &gradients.v}) {
      mirror.redirect(*tensor);
    }

    size_t forward_bytes = 0;
    size_t backward_bytes = 0;
    ASSERT_EQ(attentile_attention_workspace(&args, nullptr, &forward_bytes), ATTENTILE_OK)
        << attentile_last_error();
    ASSERT_EQ(attentile_attention_backward_workspace(&args, &gradients, nullptr, &backward_bytes),
              ATTENTILE_OK)
        << attentile_last_error();
    attentile_context context{};
    context.size = sizeof(context);
    context.stream = stream_;
    context.workspace_bytes = std::max(forward_bytes, backward_bytes);
    EXPECT_EQ(attentile_attention_backward(&args, &gradients, &context),
              ATTENTILE_WORKSPACE_TOO_SMALL);

    const DeviceMemory workspace = allocate(context.workspace_bytes + 1);
    context.workspace = static_cast<std::byte*>(workspace.get()) + 1;
    check(cudaMemsetAsync(context.workspace, 0xff, context.workspace_bytes, stream_));
    ASSERT_EQ(attentile_attention(&args, &context), ATTENTILE_OK) << attentile_last_error();
    ASSERT_EQ(attentile_attention_backward(&args, &gradients, &context), ATTENTILE_OK)
        << attentile_last_error();
    mirror.copy_back();
    call.expect_correct();
  }

 private:
  cudaStream_t stream_ = nullptr;
};

TEST_F(CudaStream, RunsBothPassesInPlace) { expect_correct_on_gpu(Order::token_major); }

TEST_F(CudaStream, RunsBothPassesOnMisalignedTensors) { expect_correct_on_gpu(Order::padded); }

TEST_F(CudaStream, RunsBothPassesOnNegativeStrides) { expect_correct_on_gpu(Order::reversed); }

}  // namespace
}  // namespace attentile::test

#endif  // ATTENTILE_WITH_CUDA
