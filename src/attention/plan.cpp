#include "attention/plan.hpp"

#include <sstream>
#include <utility>

#include "attention/cached/cache_index.hpp"
#include "attention/capabilities.hpp"
#include "attention/operands.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

// Going forward there is one kernel, and the map has its tiles.
int map_tile_queries(const GpuAttentionPlan& kernels) {
  if (kernels.hopper && kernels.hopper->forward) return kernels.hopper->forward->tile_queries;
  if (kernels.portable && kernels.portable->forward) return kernels.portable->forward->kept_rows;
  return kPackedTileRows;
}

void plan_packed(const AttentionProblem& problem, const GpuTarget& target, GpuCallPlan& plan) {
  const auto& kernels = plan.kernels.emplace<GpuAttentionPlan>(plan_gpu_attention(problem, target));
  if (!kernels.common) return;
  plan.tile_map = plan_tile_map(problem, map_tile_queries(kernels), kPackedTileRows);
  plan.kernels_offset = plan.tile_map->bytes;
}

// Returns false, and plans nothing, if the kernels that are made for caches suit the call better.
bool plan_cache_as_dense(const AttentionProblem& problem, GpuTarget target, GpuCallPlan& plan) {
  // A cache call is never refused for a family's sake: sm90 is only where it would be anyway.
  if (target.forced_family != "sm80") target.forced_family = {};
  if (!suits_dense_kernels(problem, target)) return false;
  const int64_t sequences = problem.batch.count();
  Layout entries = {.type = ElementType::int32, .alignment = alignof(PrefillSequence)};
  entries.batch[0] = sequences > 1 ? sizeof(PrefillSequence) / sizeof(int32_t) : 0;
  AttentionProblem dense = problem;
  dense.layouts.query_offsets = dense.layouts.key_ranges = entries;
  dense.layouts.key_ranges.column = 1;

  GpuAttentionPlan kernels = plan_gpu_attention(dense, target);
  if (!kernels.copies.empty()) return false;  // they might be of the whole cache
  plan.dense = dense;
  plan.kernels = std::move(kernels);
  plan.kernels_offset = round_up(sequences * int64_t{sizeof(PrefillSequence)}, kWorkspaceAlignment);
  return true;
}

bool decodes(const AttentionProblem& problem, const GpuTarget& target) {
  if (!target.decode_asked && unfused_beats_decoding(problem) && problem.has_rows() &&
      takes_unfused_kernels(problem, target)) {
    return false;
  }
  return target.forced_family.empty() && problem.has_rows() &&
         !objection(Kernel::decode, problem, target) &&
         (target.decode_asked ||
          (decoding_is_faster(problem, target.gpu) && !takes_short_kernels(problem, target)));
}

bool takes_latent_kernel(const AttentionProblem& problem, const GpuTarget& target) {
  // Key ranges would move a dense sequence to another kernel once it is padded for a batch.
  const bool free_to_choose =
      problem.has_cache() || (target.forced_family.empty() && !problem.batch_invariant);
  return has_latent_shape(problem) && problem.has_rows() && free_to_choose &&
         !target.decode_asked && !objection(Kernel::latent, problem, target);
}

void choose_kernels(const AttentionProblem& problem, const GpuTarget& target, GpuCallPlan& plan) {
  require_gpu_limits(problem);
  if (problem.key_source == KeySource::packed) return plan_packed(problem, target, plan);
  if (takes_latent_kernel(problem, target)) {
    plan.kernels = plan_latent(problem, target.gpu);
    return;
  }
  if (problem.has_cache()) {
    if (!plan_cache_as_dense(problem, target, plan)) plan.kernels = plan_gpu_cache(problem, target);
  } else if (decodes(problem, target)) {
    plan.kernels = plan_gpu_decode(problem, target);
  } else {
    plan.kernels = plan_gpu_attention(problem, target);
  }
}

std::string describe_side(int64_t side) {
  return side < Band::kUnbounded ? std::to_string(side) : "none";
}

std::string describe_options(const AttentionProblem& problem) {
  const Band& band = problem.band;
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // as in concatenate()
  text << "scale " << problem.scale;
  if (problem.softcap > 0) text << ", softcap " << problem.softcap;
  if (band.left == Band::kUnbounded && band.right == 0) {
    text << ", causal";
  } else if (band.bounded()) {
    text << ", window (" << describe_side(band.left) << ", " << describe_side(band.right) << ")";
  }
  const bool uses_positions = band.bounded() || problem.layouts.alibi_slopes.present();
  const bool own_offsets =
      problem.layouts.query_offsets.present() || (problem.has_cache() && problem.aligns_ends);
  if (uses_positions && !own_offsets) text << ", query_offset " << problem.query_offset;
  if (problem.dropout_p > 0) text << ", dropout_p " << problem.dropout_p;
  if (problem.deterministic) text << ", deterministic";
  if (problem.batch_invariant) text << ", batch_invariant";
  return text.str();
}

std::string describe_tensors(const AttentionProblem& problem) {
  std::string names;
  for (const Operand* each : operand::kOfKernels) {
    if (!(problem.layouts.*each->layout).present()) continue;
    names.append(names.empty() ? "" : ", ").append(each->name);
  }
  return names;
}

std::string describe_sequences(const AttentionProblem& problem) {
  if (problem.key_source == KeySource::packed) {
    return concatenate("sequences: ", problem.packed_sequences, ", of at most ",
                       problem.longest_queries, " queries and ", problem.longest_keys, " keys\n");
  }
  if (!problem.has_cache()) return {};
  const std::string kind = problem.key_source == KeySource::pages
                               ? concatenate(problem.pages, " pages of ", problem.page_size)
                               : "contiguous";
  const std::string packing =
      problem.query_layout == QueryLayout::packed
          ? concatenate("sequences: packed, of at most ", problem.longest_queries, " queries\n")
          : "";
  return concatenate(packing, "cache: ", kind, ", capacity ", problem.keys, ", appending ",
                     problem.new_keys,
                     problem.layouts.k.type == ElementType::float8 ? ", float8" : "",
                     problem.values_in_keys ? ", values in the keys\n" : "\n");
}

}  // namespace

CpuCallPlan plan_for(const AttentionProblem& problem, const CpuInfo& cpu) {
  require_cpu_takes(problem);
  CpuCallPlan plan;
  if (problem.key_source == KeySource::packed)
    plan.kernels_offset = plan.packed.emplace(plan_packed_rows(problem)).bytes;
  plan.kernels = plan_cpu_attention(plan.packed ? plan.packed->dense : problem, cpu);
  plan.workspace_bytes = plan.kernels_offset + plan.kernels.workspace_bytes;
  return plan;
}

GpuCallPlan plan_for(const AttentionProblem& problem, const GpuTarget& target) {
  GpuCallPlan plan;
  plan.prologue = plan_cache_prologue(problem);
  if (plan.prologue.copies_any()) {
    choose_kernels(plan.prologue.narrowed(problem), target, plan);
  } else {
    choose_kernels(problem, target, plan);
  }
  plan.workspace_bytes =
      plan.prologue.bytes + plan.kernels_offset +
      std::visit([](const auto& kernels) { return kernels.workspace_bytes; }, plan.kernels);
  return plan;
}

std::string describe(const AttentionProblem& problem) {
  return concatenate("problem: ", name_of(problem.type()), ", batch ", problem.batch.count(),
                     ", Hq ", problem.query_heads, ", Hk ", problem.key_heads, ", Hv ",
                     problem.value_heads, ", L ", problem.queries, ", S ", problem.keys, ", D ",
                     problem.key_features, ", Dv ", problem.value_features,
                     "\noptions: ", describe_options(problem),
                     "\ntensors: ", describe_tensors(problem), "\n", describe_sequences(problem));
}

std::string describe(const CpuCallPlan& plan) { return describe(plan.kernels); }

std::string describe(const GpuCallPlan& plan) {
  return std::visit([](const auto& kernels) { return describe(kernels); }, plan.kernels);
}

}  // namespace attentile
