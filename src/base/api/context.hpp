// The caller's attentile_context: its threads, its stream and its workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "attentile/attentile.h"
#include "base/cpu/runtime/threads.hpp"
#include "base/cuda/runtime/device.hpp"
#include "base/target.hpp"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"

namespace attentile::api {

// What the caller must bring for a plan's workspace: enough to align it wherever it starts.
int64_t workspace_to_ask_for(int64_t planned_bytes);

class Context {
 public:
  Context(const attentile_context* given, DeviceId device);

  const Target& target() const { return target_; }
  cpu::Threads threads() const { return {given_.parallel_for, given_.pool}; }
  cuda::Queue queue() const { return {device_.index, given_.stream}; }

  // The last checks before a call runs, on the workspace and on where the tensors lie. Returns the
  // aligned workspace, which on the CPU may be memory that this object owns.
  std::byte* claim_workspace(int64_t planned_bytes, const CallMemory& memory);

 private:
  struct Free {
    void operator()(void* memory) const;
  };

  attentile_context given_;
  DeviceId device_;
  Target target_;
  std::unique_ptr<void, Free> own_workspace_;
};

}  // namespace attentile::api
