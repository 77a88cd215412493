// The CUDA devices of this machine. Includes no CUDA header, so that any layer can use it.
#pragma once

#include <string>

#include "base/device_info.hpp"

namespace attentile::cuda {

struct Queue {
  int device = 0;
  void* stream = nullptr;  // cudaStream_t
};

// Throws if there is no such device. ATTENTILE_SHARED_KB lowers the shared memory that is reported,
// so that a large card can run the plans of a small one.
GpuInfo query_device(int index);

// A "name: value" line for each device, or one that says why there is none.
std::string describe_devices();

// Makes a device current for a scope, and then gives the thread its own context back.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_context_ = nullptr;
  void (*set_context_)(void*) = nullptr;
};

// No two contexts of a process ever have the same.
uint64_t current_context_id();

// Whether ATTENTILE_CHECK is 1, and the queue can be waited for, which it cannot during a capture.
bool checks_asked_for(const Queue& queue);

// With ATTENTILE_CHECK=1, waits for the queue, so that a fault is reported by the call that
// caused it.
void check_if_asked(const Queue& queue);

}  // namespace attentile::cuda
