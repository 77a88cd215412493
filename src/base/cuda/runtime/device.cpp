#include "base/cuda/runtime/device.hpp"

#include <cuda.h>

#include <cstdlib>
#include <string_view>
#include <vector>

#include "base/cuda/runtime/check.hpp"
#include "base/host_device.hpp"

namespace attentile::cuda {
namespace {

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "querying a device");
  return value;
}

const std::vector<GpuInfo>& devices() {
  static const std::vector<GpuInfo> all = [] {
    int count = 0;
    check(cudaGetDeviceCount(&count), "looking for devices");
    std::vector<GpuInfo> found;
    found.reserve(static_cast<size_t>(count));
    for (int device = 0; device < count; ++device) {
      found.push_back({attribute(cudaDevAttrComputeCapabilityMajor, device) * 10 +
                           attribute(cudaDevAttrComputeCapabilityMinor, device),
                       attribute(cudaDevAttrMultiProcessorCount, device),
                       attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                       attribute(cudaDevAttrL2CacheSize, device)});
    }
    return found;
  }();
  return all;
}

}  // namespace

GpuInfo query_device(int index) {
  const std::vector<GpuInfo>& all = devices();
  if (index < 0 || static_cast<size_t>(index) >= all.size()) {
    fail(Fault::invalid_argument, "the tensors are on cuda:", index, ", but this machine has ",
         all.size(), " CUDA devices");
  }
  GpuInfo gpu = all[static_cast<size_t>(index)];
  if (const char* const limit = std::getenv("ATTENTILE_SHARED_KB")) {
    const int64_t kilobytes = clamped<int64_t>(std::strtoll(limit, nullptr, 10), 0, 1024);
    gpu.shared_memory_bytes = smaller(gpu.shared_memory_bytes, kilobytes * 1024);
  }
  return gpu;
}

std::string describe_devices() {
  try {
    std::string text;
    int index = 0;
    for (const GpuInfo& gpu : devices()) {
      cudaDeviceProp properties{};
      check(cudaGetDeviceProperties(&properties, index), "querying a device");
      text += concatenate("cuda:", index++, ": ", properties.name, ", sm", gpu.compute_capability,
                          ", ", gpu.multiprocessors, " multiprocessors\n");
    }
    return text;
  } catch (const Failure& failure) {
    return concatenate("cuda devices: none (", failure.what(), ")\n");
  }
}

// Contexts, not device numbers, are saved: setting a thread that had none "back" to device 0 would
// create a context there, and with it hundreds of megabytes.
DeviceScope::DeviceScope(int device) {
  static auto* const get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  int current = -1;
  if (get_context(&context) == CUDA_SUCCESS && context != nullptr) {
    check(cudaGetDevice(&current), "finding the current device");
  }
  if (current == device) return;
  set_context_ = driver_function<void(void*)>("cuCtxSetCurrent");
  check(cudaSetDevice(device), "selecting the device");
  previous_context_ = context;
}

DeviceScope::~DeviceScope() {
  if (previous_context_ != nullptr) set_context_(previous_context_);
}

uint64_t current_context_id() {
  static auto* const get_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  unsigned long long id = 0;
  if (get_id(nullptr, &id) != CUDA_SUCCESS) fail(Fault::device_error, "no CUDA context is current");
  return id;
}

bool checks_asked_for(const Queue& queue) {
  const char* const asked = std::getenv("ATTENTILE_CHECK");
  if (asked == nullptr || std::string_view(asked) != "1") return false;
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(queue.stream), &capture),
        "querying the stream");
  return capture == cudaStreamCaptureStatusNone;
}

void check_if_asked(const Queue& queue) {
  if (!checks_asked_for(queue)) return;
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(queue.stream)), "a kernel");
}

}  // namespace attentile::cuda
