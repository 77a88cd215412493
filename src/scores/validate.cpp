#include "scores/validate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile::scores {
namespace {

using Args = attentile_sparse_scores_args;

// A float is above `value` exactly if it is above this.
double rounded_down_to_float(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  if (std::isinf(value)) return value;
  const auto nearest = static_cast<float>(std::clamp(value, -kLargest, kLargest));
  return nearest <= value ? nearest : std::nextafter(nearest, -INFINITY);
}

void read_options(const Args& args, Problem& problem) {
  const double scale = scale_or(args, 1);
  require_unset("reserved", args.reserved);
  require_option(!std::isnan(args.threshold), "threshold", args.threshold, "a number");
  require_option(args.top_k >= 0 && args.top_k <= kMostKept, "top_k", args.top_k, "1 to 256");
  require_option(args.top_k == 0 || args.threshold == 0, "threshold", args.threshold,
                 "none with top_k");
  problem.causal = args.causal != 0;
  problem.feature_map = read_feature_map(args.feature_map);
  problem.top_k = args.top_k;
  problem.scale = scale;
  problem.threshold = args.threshold;
  if (problem.type() == ElementType::float64) return;
  problem.threshold = rounded_down_to_float(args.threshold);
  constexpr double kFar = 0x1p126;
  if (std::abs(scale) > kFar) problem.second_scale = kFar;
  if (std::abs(scale) < 1 / kFar && scale != 0) problem.second_scale = 1 / kFar;
  problem.scale = std::clamp(scale / problem.second_scale, -2 * kFar, 2 * kFar);
}

void read_sizes(const Argument& q, const Argument& k, Problem& problem) {
  problem.items.heads = q.size_from_end(2);
  problem.key_items.heads = k.size_from_end(2);
  problem.queries = q.size_from_end(1);
  problem.keys = k.size_from_end(1);
  problem.features = common_size(q, k, 0, "features");
  require_grouped_heads(q, k);
  if (problem.keys > std::numeric_limits<int32_t>::max()) {
    fail(Fault::invalid_argument, "k has ", problem.keys,
         " tokens; the limit is 2^31 - 1, since columns are int32");
  }
}

}  // namespace

Validated::Validated(const Args* given, bool counts) {
  const Args args = read_sized_struct(given, {"args", sizeof(Args), 0, 0});
  const Argument q = memory_.take_required("q", &args.q);
  const Argument k = memory_.take_required("k", &args.k);
  require_floating(q);
  require_type_of(k, q);
  for (const Argument& input : {q, k}) require_rank(input, 2, "[..., heads, tokens, features]");
  entries_ = args.entries;
  problem_.counts = counts;
  read_sizes(q, k, problem_);
  const Shape batch = broadcast_batch({q, k});
  const Shape items =
      std::max(q.rank(), k.rank()) > 2 ? batch.followed_by({q.size_from_end(2)}) : batch;
  const Shape shape = items.followed_by({problem_.queries, problem_.keys});
  if (!within_extent(shape)) {
    fail(Fault::invalid_argument, "the scores have shape ", shape,
         "; expected at most 2^58 elements");
  }
  problem_.q = {args.q.data, layout_of(q, batch, 3)};
  problem_.k = {args.k.data, layout_of(k, batch, 3)};
  problem_.items.batch =
      merge_batch_axes(batch, std::array{&problem_.q.layout, &problem_.k.layout});
  problem_.key_items.batch = problem_.items.batch;
  read_options(args, problem_);
  read_result(args.out, shape);
}

void Validated::read_result(const attentile_csr& out, const Shape& shape) {
  const Shape given(out.shape, std::clamp<int64_t>(out.rank, 0, ATTENTILE_MAX_RANK));
  if (out.rank != shape.rank() || given != shape) {
    fail(Fault::invalid_argument, "out has rank ", out.rank, " and shape ", given, "; expected ",
         shape);
  }
  const auto array_of = [](const Argument& tensor, ElementType type, int64_t size) {
    require_type(tensor, {type});
    require_shape(tensor, {size});
    return ResultArray{tensor.view().data, tensor.stride_from_end(0)};
  };
  row_offsets_ = memory_.take_required("out.row_offsets", &out.row_offsets,
                                       problem_.counts ? Access::write : Access::read);
  problem_.row_offsets = array_of(row_offsets_, ElementType::int64, problem_.rows() + 1);
  if (problem_.counts) return;
  const Argument columns = memory_.take_required("out.columns", &out.columns, Access::write);
  const Argument values = memory_.take_required("out.values", &out.values, Access::write);
  problem_.capacity = columns.size_from_end(0);
  problem_.columns = array_of(columns, ElementType::int32, problem_.capacity);
  problem_.values = array_of(values, problem_.type(), problem_.capacity);
}

void Validated::check_values(const OnHost& on_host) const {
  if (problem_.counts) return;
  const auto* const offsets = reinterpret_cast<const int64_t*>(on_host(row_offsets_));
  int64_t previous = 0;
  for (int64_t row = 0; row <= problem_.rows(); ++row) {
    const int64_t offset = offsets[row * problem_.row_offsets.stride];
    const int64_t highest = row == 0 ? 0 : problem_.capacity;
    if (offset < previous || offset > highest) {
      fail(Fault::invalid_argument, "out.row_offsets[", row, "] is ", offset, "; expected ",
           previous, " to ", highest);
    }
    previous = offset;
  }
}

}  // namespace attentile::scores
