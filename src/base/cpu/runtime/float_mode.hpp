// The processor's floating-point modes and flags.
#pragma once

#include <cstdint>

namespace attentile::cpu {

// Many x86 processors take a hundred cycles over each denormal, and tiny weights would make them
// common. So a loop over such weights has its denormal results flushed to zero, and must scale
// whatever else could be that small. Denormal inputs always count, and AArch64 never flushes.
enum class Denormals : uint8_t { kept, flushed };

// While it lives, this thread rounds to nearest and traps nothing.
class FloatMode {
 public:
  explicit FloatMode(Denormals denormals);
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  uint64_t saved_;
};

// Notices overflows at no cost to the arithmetic, by the flag that the processor keeps for them.
// An input that is NaN or infinite does not count as an overflow.
class OverflowWatch {
 public:
  OverflowWatch();

  // Whether this thread has had one since the watch began.
  bool noticed() const;
};

}  // namespace attentile::cpu
