#include "linear/as_delta.hpp"
#include "linear/steps.hpp"

namespace attentile {

PackedLayout lay_out_packed(const LinearProblem& problem, const LinearData& data, Sweep dense,
                            const SweepTiling& tiling, WorkspaceBuffers& buffers) {
  const int64_t tokens = problem.keys;
  const int64_t count = problem.sequences;
  PackedLayout layout;
  layout.sequences = {as_delta(problem), as_delta(data)};
  layout.stretch_tokens = dense.trace_part_tokens();

  // The lengths are unknown, so this plans for sequences that are equally long.
  dense.batch.sizes[0] = count;
  dense.tokens = ceil_div(tokens, larger<int64_t>(count, 1));
  choose_segments(dense, tiling);
  int64_t length = dense.segments > 1 ? dense.segment_tokens : tokens;
  if (problem.type() == ElementType::float32) {
    length = smaller(length, tiling.longest_segment * kChunkTokens);
  }
  if (length < tokens) {
    layout.segment_tokens = static_cast<int>(round_up<int64_t>(length, layout.stretch_tokens));
  }

  const auto runs_of = [&](int64_t each) { return count == 0 ? 0 : tokens / each + count; };
  layout.segments = runs_of(layout.segment_tokens);
  if (problem.layouts.grad_log_decay.present()) layout.stretches = runs_of(layout.stretch_tokens);
  layout.runs = reinterpret_cast<TokenRun*>(
      buffers.take({layout.segments + layout.stretches, sizeof(TokenRun)}));
  layout.first_segments = reinterpret_cast<int*>(buffers.take({count + 1, sizeof(int)}));
  return layout;
}

PackedLeftovers leftovers_of(const LinearProblem& problem, const LinearData& data) {
  PackedLeftovers step;
  step.sequences = {as_delta(problem), as_delta(data)};
  const auto add = [&](const Layout& layout, void* first, int64_t heads, int64_t columns,
                       int64_t state_rows = -1) {
    if (!layout.present()) return;
    step.results[step.count++] = {
        {first, {layout.batch[0], layout.head, layout.row}, layout.column, layout.type},
        static_cast<int>(heads),
        static_cast<int>(columns),
        static_cast<int>(state_rows)};
  };
  const LinearOperands<Layout>& layouts = problem.layouts;
  const int64_t heads = problem.key_heads;
  const int64_t features = problem.key_features;
  const int64_t values = problem.value_features;
  if (!problem.backward) {
    add(layouts.out, data.out, problem.query_heads, values);
    add(layouts.denominators, data.denominators, problem.query_heads, 1);
    add(layouts.final_kv, data.final_kv, heads, values, features);
    add(layouts.final_k_sum, data.final_k_sum, heads, 1, features);
    return step;
  }
  add(layouts.grad_q, data.grad_q, problem.query_heads, features);
  add(layouts.grad_k, data.grad_k, heads, features);
  add(layouts.grad_v, data.grad_v, heads, values);
  add(layouts.grad_log_decay, data.grad_log_decay, heads, 1);
  add(layouts.grad_initial_kv, data.grad_initial_kv, heads, values, features);
  add(layouts.grad_initial_k_sum, data.grad_initial_k_sum, heads, 1, features);
  return step;
}

}  // namespace attentile
