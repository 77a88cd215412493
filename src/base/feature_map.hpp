// The function that is applied to each element of q and k, numbered as in the C ABI.
#pragma once

#include <cstdint>

namespace attentile {

enum class FeatureMap : int32_t { none, relu, elu_plus_one };

constexpr const char* name_of(FeatureMap map) {
  constexpr const char* kNames[] = {"none", "relu", "elu+1"};
  return kNames[static_cast<int>(map)];
}

}  // namespace attentile
