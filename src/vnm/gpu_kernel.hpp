// Picks the GPU kernel of a product, its tile, and the ways in which it moves its operands.
#pragma once

#include <cstdint>

#include "base/target.hpp"
#include "vnm/product.hpp"

namespace attentile::vnm {

// Whether each row is contiguous, and made of aligned pieces of so many bytes.
bool has_rows_of(int64_t bytes, const Layout& layout, int64_t columns);

// Whether Hopper's copy engine can address a matrix whose rows start at whole vectors.
bool has_map(const Layout& layout, int64_t rows, int64_t columns);

// Why Hopper's kernel declines; null if it does not.
const char* hopper_objection(const GpuTarget& target, ElementType type);

// These fill in the rest of a product whose operands are in place.
void fit_to_hopper(Product& product, const GpuInfo& gpu);
void fit_to_portable(Product& product, const GpuInfo& gpu);

}  // namespace attentile::vnm
