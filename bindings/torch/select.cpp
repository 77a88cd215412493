// The operator that selects each query's keys.
#include "call.hpp"

namespace attentile::torch {
namespace {

void select_keys(Call& call) {
  auto args = sized_struct<attentile_sparse_select_args>();
  call.input("q", args.q);
  call.input("k", args.k);
  call.input("weights", args.weights);
  call.optional_input("query_offsets", args.query_offsets);
  call.optional_input("key_ranges", args.key_ranges);
  args.top_k = call.integer("top_k");
  args.has_scale = call.optional_real("scale", args.scale);
  args.causal = call.flag("causal");
  args.has_query_offset = call.optional_integer("query_offset", args.query_offset);
  call.result("indices", args.indices);
  call.run(ATTENTILE_FORWARD(attentile_sparse_select, args));
}

ATTENTILE_OPERATOR(sparse_select, select_keys);

}  // namespace
}  // namespace attentile::torch
