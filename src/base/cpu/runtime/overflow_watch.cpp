#include "base/cpu/runtime/overflow_watch.hpp"

#include <cfenv>

namespace attentile::cpu {

// Clearing is much slower than testing.
OverflowWatch::OverflowWatch() {
  if (noticed()) std::feclearexcept(FE_OVERFLOW);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the constructor's work
bool OverflowWatch::noticed() const { return std::fetestexcept(FE_OVERFLOW) != 0; }

}  // namespace attentile::cpu
