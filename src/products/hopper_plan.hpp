// Whether and how the Hopper kernel takes a product.
#pragma once

#include <optional>

#include "base/target.hpp"
#include "products/box_maps.hpp"
#include "products/hopper_schedule.hpp"

namespace attentile::products {

struct HopperKernel {
  HopperSchedule schedule;
  BoxMaps maps;
  int blocks = 0;
  // Whether these pass through the L2 cache without displacing the right factor.
  bool streams_left = false;
  bool streams_result = false;
};

// Nothing if it declines, and then `objection` says why.
std::optional<HopperKernel> plan_hopper_kernel(const Product& product, const GpuTarget& target,
                                               const char*& objection);

}  // namespace attentile::products
