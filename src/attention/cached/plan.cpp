#include "attention/cached/plan.hpp"

#include <limits>
#include <optional>
#include <utility>

#include "attention/cached/page_table.hpp"
#include "attention/plan.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

bool copy_engine_follows(const CacheIndex& index) {
  return index.page_size % PageTable::kLeastPageRows == 0 && index.pages > 0 &&
         index.pages <= std::numeric_limits<int32_t>::max();
}

// The dense kernels would copy the whole of a cache that is float32 or not aligned, and scan the
// whole of a mask.
std::optional<GpuPrefillPlan> plan_prefill(const CacheProblem& problem, const GpuTarget& target) {
  constexpr int64_t kLeastQueries = 32;
  const AttentionProblem& attention = problem.attention;
  const AttentionOperands<Layout>& layouts = attention.layouts;
  const bool paged = problem.index.paged();
  if (attention.queries < kLeastQueries || target.decode_asked || attention.keys == 0 ||
      (paged && !copy_engine_follows(problem.index)) || !problem.index.places_queries ||
      size_of(attention.type()) != 2 || layouts.key_ranges.present() || layouts.mask.present() ||
      layouts.bias.present() || decoding_is_faster(attention, target.gpu)) {
    return {};
  }
  AttentionProblem dense = attention;
  Layout sequences = {.type = ElementType::int32, .alignment = alignof(PrefillSequence)};
  sequences.batch[0] = problem.sequences() > 1 ? sizeof(PrefillSequence) / sizeof(int32_t) : 0;
  dense.layouts.query_offsets = sequences;
  sequences.column = 1;
  dense.layouts.key_ranges = sequences;

  // A cache call is never refused for a family's sake: sm90 is only where it would be anyway.
  const std::string_view family = target.forced_family == "sm80" ? target.forced_family : "";
  GpuPrefillPlan plan{.dense = plan_gpu_attention(dense, target.gpu, family)};
  if (!plan.dense.copies.empty() || (paged && !plan.dense.hopper)) return {};
  WorkspaceLayout workspace;
  workspace.reserve({plan.dense.workspace_bytes});
  plan.sequences_offset = workspace.reserve({problem.sequences(), sizeof(PrefillSequence)});
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

}  // namespace

CachePlan plan_call(const CacheProblem& problem, const Target& target) {
  if (const auto* cpu = std::get_if<CpuInfo>(&target)) {
    return plan_cpu_attention_over_cache(problem.attention, *cpu);
  }
  const auto& gpu = std::get<GpuTarget>(target);
  if (auto prefill = plan_prefill(problem, gpu)) return std::move(*prefill);
  return plan_gpu_decode(problem.attention, gpu);
}

std::string describe(const CacheProblem& problem) {
  const CacheIndex& index = problem.index;
  const std::string kind =
      index.paged() ? concatenate(index.pages, " pages of ", index.page_size) : "contiguous";
  return concatenate(describe(problem.attention, index.places_queries), "cache: ", kind,
                     ", capacity ", index.capacity, ", appending ", index.appended, "\n");
}

std::string describe(const GpuPrefillPlan& plan) { return describe(plan.dense); }

}  // namespace attentile
