// The kernels of V:N:M matrices.
#pragma once

#include "vnm/cell_walk.hpp"
#include "vnm/product.hpp"

namespace attentile::cuda::vnm_kernels {

void launch_walk(const vnm::CellWalk& walk, void* stream);
void launch_expansion(const vnm::CellWalk& walk, void* stream);
void launch_nan_redo(const vnm::NanRedo& step, void* stream);

void launch_hopper_product(const vnm::Product& product, void* stream);

// Fills in product.prepared, which the two below read.
void launch_preparation(const vnm::Product& product, void* stream);

void launch_portable_product(const vnm::Product& product, void* stream);
void launch_float32_product(const vnm::Product& product, void* stream);

}  // namespace attentile::cuda::vnm_kernels
