#include "base/gpu_build.hpp"

#include <dlfcn.h>

#include "base/failure.hpp"

namespace attentile {
namespace {

bool holds(const GpuBuild& build, const auto&... name) {
  return concatenate(",", build.code, ",").find(concatenate(",", name..., ",")) !=
         std::string::npos;
}

// Machine code runs on later cards of the same generation.
bool has_machine_code(const GpuBuild& build, int capability) {
  for (int older = capability / 10 * 10; older <= capability; ++older) {
    if (holds(build, "sm_", older)) return true;
  }
  return false;
}

}  // namespace

std::string cuda_version_text(int version) {
  return concatenate(version / 1000, ".", version % 1000 / 10);
}

// It asks the driver itself, because a build for the CPU alone has no CUDA runtime to ask.
int driver_cuda_version() {
  static const int kVersion = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void* const get_version = driver == nullptr ? nullptr : dlsym(driver, "cuDriverGetVersion");
    int version = 0;
    if (get_version != nullptr) reinterpret_cast<int (*)(int*)>(get_version)(&version);
    return version;
  }();
  return kVersion;
}

Mismatch driver_mismatch(const GpuBuild& build, int driver_version) {
  if (driver_version == 0 || driver_version / 1000 >= build.cuda_version / 1000) return {};
  return {concatenate(
              "attentile was built with CUDA ", cuda_version_text(build.cuda_version),
              ", but the driver supports only CUDA ", cuda_version_text(driver_version),
              ", so update the driver",
              driver_version >= 12000 ? " or install a build that was made with CUDA 12.9" : ""),
          false};
}

Mismatch card_mismatch(const GpuBuild& build, int driver_version, int device, int capability) {
  const std::string card = concatenate("cuda:", device, " is sm", capability);
  if (capability < 80) return {card + ", but attentile needs sm80 (Ampere) or later", false};

  const bool lacks_hopper = capability == 90 && !holds(build, "sm_90a");
  if (!lacks_hopper && has_machine_code(build, capability)) return {};
  const std::string remedy =
      concatenate("build attentile again with ATTENTILE_CUDA_CARDS=", capability / 10 * 10);
  if (lacks_hopper || !holds(build, "compute_80")) {
    return {concatenate(card, ", but this build has no kernels for it, so ", remedy), false};
  }
  if (driver_version < build.cuda_version) {
    return {concatenate(card, ", for which this build has only PTX of CUDA ",
                        cuda_version_text(build.cuda_version), ", which a driver for CUDA ",
                        cuda_version_text(driver_version),
                        " cannot compile, so update the driver or ", remedy),
            false};
  }
  return {concatenate(card, ", for which this build has only PTX, so each kernel's first call ",
                      "waits seconds for the driver to compile it, unless you ", remedy),
          true};
}

}  // namespace attentile
