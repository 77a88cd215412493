// Division by a number that the host knows, in two instructions.
#pragma once

#include <bit>
#include <cstdint>

#include "base/host_device.hpp"

namespace attentile {

// For a divisor of at least 1 and dividends of at least 0.
class Divisor {
 public:
  Divisor() : Divisor(1) {}
  explicit Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        factor_(static_cast<uint32_t>(ceil_div<int64_t>(int64_t{1} << shift_, value))) {}

  ATTENTILE_HOST_DEVICE int value() const { return value_; }

  struct Result {
    int quotient;
    int remainder;
  };

  ATTENTILE_HOST_DEVICE Result divide(int dividend) const {
    const auto quotient =
        static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(dividend) >> shift_);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_;
  int shift_;
  uint32_t factor_;
};

}  // namespace attentile
