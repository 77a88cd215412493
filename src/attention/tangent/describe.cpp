#include "attention/plan.hpp"
#include "attention/tangent/plan.hpp"
#include "attention/tangent/validate.hpp"

namespace attentile {

std::string describe(const TangentProblem& problem) {
  std::string names;
  for (const Operand* each : kMovingInputs) {
    if (!(problem.tangent.layouts.*each->layout).present()) continue;
    names.append(names.empty() ? "" : ", ").append(each->name);
  }
  return concatenate(describe(problem.primal), "tangents: ", names.empty() ? "none" : names, "\n");
}

}  // namespace attentile
