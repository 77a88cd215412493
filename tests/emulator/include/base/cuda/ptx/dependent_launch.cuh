// Stands in for src/base/cuda/ptx/dependent_launch.cuh. Kernels run one after another.
#pragma once

namespace attentile::cuda {

inline void wait_for_earlier_kernels() {}
inline void let_next_kernel_start() {}

}  // namespace attentile::cuda
