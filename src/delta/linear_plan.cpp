#include "delta/linear_plan.hpp"

#include "base/staging.hpp"

namespace attentile {
namespace {

using Layouts = DeltaOperands<Layout>;

bool tracks_sums(const DeltaProblem& problem) {
  const Layouts& layouts = problem.layouts;
  return problem.normalize || layouts.final_sum.present() || layouts.grad_final_sum.present() ||
         layouts.grad_initial_sum.present();
}

Layout dense_layout(ElementType type, const MatrixShape& shape, int64_t pitch) {
  Layout layout{type, kVectorBytes, {}, shape.rows * pitch, pitch, 1};
  int64_t stride = shape.heads * layout.head;
  for (int axis = shape.batch.axes - 1; axis >= 0; --axis) {
    layout.batch[axis] = stride;
    stride *= shape.batch.sizes[axis];
  }
  return layout;
}

}  // namespace

bool LinearStandIns::needed_by(const DeltaProblem& problem) {
  return problem.queries_per_state != 1 || problem.feature_map != FeatureMap::none ||
         problem.layouts.key_lengths.present() || tracks_sums(problem);
}

LinearStandIns::LinearStandIns(DeltaProblem& problem, WorkspaceLayout& workspace)
    : given(problem),
      heads(problem.value_heads * larger<int64_t>(problem.queries_per_state, 1)),
      has_sums(tracks_sums(problem)) {
  // The terms of a quotient may not fit float16, and those of its gradient cancel.
  const ElementType type = given.normalize ? ElementType::float32 : given.type();
  const bool widens = type != given.type();
  const bool maps = given.feature_map != FeatureMap::none;
  const bool regroups = given.queries_per_state != 1;
  const bool copies_keys = widens || regroups || given.layouts.key_lengths.present();
  const bool copies_queries = widens || given.queries_per_state == 0;

  problem.key_heads = problem.value_heads = heads;
  problem.value_features += has_sums ? 1 : 0;
  problem.queries_per_state = 1;
  problem.feature_map = FeatureMap::none;
  problem.normalize = false;

  struct Operand {
    Layout Layouts::*layout;
    int64_t DeltaOperands<int64_t>::*offset;
    bool wanted;
  };
  const auto replace = [&](ElementType own_type, const MatrixShape& shape,
                           std::initializer_list<Operand> operands) {
    const int64_t pitch = shape.columns > 0 ? padded_columns(shape.columns, own_type) : 1;
    const int64_t items = given.packed() ? shape.batch.sizes[0] : given.batch.count();
    for (const auto& [layout, offset, wanted] : operands) {
      if (!wanted) continue;
      offsets.*offset = workspace.reserve({items, heads, shape.rows, pitch, size_of(own_type)});
      problem.layouts.*layout = layouts.*layout = dense_layout(own_type, shape, pitch);
    }
  };
  const Layouts& has = given.layouts;
#define ATTENTILE_IF(name, wanted) \
  { &Layouts::name, &DeltaOperands<int64_t>::name, wanted }
#define ATTENTILE_GIVEN(name) ATTENTILE_IF(name, has.name.present())
  const MatrixShape like_k{given.batch, heads, given.tokens, given.key_features};
  const MatrixShape like_v{given.batch, heads, given.tokens, problem.value_features};
  if (copies_queries || maps)
    replace(type, like_k, {ATTENTILE_IF(q, true), ATTENTILE_GIVEN(grad_q)});
  if (copies_keys || maps) replace(type, like_k, {ATTENTILE_IF(k, true), ATTENTILE_GIVEN(grad_k)});
  if (copies_keys || has_sums)
    replace(type, like_v, {ATTENTILE_IF(v, true), ATTENTILE_GIVEN(grad_v)});
  if (copies_queries || has_sums) {
    replace(type, like_v,
            {ATTENTILE_IF(out, !given.backward), ATTENTILE_IF(grad_out, given.backward)});
  }
  if (copies_keys) {
    replace(ElementType::float32, like_k,
            {ATTENTILE_GIVEN(feature_log_decay), ATTENTILE_GIVEN(grad_feature_log_decay)});
    replace(ElementType::float32, {given.batch, heads, given.tokens, 0},
            {ATTENTILE_GIVEN(log_decay), ATTENTILE_GIVEN(grad_log_decay)});
  }
  if (regroups || has_sums) {
    MatrixShape states{given.batch, heads, given.key_features, problem.value_features};
    if (given.packed()) states.batch.sizes[0] = given.sequences;
#define ATTENTILE_STATE(name) \
  ATTENTILE_IF(name##_state, has.name##_state.present() || has.name##_sum.present())
    replace(ElementType::float32, states,
            {ATTENTILE_STATE(initial), ATTENTILE_STATE(final), ATTENTILE_STATE(grad_final),
             ATTENTILE_STATE(grad_initial)});
#undef ATTENTILE_STATE
  }
#undef ATTENTILE_GIVEN
#undef ATTENTILE_IF
}

}  // namespace attentile
