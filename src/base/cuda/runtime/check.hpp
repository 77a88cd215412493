// Turns CUDA errors into Failures.
#pragma once

#include <cuda_runtime_api.h>

#include "base/failure.hpp"

namespace attentile::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // so that the next call does not report it again
  fail(Fault::device_error, "CUDA failed in ", doing, ": ", cudaGetErrorString(status));
}

// The driver is reached through the runtime, so the library loads where there is none.
template <typename Function>
Function* driver_function(const char* name) {
  constexpr unsigned kAbiVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kAbiVersion, cudaEnableDefault, nullptr),
        name);
  if (function == nullptr) fail(Fault::device_error, "the CUDA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace attentile::cuda
