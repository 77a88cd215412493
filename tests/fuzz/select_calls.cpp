// Calls that select keys.
#include "call.hpp"

namespace attentile::fuzz {

void build_sparse_select(Call& call) {
  auto& args = call.make<attentile_sparse_select_args>();
  const Sizes batch = call.batch();
  const int64_t heads = call.size();
  const int64_t queries = call.size();
  const int64_t features = call.size();
  args.top_k = call.size();
  call.set(args.q, join(batch, {heads, queries, features}));
  call.set(args.k, call.broadcast(join(batch, {times(call.size(), call.size(1)), features}), 2));
  call.set(args.weights, call.broadcast(join(batch, {heads, queries})),
           call.choose.flag() ? call.type : ATTENTILE_FLOAT32);
  call.set(args.indices, join(batch, {queries, args.top_k}), ATTENTILE_INT32);
  const int32_t integer = call.choose.flag() ? ATTENTILE_INT32 : ATTENTILE_INT64;
  call.maybe(args.key_ranges, call.broadcast(join(batch, {queries, 2}), 1), integer);
  if (args.key_ranges.dtype != ATTENTILE_ABSENT) {
    call.fill(args.key_ranges, [](int64_t at) { return at % 2 == 0 ? at % 5 - 1 : 7 * at; });
  }
  args.causal = call.choose.flag();
  args.has_query_offset = call.choose.flag();
  args.query_offset = call.choose.any_integer();
  if (args.has_query_offset == 0) call.maybe(args.query_offsets, call.broadcast(batch), integer);
  args.has_scale = call.choose.flag();
  args.scale = static_cast<double>(call.choose.any_integer());
  ATTENTILE_ADD_PASS(call, attentile_sparse_select, args);
  call.add_results(attentile_sparse_select_result, args);
}

}  // namespace attentile::fuzz
