// A pass of any of the product operations, as at most two products.
#pragma once

#include <array>
#include <span>

#include "products/product.hpp"

namespace attentile::products {

inline constexpr size_t kMaxProducts = 2;

struct Problem {
  struct NamedProduct {
    const char* result = "";
    Product product;
  };

  ElementType type = ElementType::absent;
  const char* first_input = "";
  // A result with no element has no product.
  size_t count = 0;
  std::array<NamedProduct, kMaxProducts> storage;

  std::span<const NamedProduct> products() const { return {storage.data(), count}; }
};

using CallData = std::array<ProductData, kMaxProducts>;

}  // namespace attentile::products
