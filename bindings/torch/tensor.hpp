// PyTorch's tensors as the C ABI's, and the errors of a call.
#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <string_view>

#include "attentile/attentile.h"
#include "libtorch.hpp"

namespace attentile::torch {

// Beside the library's statuses: PyTorch could not allocate on a GPU.
inline constexpr int kOutOfGpuMemory = -1;

// Throws. PyTorch passes on only the message, so Python asks for the status by it.
[[noreturn]] void fail_with(int status, const std::string& message);
int status_of_failure(const char* message);

inline std::string text_of(std::string_view text) { return std::string(text); }
std::string text_of(std::integral auto number) { return std::to_string(number); }

[[noreturn]] void fail(int status, const auto&... parts) {
  fail_with(status, (... + text_of(parts)));
}

// For what a function of the library, or of libtorch, returns.
void check(attentile_status status);
void check_libtorch(int32_t error);

struct DeleteTensor {
  void operator()(TensorHandle handle) const { libtorch.aoti_torch_delete_tensor_object(handle); }
};
using Tensor = std::unique_ptr<OpaqueTensor, DeleteTensor>;

// As PyTorch numbers it.
struct Device {
  int32_t type = 0;
  int32_t index = 0;

  static Device of(const Tensor& tensor);
  bool is_cpu() const { return type == libtorch.aoti_torch_device_type_cpu(); }
  bool is_gpu() const { return type == libtorch.aoti_torch_device_type_cuda(); }
  bool operator==(const Device&) const = default;
};

// Fills in the type, shape and strides. Refuses only what the struct cannot express.
void describe_layout(const char* operation, const char* name, const Tensor& tensor,
                     attentile_tensor& view);

// Refuses a tensor whose storage has been freed or shrunk, as sharded training does to weights.
void* checked_data(const char* operation, const char* name, const Tensor& tensor,
                   const attentile_tensor& view);

// Of a tensor without gaps, or of one that PyTorch made.
int64_t bytes_spanned(const attentile_tensor& view);

// A new tensor with this layout, to which view.data then points. An absent type stands for bytes.
Tensor allocate(const char* operation, Device device, attentile_tensor& view);

}  // namespace attentile::torch
