// How a sparse product tells the dense ones that carry it out which terms it lacks.
#pragma once

#include <cstdint>

namespace attentile::emulator {

// In a left operand's registers, an element that is never multiplied. It is a NaN in both 16-bit
// types, and one that no arithmetic makes.
inline constexpr uint32_t kDroppedElement = 0xff93;

}  // namespace attentile::emulator
