// Sums that overflowed before a small scale could bring them back into range.
#pragma once

#include <cmath>

#include "products/product.hpp"

namespace attentile::cuda {

// Looking for them takes time, so the usual scales, such as 1 / D, are spared it.
inline bool needs_overflow_redo(ElementType type, double scale) {
  return type != ElementType::float16 && std::abs(scale) < 0x1p-12;
}

// Follows the kernel that wrote the product.
void launch_overflow_redo(const products::Product& product, const products::ProductData& data,
                          void* stream);

}  // namespace attentile::cuda
