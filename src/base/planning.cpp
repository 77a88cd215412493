#include "base/planning.hpp"

#include <algorithm>

#include "base/failure.hpp"

namespace attentile {

int64_t workers_for(double work, double least_work, int64_t threads) {
  return static_cast<int64_t>(std::clamp(work / least_work, 1.0, static_cast<double>(threads)));
}

void require_gpu_takes(const GpuTarget& target, const char* name, ElementType type) {
  if (type == ElementType::float64) {
    fail(Fault::unsupported, name, " has type float64; a GPU takes float32, float16 and bfloat16");
  }
  if (const int capability = target.gpu.compute_capability; capability < 80) {
    fail(Fault::unsupported, "the GPU is sm", capability, "; expected sm80 (Ampere) or later");
  }
}

const char* hopper_ruled_out(const GpuTarget& target) {
  if (target.gpu.compute_capability != 90) return "the GPU is not sm90";
  return target.forced_family == "sm80" ? "ATTENTILE_KERNEL is sm80" : nullptr;
}

std::string describe_copy(const char* name, const char* reason) {
  return concatenate("copy: ", name, " goes through the workspace, because ", reason, "\n");
}

std::string describe_gpu_family(const char* hopper_objection) {
  if (hopper_objection == nullptr) return "kernel: sm90\n";
  return concatenate("kernel: sm80\ndeclined: sm90, because ", hopper_objection, "\n");
}

}  // namespace attentile
