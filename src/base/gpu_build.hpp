// Whether the GPU kernels of a build suit a machine's driver and cards, and if not, what to do.
#pragma once

#include <string>
#include <string_view>

namespace attentile {

// Versions of CUDA are numbered as CUDA numbers them: 12090 for 12.9.
struct GpuBuild {
  int cuda_version = 0;
  std::string_view code;  // as nvcc names it, such as "sm_80,compute_80,sm_90a"
};

struct Mismatch {
  std::string sentence;  // empty if there is no mismatch
  bool runs = true;
};

std::string cuda_version_text(int version);

// The newest CUDA that this machine's driver supports, or 0 if it has no driver.
int driver_cuda_version();

Mismatch driver_mismatch(const GpuBuild& build, int driver_version);
Mismatch card_mismatch(const GpuBuild& build, int driver_version, int device, int capability);

}  // namespace attentile
