// The entry point that is built once for each instruction set.
#pragma once

#include <cstdint>

#include "attention/merge/problem.hpp"
#include "base/cpu/runtime/each_build.hpp"
#include "base/key_range.hpp"

namespace attentile::cpu {

ATTENTILE_IN_EACH_BUILD(void merge_rows(const MergeProblem& problem, const MergeData& data,
                                        Range<int64_t> rows))

}  // namespace attentile::cpu
