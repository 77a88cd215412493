// When a GPU cuts a tile's sum into parts.
#pragma once

#include <algorithm>
#include <cstdint>

#include "products/schedule.hpp"

namespace attentile::products {

inline int64_t count_steps(const Product& product) {
  return product.summands.count *
         ceil_div<int64_t>(product.terms, terms_in_step(size_of(product.type)));
}

// `slots` is how many blocks the card runs at once.
inline int64_t count_parts(const Product& product, int64_t tiles, int64_t slots) {
  constexpr int64_t kFewestSteps = 16;
  constexpr int64_t kMostForSpeed = 64;
  // Past this many steps in one accumulator, its roundings would show in the result.
  const int64_t most_steps = product.type == ElementType::float32 ? 256 : 2048;
  const int64_t steps = count_steps(product);
  const int64_t for_speed = std::min({slots / tiles, steps / kFewestSteps, kMostForSpeed});
  return std::max({for_speed, ceil_div(steps, most_steps), int64_t{1}});
}

}  // namespace attentile::products
