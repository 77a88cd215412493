// Checks the values of linear attention's lengths and decays.
#pragma once

#include <cstddef>
#include <functional>

#include "linear/validate.hpp"

namespace attentile {

// `on_host` gives the address of a tensor's first element, in the tensor or in a copy of it that
// lasts until the next call. A decay of NaN passes, and reaches the output.
void check_values(const ValidatedLinear& call,
                  const std::function<const std::byte*(const Argument&)>& on_host);

}  // namespace attentile
