// Checks of the options that several operations have.
#pragma once

#include <cmath>
#include <cstdint>

#include "attentile/attentile.h"
#include "base/failure.hpp"
#include "base/feature_map.hpp"

namespace attentile {

void require_option(bool holds, const char* name, const auto& value, const auto&... expected) {
  if (!holds) fail(Fault::invalid_argument, name, " is ", value, "; expected ", expected...);
}

inline void require_unset(const char* name, int32_t reserved) {
  require_option(reserved == 0, name, reserved, "0");
}

double scale_or(const auto& args, double fallback) {
  const double scale = args.has_scale != 0 ? args.scale : fallback;
  require_option(std::isfinite(scale), "scale", scale, "a finite number");
  return scale;
}

inline FeatureMap read_feature_map(int32_t map) {
  require_option(map >= ATTENTILE_NO_FEATURE_MAP && map <= ATTENTILE_ELU_PLUS_ONE, "feature_map",
                 map, "an attentile_feature_map");
  return static_cast<FeatureMap>(map);
}

}  // namespace attentile
