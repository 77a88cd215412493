// A float32 sum can overflow although a small scale would bring it back into range.
#pragma once

#include "base/element_type.hpp"

namespace attentile {

// Looking for such sums takes time, so the usual scales, such as 1 / D, are spared it.
ATTENTILE_HOST_DEVICE bool needs_overflow_redo(ElementType type, double scale) {
  return type != ElementType::float16 && larger(scale, -scale) < 0x1p-12;
}

}  // namespace attentile
