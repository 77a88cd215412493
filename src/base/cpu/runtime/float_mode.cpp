#include "base/cpu/runtime/float_mode.hpp"

#include <cfenv>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace attentile::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kPlain = _MM_MASK_MASK;
constexpr uint64_t kFlush = _MM_FLUSH_ZERO_ON;
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kPlain = 0;
constexpr uint64_t kFlush = 0;  // FPCR.FZ would flush the inputs too
uint64_t read_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint64_t kPlain = 0;
constexpr uint64_t kFlush = 0;
uint64_t read_mode() { return 0; }
void write_mode(uint64_t /*mode*/) {}
#endif

}  // namespace

FloatMode::FloatMode(Denormals denormals) : saved_(read_mode()) {
  write_mode(kPlain | (denormals == Denormals::flushed ? kFlush : 0));
}

FloatMode::~FloatMode() { write_mode(saved_); }

// Clearing is much slower than testing.
OverflowWatch::OverflowWatch() {
  if (noticed()) std::feclearexcept(FE_OVERFLOW);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the constructor's work
bool OverflowWatch::noticed() const { return std::fetestexcept(FE_OVERFLOW) != 0; }

}  // namespace attentile::cpu
