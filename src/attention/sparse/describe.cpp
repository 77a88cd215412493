#include "attention/plan.hpp"
#include "attention/sparse/plan.hpp"
#include "base/failure.hpp"

namespace attentile {

std::string describe(const SparseAttentionProblem& problem) {
  const auto& [dense, lists] = problem;
  return concatenate(describe(dense), "lists: Hi ", lists.heads, ", N ", lists.entries,
                     ", blocks of ", lists.block_queries, " x ", lists.block_keys,
                     dense.values_in_keys ? ", values in the keys\n" : "\n");
}

}  // namespace attentile
