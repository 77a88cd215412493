#include "attention/plan.hpp"

#include <sstream>

#include "base/failure.hpp"

namespace attentile {
namespace {

std::string describe_side(int64_t side) {
  return side < Band::kUnbounded ? std::to_string(side) : "none";
}

std::string describe_options(const AttentionProblem& problem, bool own_offsets) {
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
  if (uses_positions && !own_offsets && !problem.layouts.query_offsets.present()) {
    text << ", query_offset " << problem.query_offset;
  }
  if (problem.dropout_p > 0) text << ", dropout_p " << problem.dropout_p;
  if (problem.deterministic) text << ", deterministic";
  return text.str();
}

std::string describe_tensors(const AttentionProblem& problem) {
  std::string names;
  for_each_operand(
      [&](const char* name, const Layout& layout) {
        if (layout.present()) names.append(names.empty() ? "" : ", ").append(name);
      },
      problem.layouts);
  return names;
}

}  // namespace

AttentionPlan plan_call(const AttentionProblem& problem, const Target& target) {
  if (const auto* cpu = std::get_if<CpuInfo>(&target)) return plan_cpu_attention(problem, *cpu);
  const auto& card = std::get<GpuTarget>(target);
  if (card.forced_family.empty() && decode_kernel_takes(problem, card.gpu) &&
      (card.decode_asked || decoding_is_faster(problem, card.gpu))) {
    return plan_gpu_decode(problem, card);
  }
  return plan_gpu_attention(problem, card.gpu, card.forced_family);
}

std::string describe(const AttentionProblem& problem, bool own_offsets) {
  return concatenate("problem: ", name_of(problem.type()), ", batch ", problem.batch.count(),
                     ", Hq ", problem.query_heads, ", Hk ", problem.key_heads, ", Hv ",
                     problem.value_heads, ", L ", problem.queries, ", S ", problem.keys, ", D ",
                     problem.key_features, ", Dv ", problem.value_features,
                     "\noptions: ", describe_options(problem, own_offsets),
                     "\ntensors: ", describe_tensors(problem), "\n");
}

}  // namespace attentile
