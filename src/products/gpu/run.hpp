// Products on a GPU. Includes no CUDA header.
#pragma once

#include <cstddef>

#include "base/cuda/runtime/device.hpp"
#include "products/plan.hpp"

namespace attentile::cuda {

void run_products(const products::CallData& data, const products::GpuPlan& plan,
                  std::byte* workspace, const Queue& queue);

}  // namespace attentile::cuda
