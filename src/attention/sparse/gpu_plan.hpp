// How a GPU runs a call of attention to listed keys.
#pragma once

#include <cstdint>

namespace attentile {

struct GpuSparsePlan {
  int64_t workspace_bytes = 0;
};

}  // namespace attentile
