// Noticing results that are not finite, and raising and answering the Alarm.
#pragma once

#include <cstdint>

#include "attention/gpu/alarm.hpp"
#include "base/cuda/ptx/arithmetic.cuh"

namespace attentile::cuda {

// One instruction for each word of results.
template <typename Element>
class FiniteCheck {
 public:
  template <typename... Words>
  ATTENTILE_DEVICE void add(Words... words) {
    ((marks_ = add_times_zero<Element>(marks_, words)), ...);
  }

  ATTENTILE_DEVICE bool failed() const { return marks_ != 0; }

 private:
  uint32_t marks_ = 0;
};

// The low bits of a raised alarm count the blocks that have answered it.
inline constexpr unsigned long long kRaisedAlarm = 0xa7'7e'31'c5'9d'0b'00'00;
inline constexpr unsigned long long kAlarmAnswers = 0xffff;

ATTENTILE_DEVICE void raise_alarm(Alarm alarm) { *alarm.word = kRaisedAlarm; }

ATTENTILE_DEVICE void check_finite(Alarm alarm, float result) {
  if (!isfinite(result)) raise_alarm(alarm);
}

ATTENTILE_DEVICE bool is_raised(Alarm alarm) {
  return (*static_cast<volatile unsigned long long*>(alarm.word) & ~kAlarmAnswers) == kRaisedAlarm;
}

// is_raised() for every thread of a grid of fewer than 2^16 blocks. The last block to ask lowers
// the alarm, so that the next call in this workspace does not hear it.
ATTENTILE_DEVICE bool answer(Alarm alarm) {
  if (!is_raised(alarm)) return false;
  __syncthreads();
  if (threadIdx.x == 0 && atomicAdd(alarm.word, 1) == kRaisedAlarm + gridDim.x - 1) *alarm.word = 0;
  return true;
}

}  // namespace attentile::cuda
