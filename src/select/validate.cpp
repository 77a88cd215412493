#include "select/validate.hpp"

#include <cmath>
#include <limits>
#include <utility>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile::selection {
namespace {

using Args = attentile_sparse_select_args;

// An axis too many would pass for a batch axis, and broadcast against q's.
void require_matrices(const Argument& argument, const Argument& q, const char* axes) {
  require_rank(argument, 2, axes);
  if (argument.rank() < q.rank()) return;
  fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(), " and q has ",
       q.shape(), "; expected ", axes, ", which is one axis fewer than q");
}

void read_options(const Args& args, Problem& problem) {
  require_unset("reserved", args.reserved);
  problem.top_k = args.top_k;
  problem.scale = scale_or(args, 1);
  problem.scale_exponent = problem.scale == 0 ? 0 : std::ilogb(problem.scale);
  problem.causal = args.causal != 0;
  require_option(args.has_query_offset == 0 || args.query_offsets.dtype == ATTENTILE_ABSENT,
                 "query_offset", args.query_offset, "none, since query_offsets is given");
  problem.query_offset =
      args.has_query_offset != 0 ? args.query_offset : problem.keys - problem.queries;
}

}  // namespace

Shape indices_shape(const Argument& q, const Argument& k, const Argument& weights, int64_t top_k) {
  require_rank(q, 3, "[..., heads, queries, features]");
  require_matrices(k, q, "[..., keys, features]");
  require_matrices(weights, q, "[..., heads, queries]");
  require_option(top_k >= 0 && top_k <= kMostKept, "top_k", top_k, "0 to ", kMostKept);
  const Shape of_q = q.shape().without_last(3);
  const Shape with_k = broadcast_batch("q", of_q, "k", k.shape().without_last(2));
  return broadcast_batch(with_k == of_q ? "q" : "k", with_k, "weights",
                         weights.shape().without_last(2))
      .followed_by({q.size_from_end(1), top_k});
}

Validated::Validated(const Args* given) {
  const Args args = read_sized_struct(given, {"args", sizeof(Args), 0, 0});
  const Argument q = memory_.take_required("q", &args.q);
  const Argument k = memory_.take_required("k", &args.k);
  const Argument weights = memory_.take_required("weights", &args.weights);
  const Argument offsets = memory_.take("query_offsets", &args.query_offsets);
  const Argument ranges = memory_.take("key_ranges", &args.key_ranges);
  const Argument indices = memory_.take_required("indices", &args.indices, Access::write);
  require_floating(q);
  require_type_of(k, q);
  if (weights.type() != ElementType::float32) require_type_of(weights, q);
  for (const Argument& each : {offsets, ranges})
    require_type(each, {ElementType::int32, ElementType::int64});
  require_type(indices, {ElementType::int32});

  const Shape shape = indices_shape(q, k, weights, args.top_k);
  const Shape batch = shape.without_last(2);
  problem_.heads = q.size_from_end(2);
  problem_.queries = q.size_from_end(1);
  problem_.keys = k.size_from_end(1);
  problem_.features = common_size(q, k, 0, "features");
  if (problem_.keys > std::numeric_limits<int32_t>::max()) {
    fail(Fault::invalid_argument, "k has ", problem_.keys,
         " tokens; the limit is 2^31 - 1, since indices are int32");
  }
  require_broadcasts_to(weights, batch.followed_by({problem_.heads, problem_.queries}));
  require_broadcasts_to(offsets, batch);
  if (ranges.present() && ranges.size_from_end(0) != 2) {
    fail(Fault::invalid_argument, "key_ranges has shape ", ranges.shape(),
         "; expected [..., queries, 2]");
  }
  require_broadcasts_to(ranges, batch.followed_by({problem_.queries, 2}));
  require_shape(indices, shape);
  read_options(args, problem_);

  BatchLayouts layouts(batch);
  const auto place = [&](Operand& operand, const Argument& argument, int inner_axes) {
    operand.data = argument.view().data;
    layouts.set(operand.layout, argument, inner_axes);
  };
  const auto place_without_heads = [&](Operand& operand, const Argument& argument) {
    place(operand, argument, 2);
    operand.layout.column =
        std::exchange(operand.layout.row, std::exchange(operand.layout.head, 0));
  };
  place(problem_.q, q, 3);
  place(problem_.weights, weights, 2);
  place(problem_.query_offsets, offsets, 0);
  place_without_heads(problem_.k, k);
  place_without_heads(problem_.key_ranges, ranges);
  place_without_heads(problem_.indices, indices);
  problem_.batch = layouts.merge();
}

}  // namespace attentile::selection
