#include "base/cuda/runtime/host_copy.hpp"
#include "csr/gpu/launches.hpp"
#include "scores/gpu/launches.hpp"
#include "scores/plan.hpp"
#include "scores/validate.hpp"

namespace attentile::scores {
namespace {

using namespace cuda::scores_kernels;

// Gathering entries into vectors costs more than it saves if under 2% of the scores are kept.
bool stores_vectors(const Problem& problem) {
  const auto holds_vectors = [](const ResultArray& array) {
    return array.stride == 1 && reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
  };
  return problem.top_k == 0 && problem.operand_type() == problem.type() &&
         holds_vectors(problem.columns) && holds_vectors(problem.values) &&
         problem.capacity * 50 / problem.rows() >= problem.visible(problem.queries / 2);
}

void search(const Problem& problem, const GpuPlan& plan, std::byte* workspace, void* stream) {
  const auto padded = static_cast<int>(plan.padded_features);
  const auto ready = [&](const GpuPlan::Input& input, const MatrixBatch& source, int64_t rows) {
    if (input.reason == nullptr) return ReadyRows{source, {}};
    const ReadyRows target{input.rows.in(workspace), input.magnitudes.in(workspace)};
    launch_mapping({input.items, source, target, rows, static_cast<int>(problem.features), padded,
                    problem.feature_map},
                   stream);
    return target;
  };
  const auto launch_search =
      plan.hopper_objection == nullptr ? launch_hopper_search : launch_portable_search;
  launch_search({problem,
                 ready(plan.q, problem.q, problem.queries),
                 ready(plan.k, problem.k, problem.keys),
                 padded,
                 plan.tiles,
                 {static_cast<float>(problem.scale), static_cast<float>(problem.second_scale)},
                 stores_vectors(problem),
                 workspace + plan.candidates_offset},
                plan.blocks, stream);
}

}  // namespace

void run(const Validated& call, const GpuPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  const Problem& problem = call.problem();
  if (checks_asked_for(queue)) call.check_values(cuda::HostCopy(queue));
  if (problem.multiplies()) search(problem, plan, workspace, queue.stream);
  if (problem.counts && problem.multiplies()) {
    const auto [offsets, stride] = problem.row_offsets;
    void* const sums = workspace + plan.scan_offset;
    cuda::csr_kernels::scan_offsets({offsets, stride, ElementType::int64}, problem.rows(),
                                    static_cast<int64_t*>(sums), nullptr, queue.stream);
    const int64_t* const total = &problem.row_offsets.at<int64_t>(problem.rows());
    if (call.entries() != nullptr)
      *call.entries() = cuda::csr_kernels::wait_for_total(total, queue.stream);
  } else if (problem.counts) {
    launch_top_k_offsets(problem, queue.stream);
    if (call.entries() != nullptr) *call.entries() = problem.top_k_offset(problem.rows());
  }
}

}  // namespace attentile::scores
