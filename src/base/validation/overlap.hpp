// Whether strided views share memory. Interleaved views, such as the slices of a packed QKV buffer,
// do not, so comparing address ranges is not enough.
//
// The question is NP-hard in general. The search is exact up to a budget that views made by
// slicing and permuting stay far below; past it the answer is "no", so that a valid call is never
// refused.
#pragma once

#include <cstdint>

#include "base/validation/argument.hpp"

namespace attentile {

// The addresses from a view's lowest byte to just past its highest.
struct AddressRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool intersects(AddressRange other) const { return begin < other.end && other.begin < end; }
};

// In all three, the arguments have passed check_view() and are not empty.
AddressRange address_range(const Argument& argument);
bool overlaps_itself(const Argument& argument);
bool overlap(const Argument& a, const Argument& b);

}  // namespace attentile
