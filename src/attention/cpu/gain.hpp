// Keeps sums within the range of Real. Each pass multiplies one factor of its terms by a power of
// two, which rounds nothing, and divides its results by it: going forward the weights, and going
// backward the given gradients.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "base/cpu/simd/run.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The first attempt has a high gain, so that no term that matters is flushed to zero. If anything
// overflows, a second with a low gain replaces just the results that are not finite. So no row's
// bits depend on whether another needed it.
enum class Attempt : uint8_t { first, repair };

// Weights are at most 1, so going forward a low gain need only make room for a segment's count.
template <typename Real>
constexpr int gain_exponent(Pass pass, Attempt attempt) {
  constexpr int kWidening = sizeof(Real) == 4 ? 1 : 8;  // of the exponent's range
  if (attempt == Attempt::first) return 48 * kWidening;
  return pass == Pass::forward ? -16 : -64 * kWidening;
}

template <typename Real>
Real gain_of(Pass pass, Attempt attempt) {
  return static_cast<Real>(__builtin_ldexp(1, gain_exponent<Real>(pass, attempt)));
}

// As write_run, but only where the target is not finite.
template <typename Real>
void repair_run(const Real* values, int64_t count, Real factor, Run target) {
  for (int64_t first = 0; first < count; first += kLanes<Real>) {
    const int64_t some = smaller(count - first, kLanes<Real>);
    Real lanes[kLanes<Real>];
    read_run(target.from(first), some, lanes);
    store(lanes, is_finite(load(lanes)) ? load(lanes) : load(values + first) * factor);
    write_run<Real>(lanes, some, 1, target.from(first));
  }
}

// One attempt at a backward pass, which all its workers share.
template <typename Real>
class BackwardAttempt {
 public:
  explicit BackwardAttempt(Attempt attempt)
      : attempt_(attempt), gain_(gain_of<Real>(Pass::backward, attempt)) {}

  bool first() const { return attempt_ == Attempt::first; }
  Real gain() const { return gain_; }
  int exponent() const { return gain_exponent<Real>(Pass::backward, attempt_); }
  bool needs_repair() const { return needs_repair_.raised(); }

  // Writes values that the gain has been taken out of. They are read in whole vectors.
  void write(const Real* values, int64_t count, Real factor, Run target) const {
    attempt_ == Attempt::first ? write_run(values, count, factor, target)
                               : repair_run(values, count, factor, target);
  }

  // For a sum that still has the gain.
  void write_sum(double sum, Run target) {
    if (!__builtin_isfinite(sum)) report_overflow();
    const Real lanes[kLanes<Real>] = {static_cast<Real>(sum / gain())};
    write(lanes, 1, 1, target);
  }

  void report_overflow() { needs_repair_.raise(); }

 private:
  Attempt attempt_;
  Real gain_;
  SharedFlag needs_repair_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
