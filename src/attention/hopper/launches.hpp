// The Hopper attention kernels, and what their launches share.
#pragma once

#include <cuda.h>

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/hopper_plan.hpp"

namespace attentile::cuda::hopper {

void launch_forward(const LaunchArguments& args, const HopperLaunch& launch);
void launch_query_gradient(const LaunchArguments& args, const HopperLaunch& launch);
void launch_key_major(const LaunchArguments& args, const HopperLaunch& launch);
void launch_key_major_wide(const LaunchArguments& args, const HopperLaunch& launch);
void launch_bias_gradient(const LaunchArguments& args, const HopperBiasGradientLaunch& launch);
void launch_query_sum_conversion(const LaunchArguments& args);

// The maps of the tensors that the call has; the others are zero.
struct TensorMaps {
  CUtensorMap q{}, k{}, v{}, grad_out{}, bias{};

  TensorMaps(const LaunchArguments& args, int query_rows, int key_rows, int bias_rows);
};

// Returns the launch's counter, which will be zero when it starts; null if the launch has none.
int* start_counter(const LaunchArguments& args, const HopperLaunch& launch);

}  // namespace attentile::cuda::hopper
