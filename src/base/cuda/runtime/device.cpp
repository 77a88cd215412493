#include "base/cuda/runtime/device.hpp"

#include <cuda.h>

#include <cstdlib>
#include <string_view>
#include <vector>

#include "base/cuda/runtime/check.hpp"
#include "base/gpu_build.hpp"
#include "base/host_device.hpp"

namespace attentile::cuda {
namespace {

constexpr GpuBuild kBuild = {CUDART_VERSION, ATTENTILE_GPU_CODE};

struct Device {
  GpuInfo gpu;
  Mismatch mismatch;
};

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "querying a device");
  return value;
}

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    if (driver_cuda_version() == 0) fail(Fault::device_error, "there is no NVIDIA driver");
    const Mismatch mismatch = driver_mismatch(kBuild, driver_cuda_version());
    if (!mismatch.runs) fail(Fault::device_error, mismatch.sentence);
  }
  check(status, "looking for devices");
  return count;
}

const std::vector<Device>& devices() {
  static const std::vector<Device> all = [] {
    const int count = count_devices();
    std::vector<Device> found;
    found.reserve(static_cast<size_t>(count));
    for (int device = 0; device < count; ++device) {
      const GpuInfo gpu = {attribute(cudaDevAttrComputeCapabilityMajor, device) * 10 +
                               attribute(cudaDevAttrComputeCapabilityMinor, device),
                           attribute(cudaDevAttrMultiProcessorCount, device),
                           attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                           attribute(cudaDevAttrL2CacheSize, device)};
      found.push_back(
          {gpu, card_mismatch(kBuild, driver_cuda_version(), device, gpu.compute_capability)});
    }
    return found;
  }();
  return all;
}

}  // namespace

GpuInfo query_device(int index) {
  const std::vector<Device>& all = devices();
  if (index < 0 || static_cast<size_t>(index) >= all.size()) {
    fail(Fault::invalid_argument, "the tensors are on cuda:", index, ", but this machine has ",
         all.size(), " CUDA devices");
  }
  const Device& device = all[static_cast<size_t>(index)];
  if (!device.mismatch.runs) fail(Fault::unsupported, device.mismatch.sentence);
  GpuInfo gpu = device.gpu;
  if (const char* const limit = std::getenv("ATTENTILE_SHARED_KB")) {
    const int64_t kilobytes = clamped<int64_t>(std::strtoll(limit, nullptr, 10), 0, 1024);
    gpu.shared_memory_bytes = smaller(gpu.shared_memory_bytes, kilobytes * 1024);
  }
  return gpu;
}

std::string describe_devices() {
  std::string text =
      concatenate("gpu code: ", kBuild.code, " from CUDA ", cuda_version_text(kBuild.cuda_version));
  std::string mismatch = driver_mismatch(kBuild, driver_cuda_version()).sentence;
  try {
    int index = 0;
    for (const auto& [gpu, its_mismatch] : devices()) {
      cudaDeviceProp properties{};
      check(cudaGetDeviceProperties(&properties, index), "querying a device");
      text += concatenate("\ncuda:", index++, ": ", properties.name, ", sm", gpu.compute_capability,
                          ", ", gpu.multiprocessors, " multiprocessors");
      if (mismatch.empty()) mismatch = its_mismatch.sentence;
    }
  } catch (const Failure& failure) {
    if (mismatch.empty()) text += concatenate("\ncuda devices: none (", failure.what(), ")");
  }
  return text + (mismatch.empty() ? "\n" : "\nmismatch: " + mismatch + "\n");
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
