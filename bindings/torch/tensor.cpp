#include "tensor.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>

namespace attentile::torch {
namespace {

thread_local std::string failure_message;
thread_local int failure_status = ATTENTILE_OK;

// By attentile_dtype.
constexpr std::array<int64_t, 9> kElementBytes = {1, 4, 2, 2, 8, 1, 4, 8, 1};
const std::array<int32_t, 9>& torch_types() {
  static const std::array types = {
      libtorch.aoti_torch_dtype_uint8(),        libtorch.aoti_torch_dtype_float32(),
      libtorch.aoti_torch_dtype_float16(),      libtorch.aoti_torch_dtype_bfloat16(),
      libtorch.aoti_torch_dtype_float64(),      libtorch.aoti_torch_dtype_bool(),
      libtorch.aoti_torch_dtype_int32(),        libtorch.aoti_torch_dtype_int64(),
      libtorch.aoti_torch_dtype_float8_e4m3fn()};
  return types;
}

// From this size on, an allocation holds a whole huge page, and is often fresh memory. Faulting
// that in by small pages takes as long as a sparse product, and several times as long as a score
// matrix.
constexpr int64_t kFreshBytes = 4 << 20;

// It is only advice, so a refusal changes nothing.
void ask_for_huge_pages(void* data, size_t bytes) {
  const auto page = static_cast<size_t>(getpagesize());
  if (std::align(page, page, data, bytes) != nullptr) {
    madvise(data, bytes / page * page, MADV_HUGEPAGE);
  }
}

}  // namespace

void fail_with(int status, const std::string& message) {
  failure_message = message;
  failure_status = status;
  throw std::runtime_error(message);
}

int status_of_failure(const char* message) {
  return std::string_view(message).starts_with(failure_message) ? failure_status : ATTENTILE_OK;
}

void check(attentile_status status) {
  if (status != ATTENTILE_OK) fail_with(status, attentile_last_error());
}

void check_libtorch(int32_t error) {
  if (error != 0) fail_with(ATTENTILE_INTERNAL_ERROR, "attentile: a call of PyTorch failed");
}

Device Device::of(const Tensor& tensor) {
  Device device;
  check_libtorch(libtorch.aoti_torch_get_device_type(tensor.get(), &device.type));
  if (!device.is_cpu()) {
    check_libtorch(libtorch.aoti_torch_get_device_index(tensor.get(), &device.index));
  }
  return device;
}

void describe_layout(const char* operation, const char* name, const Tensor& tensor,
                     attentile_tensor& view) {
  int32_t type = 0;
  check_libtorch(libtorch.aoti_torch_get_dtype(tensor.get(), &type));
  const auto& types = torch_types();
  const auto* const known = std::find(types.begin() + 1, types.end(), type);
  if (known == types.end()) {
    fail(ATTENTILE_INVALID_TYPE, operation, ": ", name, " has a type that attentile does not know");
  }
  // Only now: None has no type, and PyTorch prints a stack trace if it is asked for its strides.
  int64_t rank = 0, *shape = nullptr, *strides = nullptr;
  check_libtorch(libtorch.aoti_torch_get_dim(tensor.get(), &rank) |
                 libtorch.aoti_torch_get_sizes(tensor.get(), &shape) |
                 libtorch.aoti_torch_get_strides(tensor.get(), &strides));
  if (rank > ATTENTILE_MAX_RANK) {
    fail(ATTENTILE_INVALID_ARGUMENT, operation, ": ", name, " has ", rank, " axes; the limit is ",
         ATTENTILE_MAX_RANK);
  }
  view.dtype = static_cast<int32_t>(known - types.begin());
  view.rank = static_cast<int32_t>(rank);
  std::copy_n(shape, rank, view.shape);
  std::copy_n(strides, rank, view.strides);
}

void* checked_data(const char* operation, const char* name, const Tensor& tensor,
                   const attentile_tensor& view) {
  int64_t size = 0, offset = 0;
  check_libtorch(libtorch.aoti_torch_get_storage_size(tensor.get(), &size) |
                 libtorch.aoti_torch_get_storage_offset(tensor.get(), &offset));
  const int64_t held = std::max<int64_t>(size - offset * kElementBytes[view.dtype], 0);
  if (held < bytes_spanned(view)) {
    const std::string_view label = name;
    const bool is_gradient = label.starts_with("grad_");
    fail(ATTENTILE_INVALID_ARGUMENT, operation, ": ", is_gradient ? "the gradient of " : "",
         label.substr(is_gradient ? 5 : 0), " spans ", bytes_spanned(view),
         " bytes and its storage holds ", held,
         " of them; expected a tensor whose storage has not been freed or shrunk");
  }
  void* data = nullptr;
  check_libtorch(libtorch.aoti_torch_get_data_ptr(tensor.get(), &data));
  return data;
}

int64_t bytes_spanned(const attentile_tensor& view) {
  double elements = 1;  // a result that has not been validated yet may be of any size
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] <= 0) return 0;
    elements += static_cast<double>(view.shape[axis] - 1) * static_cast<double>(view.strides[axis]);
  }
  return static_cast<int64_t>(std::min(std::abs(elements), 0x1p54)) * kElementBytes[view.dtype];
}

Tensor allocate(const char* operation, Device device, attentile_tensor& view) {
  const int64_t bytes = bytes_spanned(view);
  TensorHandle handle = nullptr;
  if (libtorch.aoti_torch_empty_strided(view.rank, view.shape, view.strides,
                                        torch_types()[view.dtype], device.type, device.index,
                                        &handle) != 0) {
    // Programs that look for the largest batch that fits know these words.
    fail(device.is_gpu() ? kOutOfGpuMemory : ATTENTILE_INTERNAL_ERROR, operation, ": ",
         device.is_gpu() ? "CUDA out of memory" : "DefaultCPUAllocator: can't allocate memory",
         ". Tried to allocate ", bytes, " bytes");
  }
  Tensor tensor(handle);
  check_libtorch(libtorch.aoti_torch_get_data_ptr(handle, &view.data));
  if (device.is_cpu() && bytes >= kFreshBytes) {
    ask_for_huge_pages(view.data, static_cast<size_t>(bytes));
  }
  return tensor;
}

}  // namespace attentile::torch
