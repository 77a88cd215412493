// What `explain` says of a call of the delta rule, on any device.
#include "base/failure.hpp"
#include "delta/plan.hpp"

namespace attentile {

std::string describe(const DeltaProblem& problem) {
  std::string text =
      concatenate("problem: ", name_of(problem.type()), ", sequences ", problem.sequences, ", Hk ",
                  problem.key_heads, ", Hv ", problem.value_heads, ", L ", problem.tokens,
                  problem.packed() ? " in all" : "", ", D ", problem.key_features, ", Dv ",
                  problem.value_features, "\noptions: scale ", problem.scale,
                  problem.l2_norm ? ", l2_norm" : "", "\ntensors: q");
  for_each_delta_operand(
      [&](const char* name, const Layout& layout) {
        if (layout.present() && &layout != &problem.layouts.q) text.append(", ").append(name);
      },
      problem.layouts);
  return text + "\n";
}

}  // namespace attentile
