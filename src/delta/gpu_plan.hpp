// The plan of a call of the delta rule on a GPU.
#pragma once

#include <array>
#include <optional>
#include <variant>

#include "base/staging.hpp"
#include "delta/hopper_backward_plan.hpp"
#include "delta/hopper_forward_plan.hpp"
#include "delta/linear_plan.hpp"
#include "delta/portable_plan.hpp"
#include "delta/problem.hpp"
#include "delta/token_plan.hpp"

namespace attentile {

// Where the parts of a cuda::delta_kernels::ChunkTable lie in the workspace.
struct ChunkTablePlan {
  int64_t first_chunks_offset = 0;
  int64_t chunks_offset = 0;
  int64_t good_sequences_offset = 0;
  int few_tokens = 0;
};

struct GpuDeltaPlan {
  struct StagedOperand {
    const char* name;
    void* DeltaData::*data;
    Staging staging;
  };
  static constexpr int kMostCopies = 16;

  std::optional<LinearStandIns> linear;

  // What one launch sees: one batch axis, and the layouts of stand-ins. Its other strides belong to
  // `outer`, each item of which gets launches of its own.
  DeltaProblem problem;
  BatchShape outer;
  std::array<std::optional<StagedOperand>, kMostCopies> copies;
  int key_parts = 1;

  std::variant<std::monostate, PortableDeltaPlan, HopperForwardPlan, HopperDeltaBackwardPlan>
      chunked;
  const char* hopper_objection = nullptr;
  const char* chunks_objection = nullptr;  // null unless the token kernels take the whole call

  std::optional<ChunkTablePlan> table;
  std::optional<int64_t> backup_offset;
  int64_t flags_offset = 0;  // the counters, and then the flags
  TokenPlan tokens;
  int64_t workspace_bytes = 0;

  bool has_chunks() const { return chunks_objection == nullptr; }
};

namespace cuda {
struct Queue;
}

// Enqueues the kernels, and checks no values.
void run_delta(const GpuDeltaPlan& plan, const DeltaData& data, std::byte* workspace,
               const cuda::Queue& queue);

}  // namespace attentile
