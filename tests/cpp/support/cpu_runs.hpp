// Runs both passes of an attention case on a chosen number of CPU threads.
#pragma once

#include <cstdint>
#include <vector>

#include "support/attention_case.hpp"

namespace attentile::test {

// With a workspace full of NaN. The call is one of sparse attention if it has `lists`.
void run_on(int64_t threads, const AttentionCase& call, const attentile_key_lists* lists = nullptr,
            attentile_parallel_for parallel_for = nullptr);

std::vector<std::vector<double>> results_of(const AttentionCase& call);

// Expects the truth on each number of threads, with the same bits whichever worker does the work.
void expect_repeatable(const AttentionCase& call, const attentile_key_lists* lists,
                       const AttentionTruth& truth, const Sizes& thread_counts);

}  // namespace attentile::test
