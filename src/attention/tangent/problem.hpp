// A valid call for attention's tangents, as every back end sees it.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"

namespace attentile {

// The further tensors of the pass that gives the scores' tangents.
template <typename T>
struct ScoreOperands {
  T row_terms{};      // query head, query, a RowTerms
  T results[4] = {};  // query head, query, key; in the order of ScoreDerivatives
};

struct TangentProblem {
  // A dense backward call, which has grad_out if the scores' tangents are wanted.
  AttentionProblem primal;
  // The same call with tangents in place of the inputs, `out` and `lse`, so that the code
  // that reads or stages a tensor also serves its tangent. A tangent of zeros is absent.
  AttentionProblem tangent;
  ScoreOperands<Layout> scores;
  int64_t first_query = 0;  // for dropout

  bool of_scores() const { return scores.row_terms.present(); }
};

struct TangentData {
  AttentionData primal;
  AttentionData tangent;
  ScoreOperands<void*> scores;
};

}  // namespace attentile
