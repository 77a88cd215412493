#include "delta/checks.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"

namespace attentile::delta {

void require_within_sums(const char* name, double number, ElementType type) {
  using Limits = std::numeric_limits<float>;
  const double size = std::abs(number);
  if (type == ElementType::float64 || size == 0) return;
  if (size >= Limits::min() && size <= Limits::max()) return;
  fail(Fault::unsupported, name, " is ", number,
       "; unless q is float64 it must be 0 or of a size from ", Limits::min(), " to ",
       Limits::max());
}

void require_last_axes(const Argument& argument, const Shape& full, int exact_axes) {
  for (int axis = 0; argument.present() && axis < exact_axes; ++axis) {
    if (axis >= argument.rank() || argument.size_from_end(axis) != full.from_end(axis)) {
      require_shape(argument, full);
    }
  }
  require_broadcasts_to(argument, full);
}

void require_features(const Argument& k, const Argument& v, const char* condition) {
  for (const auto& [tensor, most] : {std::pair{k, DeltaProblem::kMostKeyFeatures},
                                     std::pair{v, DeltaProblem::kMostValueFeatures}}) {
    const int64_t features = tensor.size_from_end(0);
    if (features >= 1 && features <= most) continue;
    fail(Fault::unsupported, tensor.name(), " has ", features, " features; ", condition,
         "expected 1 to ", most);
  }
}

int64_t count_sequences(const Argument& cu_seqlens, const Shape& batch) {
  const int64_t items = std::accumulate(batch.begin(), batch.end(), int64_t{1}, std::multiplies());
  if (!cu_seqlens.present()) return items;
  require_type(cu_seqlens, {ElementType::int32, ElementType::int64});
  if (cu_seqlens.rank() != 1 || cu_seqlens.empty()) {
    fail(Fault::invalid_argument, "cu_seqlens has shape ", cu_seqlens.shape(),
         "; expected [sequences + 1]");
  }
  if (items != 1) {
    fail(Fault::invalid_argument, "q, k and v have batch shape ", batch,
         "; with cu_seqlens, expected one item whose tokens hold all sequences");
  }
  return cu_seqlens.size_from_end(0) - 1;
}

Shape states_of(const Shape& batch_and_heads, const attentile_tensor& cu_seqlens) {
  const Argument offsets("cu_seqlens", &cu_seqlens);
  if (!offsets.present()) return batch_and_heads;
  check_view(offsets);
  const Shape sequences = {std::max<int64_t>(offsets.size_from_end(0) - 1, 0)};
  if (batch_and_heads.rank() == 0) return sequences;
  return sequences.followed_by({batch_and_heads.from_end(0)});
}

void require_within_limits(const DeltaProblem& problem) {
  if (problem.tokens > DeltaProblem::kMostTokens) {
    fail(Fault::unsupported, "q has ", problem.tokens, " tokens; the limit is 2^30");
  }
  const int64_t heads = std::max<int64_t>(
      {problem.key_heads, problem.value_heads, problem.value_heads * problem.queries_per_state, 1});
  if (std::max<int64_t>(problem.sequences, 1) <= DeltaProblem::kMostStates / heads) return;
  fail(Fault::unsupported, "the call has ", problem.sequences, " sequences of ", heads,
       " heads; the limit is 2^30 heads in all");
}

Layout listed_layout(const Argument& argument, int inner_axes) {
  if (!argument.present()) return {};
  Layout layout = layout_of(argument, {}, inner_axes);
  layout.batch[0] = argument.stride_from_end(argument.rank() - 1);
  return layout;
}

}  // namespace attentile::delta
