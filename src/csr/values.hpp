// Checks what the indices of a call's sparse matrices hold.
#pragma once

#include <cstdint>
#include <functional>

#include "csr/problem.hpp"

namespace attentile::csr {

// Gives the first elements of an array in host memory, where they stay until the check ends.
using OnHost = std::function<Array(const Array& array, int64_t count)>;

void check_indices(const Problem& problem, const OnHost& on_host);

}  // namespace attentile::csr
