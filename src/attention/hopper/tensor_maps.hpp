// How the copy engine sees the operands of an attention call.
#pragma once

#include <cuda.h>

#include "attention/gpu/launch_arguments.hpp"

namespace attentile::cuda::hopper {

// The maps of the tensors that the call has; the others are zero.
struct TensorMaps {
  CUtensorMap q{}, k{}, v{}, grad_out{}, bias{};

  TensorMaps(const LaunchArguments& args, int query_rows, int key_rows, int bias_rows);
};

}  // namespace attentile::cuda::hopper
