// The Hopper attention kernels, and what their launches share.
#pragma once

#include <cuda.h>

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/hopper_plan.hpp"

namespace attentile::cuda::sm90 {

void launch_forward(const Slice& slice, const Sm90Launch& launch);
void launch_query_gradient(const Slice& slice, const Sm90Launch& launch);
void launch_key_major(const Slice& slice, const Sm90Launch& launch);
void launch_key_major_wide(const Slice& slice, const Sm90Launch& launch);
void launch_bias_gradient(const Slice& slice, const Sm90BiasGradientLaunch& launch);
void launch_query_sum_conversion(const Slice& slice);

// The maps of the tensors that the call has; the others are zero.
struct TensorMaps {
  CUtensorMap q{}, k{}, v{}, grad_out{}, bias{};

  TensorMaps(const Slice& slice, int query_rows, int key_rows, int bias_rows);
};

// Returns the launch's counter, which will be zero when it starts; null if the launch has none.
int* start_counter(const Slice& slice, const Sm90Launch& launch);

}  // namespace attentile::cuda::sm90
