// Finds what a call is planned for: the device, and the kernel family that ATTENTILE_KERNEL forces.
#pragma once

#include <cstdint>
#include <string>

#include "base/target.hpp"
#include "base/validation/argument.hpp"

namespace attentile::api {

// Without CUDA, find_target refuses every GPU, and `if constexpr` on this drops the calls that
// nothing defines.
#ifdef ATTENTILE_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

// `threads` is attentile_context's.
Target find_target(DeviceId device, int64_t threads);

// Lines of "name: value" on every device that calls could run on.
std::string describe_machine();

}  // namespace attentile::api
