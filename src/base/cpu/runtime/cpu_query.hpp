// What this machine's processor offers.
#pragma once

#include <cstdint>
#include <vector>

#include "base/device_info.hpp"

namespace attentile::cpu {

// From the slowest to the fastest; never empty.
std::vector<InstructionSet> supported_instruction_sets();

// The cores that the calling thread may run on.
int64_t default_threads();

}  // namespace attentile::cpu
