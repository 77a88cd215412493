// The softcaps for which the hardware's tanh is accurate enough, in a 16-bit call.
#pragma once

#include "base/host_device.hpp"

namespace attentile {

ATTENTILE_HOST_DEVICE bool is_quick_cap(float cap) { return cap >= 1 && cap <= 256; }

}  // namespace attentile
