// What a wave of lists adds to dK and dV, on its way to the KeySums in a deterministic call.
#pragma once

#include <cstdint>

#include "attention/sparse/gpu/launch_arguments.hpp"

namespace attentile::cuda::listed {

// Lists are numbered by item, then group of heads, then block of queries. A kernel must write the
// row of every key that a list of the wave names, with zeros if it is hidden.
struct KeyTerms {
  float* data = nullptr;
  Range<int> lists;
  int positions = 0;
  int columns = 0;  // those of dK, not yet scaled, and then those of dV

  ATTENTILE_HOST_DEVICE float* row(int list, int position) const {
    return data + (int64_t{list - lists.begin} * positions + position) * columns;
  }
};

void launch_term_sums(const Arguments& args, const KeyTerms& terms);

// Calls launch(terms) for each wave, and adds up what that writes.
template <typename Launch>
void for_each_wave(const Arguments& args, const KeyTermsPlan& plan, Launch launch) {
  const AttentionProblem& dense = args.problem.dense;
  const int64_t lists = count_lists(args.problem, args.plan);
  for (int64_t first = 0; first < lists; first += plan.wave_lists) {
    const KeyTerms terms{
        args.dense.scratch<float>(plan.offset),
        {static_cast<int>(first), static_cast<int>(smaller(first + plan.wave_lists, lists))},
        args.lists.positions(),
        static_cast<int>(dense.key_features + dense.value_features)};
    launch(terms);
    launch_term_sums(args, terms);
  }
}

}  // namespace attentile::cuda::listed
