#include "vnm/plan.hpp"

#include <algorithm>

#include "base/failure.hpp"

namespace attentile::vnm {
namespace {

// Twice this, and a tile more, still fits the kernels' 32-bit indices.
constexpr int64_t kLongestGpuAxis = 1'000'000'000;

class DescribeSteps final : public Runner {
 public:
  std::string text;
  bool hopper = false;

 private:
  using Runner::run;

  void run(const CellWalk& walk) override {
    constexpr const char* kNames[] = {"sum the columns' magnitudes", "choose the columns",
                                      "choose and pack the values",  "expand to dense",
                                      "pick the kept elements",      "make rows contiguous"};
    text += concatenate("step: ", kNames[static_cast<int>(walk.kind)], "\n");
  }

  void run(const Product& product, std::byte* /*scratch*/, int64_t workers) override {
    constexpr const char* kNames[] = {"sparse x dense", "transposed sparse x dense",
                                      "dense x dense at the kept elements", "dense x dense"};
    text += concatenate("step: ", kNames[static_cast<int>(product.kind)], "\n");
    if (workers > 0) {
      text += concatenate("threads: ", workers, "\n");
      return;
    }
    hopper = product.tile < kFirstPortableTile;
    const GpuTile& tile = kGpuTiles[product.tile];
    const char* const own = product.kind == ProductKind::sparse ? "wgmma.sp" : "wgmma";
    const char* const portable = product.tile == kFloat32Tile ? "multiply-adds" : "mma.sp";
    text += concatenate("tiles: ", product.tile_rows, " x ", tile.columns, ", ", tile.stages,
                        " stages, ", hopper ? own : portable,
                        product.sharers > 1 ? ", in pairs\n" : "\n");
  }

  void run(const NanRedo& /*redo*/) override {
    text += "step: sum again what came out NaN, from the kept elements alone\n";
  }

  void note_copy(const char* name, const char* reason) override {
    text += describe_copy(name, reason);
  }
  void note_hopper_declined(const char* reason) override {
    text += concatenate("declined: sm90, because ", reason, "\n");
  }
};

Steps steps_for(const Problem& problem, const Target& target) {
  Steps steps{problem, target};
  Runner ignore;
  steps.workspace_bytes = steps.visit(problem.operands, nullptr, ignore);
  return steps;
}

std::string describe_operand(const Operand& operand) {
  const Format& format = operand.format;
  const std::string size = concatenate(format.rows, " x ", format.width);
  if (!operand.sparse()) return "dense " + size;
  return concatenate(operand.transposed ? "transposed " : "", "2:", format.m, " ", size, " in ",
                     format.blocks(), " blocks of rows");
}

}  // namespace

CpuPlan plan_for(const Problem& problem, const CpuInfo& cpu) { return {steps_for(problem, cpu)}; }

GpuPlan plan_for(const Problem& problem, const GpuTarget& target) {
  require_gpu_takes(target, problem.task == Task::product ? "a" : "source", problem.type());
  const auto& [a, b, out] = problem.operands;
  const int64_t longest = std::max({a.format.rows, a.format.width, b.format.rows, b.format.width});
  if (longest > kLongestGpuAxis) {
    fail(Fault::unsupported, "a matrix has ", longest, " rows or columns; the limit on a GPU is ",
         kLongestGpuAxis);
  }
  return {steps_for(problem, target)};
}

std::string describe(const Problem& problem) {
  const auto& [a, b, out] = problem.operands;
  return concatenate("problem: ", name_of(problem.type()), ", batch ", problem.items.count(), ", ",
                     describe_operand(a),
                     problem.task == Task::product ? " times " + describe_operand(b) : "", " to ",
                     describe_operand(out), "\n");
}

std::string describe(const Steps& plan) {
  DescribeSteps steps;
  plan.visit(plan.problem.operands, nullptr, steps);
  const auto* const cpu = std::get_if<CpuInfo>(&plan.target);
  const char* const on_gpu = steps.hopper ? "sm90" : "sm80";
  return concatenate("kernel: ", cpu != nullptr ? name_of(cpu->instruction_set) : on_gpu, "\n",
                     steps.text);
}

}  // namespace attentile::vnm
