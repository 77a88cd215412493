#include "base/failure.hpp"
#include "select/plan.hpp"

namespace attentile::selection {

std::string describe(const Problem& problem) {
  return concatenate("problem: ", name_of(problem.type()), ", batch ", problem.batch.count(),
                     ", H ", problem.heads, ", L ", problem.queries, ", S ", problem.keys, ", D ",
                     problem.features, "\noptions: top ", problem.top_k, ", scale ", problem.scale,
                     problem.causal ? ", causal" : "",
                     problem.key_ranges.layout.present() ? ", key ranges" : "", "\n");
}

std::string describe(const CpuPlan& plan) {
  return concatenate("kernel: ", name_of(plan.instruction_set), "\ntiles: ", plan.block_queries,
                     " queries\nparts of the keys: ", plan.parts, "\nthreads: ", plan.workers, "\n",
                     plan.pairs ? "products: pairs of bfloat16\n" : "");
}

std::string describe(const GpuPlan& plan) {
  std::string text = describe_gpu_family(plan.hopper_objection);
  if (!plan.scores) return text + "scores: none are needed\n";
  text += concatenate("tiles: ", plan.slots.tile_columns, " heads of queries x ", plan.tile_keys,
                      " keys\nslabs: ", plan.slab_items * plan.slab_queries, " queries x ",
                      plan.slab_keys, " keys\nparts of the keys: ", plan.parts, "\n");
  return plan.key_obstacle == nullptr ? text : text + describe_copy("k", plan.key_obstacle);
}

}  // namespace attentile::selection
