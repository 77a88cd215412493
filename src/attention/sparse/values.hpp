// Checks the entries of the lists, which validation cannot see on a GPU.
#pragma once

#include "attention/sparse/problem.hpp"

namespace attentile {

// Throws Failure if an entry lies past the last block of keys. `indices` is in host memory.
void check_indices(const SparseAttentionProblem& problem, const void* indices);

}  // namespace attentile
