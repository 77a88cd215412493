// What an operation is planned for.
#pragma once

#include <string_view>
#include <variant>

#include "base/device_info.hpp"

namespace attentile {

struct GpuTarget {
  GpuInfo gpu;
  std::string_view forced_family;  // empty: the fastest kernel that takes the call
  bool decode_asked = false;       // ATTENTILE_KERNEL is decode: that kernel takes all that it can
};

using Target = std::variant<CpuInfo, GpuTarget>;

}  // namespace attentile
