// What the plans of all operations share. Each operation's plan.hpp declares these functions, which
// api::Operation finds by the types of their arguments:
//
//   plan_for(problem, cpu), plan_for(problem, gpu)  Pure functions. A plan has workspace_bytes.
//   describe(problem), describe(plan)               Lines of "name: value", each with its newline.
//   run(call, cpu_plan, workspace, threads)         In cpu/run.cpp.
//   run(call, gpu_plan, workspace, queue)           In gpu/run.cpp. It enqueues the kernels on a
//                                                   device that is already current.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/cpu/runtime/threads.hpp"
#include "base/cuda/runtime/device.hpp"
#include "base/element_type.hpp"
#include "base/target.hpp"
#include "base/workspace.hpp"

namespace attentile {

// Plans when it is converted, so that a variant gets a plan of some kilobytes without a copy.
template <typename Problem, typename Device>
struct DeferredPlan {
  const Problem& problem;
  const Device& device;

  using Plan = decltype(plan_for(problem, device));
  operator Plan() const {
    return plan_for(problem, device);
  }  // NOLINT(google-explicit-constructor)
};

// Hands out buffers in a workspace. Planning has none yet, and gets null pointers and the size.
struct WorkspaceBuffers {
  std::byte* first = nullptr;
  WorkspaceLayout layout{};

  std::byte* at(int64_t offset) const { return first == nullptr ? nullptr : first + offset; }
  std::byte* take(std::initializer_list<int64_t> factors) { return at(layout.reserve(factors)); }
};

// A product of sizes, which might not fit an integer.
constexpr double work_of(auto... sizes) { return (static_cast<double>(sizes) * ...); }

// Below `least_work` for each, waking another thread costs more than it saves.
int64_t workers_for(double work, double least_work, int64_t threads);

// Throws unless the GPU has kernels at all, and they take the type of the tensor `name`.
void require_gpu_takes(const GpuTarget& target, const char* name, ElementType type);

// Why no Hopper kernel may run, whatever the problem; null if one may.
const char* hopper_ruled_out(const GpuTarget& target);

// The line that says why a tensor is not used where it lies.
std::string describe_copy(const char* name, const char* reason);

// The line that names a GPU's kernel family, and one for Hopper's objection unless that is null.
std::string describe_gpu_family(const char* hopper_objection);

}  // namespace attentile
