// A valid call of attention over packed sequences.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"

namespace attentile {

struct VarlenProblem {
  // All the tokens as one batch item. Its band is each sequence's own, and the batch strides of its
  // query offsets, slopes and slopes' gradient lead from one sequence to the next.
  AttentionProblem tokens;
  int64_t sequences = 0;
  int64_t longest_queries = 0;
  int64_t longest_keys = 0;
  bool shares_offsets = false;
  bool has_query_offset = false;
};

}  // namespace attentile
