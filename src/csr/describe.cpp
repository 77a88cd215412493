// The text that explain gives for a call on CSR matrices.
#include <string>

#include "base/failure.hpp"
#include "csr/plan.hpp"

namespace attentile::csr {
namespace {

std::string line(const auto&... parts) { return concatenate("step: ", parts..., "\n"); }

struct DescribeStep {
  const char* accumulators;

  std::string operator()(const Copy& step) const { return describe_copy(step.name, step.reason); }
  std::string operator()(const Compress& step) const {
    return line(step.counts ? "count each row's nonzeros" : "store the nonzeros");
  }
  std::string operator()(const Expand& /*step*/) const { return line("write dense rows"); }
  std::string operator()(const Sort& step) const {
    return line("sort ", step.x.capacity, " entries", step.transpose ? " into the transpose" : "");
  }
  std::string operator()(const Sample& /*step*/) const { return line("look each entry up"); }
  std::string operator()(const SparseProduct& step) const {
    return line("CSR x CSR, ", step.counts ? "counting" : "values",
                "\naccumulators: for each row, ", accumulators);
  }
  std::string operator()(const OperandGradient& step) const {
    return line("the gradient of ", step.left ? "a" : "b");
  }
  std::string operator()(const DenseProduct& step) const {
    return line("CSR x dense, gathering rows of ", step.y.width);
  }
  std::string operator()(const SampledProduct& step) const {
    return line("a dot product of ", step.x.width, " for each entry");
  }
};

std::string describe_steps(const std::vector<Step>& steps, const char* accumulators) {
  std::string text;
  for (const Step& step : steps) text += std::visit(DescribeStep{accumulators}, step);
  return text;
}

}  // namespace

std::string describe(const Problem& problem) {
  constexpr const char* kFormats[] = {"absent", "dense", "CSR", "COO"};
  std::string text = concatenate("type: ", name_of(problem.a.type()), "\n");
  for (const Matrix* matrix : {&problem.a, &problem.b, &problem.out}) {
    if (!matrix->present()) continue;
    text += concatenate(matrix->name, ": ", kFormats[static_cast<int>(matrix->format)], " ",
                        matrix->shape);
    if (matrix->sparse.values.present()) {
      text += concatenate(", ", matrix->sparse.capacity, " entries");
    }
    text += "\n";
  }
  return text;
}

std::string describe(const CpuPlan& plan) {
  return concatenate(
      "kernel: ", name_of(plan.instruction_set), "\nthreads: ", plan.workers, "\n",
      describe_steps(plan.steps(nullptr), "a sorted list, a dense row, or a hash table"));
}

std::string describe(const GpuPlan& plan) {
  return "kernel: sm80, which serves every GPU\n" +
         describe_steps(plan.steps(nullptr),
                        "a sort in a warp, a dense row in a warp, or a bitmap in a block");
}

}  // namespace attentile::csr
