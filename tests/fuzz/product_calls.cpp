// Calls of the dense products.
#include <utility>

#include "call.hpp"

namespace attentile::fuzz {

void build_scores(Call& call) {
  auto& args = call.make<attentile_attention_scores_args>();
  const Sizes batch = call.batch();
  const Heads heads(call);
  const Sizes rows = join(batch, {heads.queries, call.size()});
  const int64_t keys = call.size();
  const int64_t features = call.size(1);
  call.set(args.q, join(rows, {features}));
  call.set(args.k, call.broadcast(join(batch, {heads.keys, keys, features}), 2));
  call.set(args.out, join(rows, {keys}));
  args.causal = call.choose.flag();
  args.no_fill = args.causal != 0 && call.choose.flag();
  args.feature_map = static_cast<int32_t>(call.choose.below(3));
  auto& gradients = call.make<attentile_attention_scores_gradients>();
  call.set_like(gradients.out, args.out);
  call.maybe_like(gradients.q, args.q);
  call.maybe_like(gradients.k, args.k);
  ATTENTILE_ADD_PASS(call, attentile_attention_scores, args);
  call.add_results(attentile_attention_scores_result, args);
  ATTENTILE_ADD_PASS(call, attentile_attention_scores_backward, args, gradients);
}

void build_triangular_matmul(Call& call) {
  auto& args = call.make<attentile_triangular_matmul_args>();
  const Sizes batch = call.batch();
  const Heads heads(call);
  int64_t rows = call.size();
  int64_t depth = call.size();
  const int64_t features = call.size();
  call.set(args.p, join(batch, {heads.queries, rows, depth}));
  args.transpose = call.choose.below(2);
  if (args.transpose != 0) std::swap(rows, depth);
  call.set(args.v, call.broadcast(join(batch, {heads.keys, depth, features}), 2));
  call.set(args.out, join(batch, {heads.queries, rows, features}));
  auto& gradients = call.make<attentile_triangular_matmul_gradients>();
  call.set_like(gradients.out, args.out);
  call.maybe_like(gradients.p, args.p);
  call.maybe_like(gradients.v, args.v);
  ATTENTILE_ADD_PASS(call, attentile_triangular_matmul, args);
  call.add_results(attentile_triangular_matmul_result, args);
  ATTENTILE_ADD_PASS(call, attentile_triangular_matmul_backward, args, gradients);
}

void build_batched_matmul(Call& call) {
  auto& args = call.make<attentile_batched_matmul_args>();
  const Sizes batch = call.batch();
  const int64_t rows = call.size();
  const int64_t depth = call.size();
  const int64_t columns = call.size();
  if (call.choose.flag()) {
    call.set(args.x, join({depth, rows}, batch));
    call.set(args.y, join(join({columns}, batch), {depth}));
    args.has_contracting_dims = args.has_batching_dims = 1;
    args.contracting_dims[1] = -1;
    args.batching_count = std::ssize(batch);
    for (int64_t axis = 0; axis < args.batching_count; ++axis) {
      args.batching_dims[0][axis] = axis + 2;
      args.batching_dims[1][axis] = axis + 1;
    }
  } else {
    call.set(args.x, join(batch, {rows, depth}));
    call.set(args.y, call.broadcast(join(batch, {depth, columns}), 2));
  }
  call.set(args.out, join(batch, {rows, columns}));
  auto& gradients = call.make<attentile_batched_matmul_gradients>();
  call.set_like(gradients.out, args.out);
  call.maybe_like(gradients.x, args.x);
  call.maybe_like(gradients.y, args.y);
  ATTENTILE_ADD_PASS(call, attentile_batched_matmul, args);
  call.add_results(attentile_batched_matmul_result, args);
  ATTENTILE_ADD_PASS(call, attentile_batched_matmul_backward, args, gradients);
}

}  // namespace attentile::fuzz
