// What the plans of all operations share.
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

// What each operation's plan.hpp declares, and api::Operation finds by the types of the arguments.
// Planning is a pure function, and a plan has workspace_bytes. A description is lines of
// "name: value". The back ends define run(); on a GPU it enqueues the kernels on the current
// device.
#define ATTENTILE_DECLARE_PLANS(Validated, Problem, CpuPlan, GpuPlan)        \
  class Validated; /* NOLINT(bugprone-macro-parentheses) */                  \
  CpuPlan plan_for(const Problem& problem, const CpuInfo& cpu);              \
  GpuPlan plan_for(const Problem& problem, const GpuTarget& target);         \
  std::string describe(const Problem& problem);                              \
  std::string describe(const CpuPlan& plan);                                 \
  std::string describe(const GpuPlan& plan);                                 \
  void run(const Validated& call, const CpuPlan& plan, std::byte* workspace, \
           const cpu::Threads& threads);                                     \
  void run(const Validated& call, const GpuPlan& plan, std::byte* workspace, \
           const cuda::Queue& queue)
