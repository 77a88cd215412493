// Starts the kernels of one product.
#pragma once

#include <cstddef>

#include "products/hopper_plan.hpp"
#include "products/schedule.hpp"

namespace attentile::cuda::products_kernels {

void launch_portable_product(const products::Product& product, const products::Schedule& schedule,
                             const products::ProductData& data, std::byte* workspace, void* stream);

void launch_hopper_product(const products::Product& product, const products::HopperKernel& kernel,
                           const products::ProductData& data, void* stream);

// Follows the kernel that wrote the product, where needs_overflow_redo() says so.
void launch_overflow_redo(const products::Product& product, const products::ProductData& data,
                          void* stream);

}  // namespace attentile::cuda::products_kernels
