#include "scores/validate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile::sparse_scores {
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
  const double scale = args.has_scale != 0 ? args.scale : 1;
  const auto require = [](bool holds, const char* name, auto value, const char* expected) {
    if (!holds) fail(Fault::invalid_argument, name, " is ", value, "; expected ", expected);
  };
  require(
      args.feature_map >= ATTENTILE_NO_FEATURE_MAP && args.feature_map <= ATTENTILE_ELU_PLUS_ONE,
      "feature_map", args.feature_map, "an attentile_feature_map");
  require(args.reserved == 0, "reserved", args.reserved, "0");
  require(std::isfinite(scale), "scale", scale, "a finite number");
  require(!std::isnan(args.threshold), "threshold", args.threshold, "a number");
  require(args.top_k >= 0 && args.top_k <= kMostKept, "top_k", args.top_k, "1 to 256");
  require(args.top_k == 0 || args.threshold == 0, "threshold", args.threshold, "none with top_k");
  problem.causal = args.causal != 0;
  problem.feature_map = static_cast<FeatureMap>(args.feature_map);
  problem.top_k = args.top_k;
  problem.scale = scale;
  problem.threshold = args.threshold;
  if (problem.type() == ElementType::float64) return;
  problem.threshold = rounded_down_to_float(args.threshold);
  constexpr double kFar = 0x1p126;
  if (std::abs(scale) > kFar) problem.extra_scale = kFar;
  if (std::abs(scale) < 1 / kFar && scale != 0) problem.extra_scale = 1 / kFar;
  problem.scale = std::clamp(scale / problem.extra_scale, -2 * kFar, 2 * kFar);
}

void read_sizes(const Argument& q, const Argument& k, Problem& problem) {
  problem.items.heads = q.size_from_end(2);
  problem.key_items.heads = k.size_from_end(2);
  problem.queries = q.size_from_end(1);
  problem.keys = k.size_from_end(1);
  problem.features = q.size_from_end(0);
  if (k.size_from_end(0) != problem.features) {
    fail(Fault::invalid_argument, "q has ", problem.features, " features and k has ",
         k.size_from_end(0), "; they must have the same number");
  }
  const int64_t heads = problem.items.heads;
  if (heads > 0 && (problem.key_items.heads == 0 || heads % problem.key_items.heads != 0)) {
    fail(Fault::invalid_argument, "q has ", heads, " heads and k has ", problem.key_items.heads,
         "; the query heads must be a multiple of the key heads");
  }
  if (problem.keys > std::numeric_limits<int32_t>::max()) {
    fail(Fault::invalid_argument, "k has ", problem.keys,
         " tokens; the limit is 2^31 - 1, since columns are int32");
  }
}

}  // namespace

Validated::Validated(const Args* args, bool counts)
    : args_(read_sized_struct(args, {"args", sizeof(Args), 0, 0})) {
  using enum ElementType;
  const Argument q("q", &args_.q);
  const Argument k("k", &args_.k);
  for (const Argument& input : {q, k}) {
    require_present(input);
    check_view(input);
    require_device_of(input, q);
    require_type(input, {float32, float16, bfloat16, float64});
    require_type_of(input, q);
    require_rank(input, 2, "[..., heads, tokens, features]");
    memory_.add(input, Access::read);
  }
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
  problem_.q = {args_.q.data, layout_of(q, batch, 3)};
  problem_.k = {args_.k.data, layout_of(k, batch, 3)};
  problem_.items.batch =
      merge_batch_axes(batch, std::array{&problem_.q.layout, &problem_.k.layout});
  problem_.key_items.batch = problem_.items.batch;
  read_options(args_, problem_);
  read_result(shape);
}

void Validated::read_result(const Shape& shape) {
  const attentile_csr& out = args_.out;
  const Shape given(out.shape, std::clamp<int64_t>(out.rank, 0, ATTENTILE_MAX_RANK));
  if (out.rank != shape.rank() || given != shape) {
    fail(Fault::invalid_argument, "out has rank ", out.rank, " and shape ", given, "; expected ",
         shape);
  }
  const auto take = [&](const Argument& tensor, ElementType type, Access access) {
    require_present(tensor);
    check_view(tensor);
    require_device_of(tensor, {"q", &args_.q});
    require_type(tensor, {type});
    memory_.add(tensor, access);
    return ResultArray{tensor.view().data, tensor.stride_from_end(0)};
  };
  problem_.row_offsets =
      take(row_offsets(), ElementType::int64, problem_.counts ? Access::write : Access::read);
  require_shape(row_offsets(), {problem_.rows() + 1});
  if (problem_.counts) return;
  const Argument columns("out.columns", &out.columns);
  const Argument values("out.values", &out.values);
  problem_.columns = take(columns, ElementType::int32, Access::write);
  problem_.values = take(values, problem_.type(), Access::write);
  problem_.capacity = columns.size_from_end(0);
  for (const Argument& each : {columns, values}) require_shape(each, {problem_.capacity});
}

void Validated::check_offsets(const void* first) const {
  const auto* const offsets = static_cast<const int64_t*>(first);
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

}  // namespace attentile::sparse_scores
