// The part of the CUDA runtime that the library calls. There is one device, its memory is the
// host's, and a launch has ended when it returns.
#include "emulator/runtime.hpp"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "emulator/copy_engine.hpp"
#include "emulator/machine.hpp"

namespace attentile::emulator {
namespace {

thread_local std::string last_fault;

// Few by default, so that small inputs take persistent kernels round their loops.
int multiprocessors() {
  const char* const asked = std::getenv("ATTENTILE_EMULATED_SMS");
  return asked == nullptr ? 6 : static_cast<int>(std::strtol(asked, nullptr, 10));
}

CUresult current_context(CUcontext* context) {
  *context = nullptr;
  return CUDA_SUCCESS;
}

CUresult context_id(CUcontext /*context*/, unsigned long long* id) {
  *id = 1;
  return CUDA_SUCCESS;
}

void set_context(void* /*context*/) {}

}  // namespace

cudaError_t launch(dim3 blocks, dim3 threads, size_t shared_bytes,
                   const std::function<void()>& kernel) {
  last_fault = run_grid(blocks.x, threads.x, shared_bytes, kernel);
  return last_fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace attentile::emulator

namespace emulator = attentile::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVIDIA's names are camelCase.
cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return emulator::last_fault.c_str(); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor         ? 9
           : attribute == cudaDevAttrMultiProcessorCount          ? emulator::multiprocessors()
           : attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? int{emulator::kMostSharedBytes}
           : attribute == cudaDevAttrL2CacheSize                  ? 50 << 20
                                                                  : 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  std::snprintf(properties->name, sizeof(properties->name), "emulator");
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  const std::string_view name = symbol;
  *function = name == "cuTensorMapEncodeTiled"
                  ? reinterpret_cast<void*>(emulator::encode_tensor_map)
              : name == "cuCtxGetCurrent" ? reinterpret_cast<void*>(emulator::current_context)
              : name == "cuCtxGetId"      ? reinterpret_cast<void*>(emulator::context_id)
              : name == "cuCtxSetCurrent" ? reinterpret_cast<void*>(emulator::set_context)
                                          : nullptr;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute /*attribute*/,
                                 int /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t /*stream*/) {
  if (bytes > 0) std::memset(memory, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t /*stream*/) {
  if (bytes > 0) std::memcpy(target, source, bytes);
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
