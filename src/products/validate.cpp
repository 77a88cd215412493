#include "products/validate.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/sized_struct.hpp"
#include "products/matmul_axes.hpp"

namespace attentile::products {
namespace {

// Every struct has three tensors after its size.
constexpr size_t tensor_offset(size_t index) {
  return sizeof(size_t) + index * sizeof(attentile_tensor);
}
constexpr StructFormat kArgsFormat = {"args", tensor_offset(3), tensor_offset(0), tensor_offset(3)};
constexpr StructFormat kGradientsFormat = {"gradients", tensor_offset(1), tensor_offset(0),
                                           tensor_offset(3)};

// The stacking axes of a call with heads: its batch axes, the key heads, and each one's group.
class GroupedHeads {
 public:
  GroupedHeads(const Argument& by_query, const Argument& by_key)
      : batch_(broadcast_batch({by_query, by_key})),
        has_heads_(std::max(by_query.rank(), by_key.rank()) > 2),
        key_heads_(by_key.size_from_end(2)) {
    const int64_t query_heads = by_query.size_from_end(2);
    if (query_heads > 0 && (key_heads_ == 0 || query_heads % key_heads_ != 0)) {
      fail(Fault::invalid_argument, by_query.name(), " has ", query_heads, " heads and ",
           by_key.name(), " has ", key_heads_,
           "; the query heads must be a multiple of the key heads");
    }
    group_ = key_heads_ == 0 ? 0 : query_heads / key_heads_;
    for (int axis = batch_.rank() + 2; axis >= 2; --axis) roles_.stacked.append(axis);
  }

  Shape sizes() const { return batch_.followed_by({key_heads_, group_}); }

  Shape result_shape(int64_t rows, int64_t columns) const {
    return has_heads_ ? batch_.followed_by({key_heads_ * group_, rows, columns})
                      : Shape{rows, columns};
  }

  Stack by_query(const Argument& argument) const {
    Stack stack(argument, roles_);
    const int64_t head = stack.strides.from_end(0);
    stack.strides = stack.strides.without_last(1).followed_by({head * group_, head});
    return stack;
  }

  Stack by_key(const Argument& argument) const {
    Stack stack(argument, roles_);
    stack.strides.append(0);
    return stack;
  }

 private:
  Shape batch_;
  bool has_heads_;
  int64_t key_heads_;
  int64_t group_ = 0;
  AxisRoles roles_;
};

void set_scale(Product& product, double scale, ElementType type) {
  if (!std::isfinite(scale)) {
    fail(Fault::invalid_argument, "scale is ", scale, "; expected a finite number");
  }
  constexpr double kLargest = std::numeric_limits<float>::max();
  constexpr double kSmallest = std::numeric_limits<float>::min();
  const double size = std::abs(scale);
  product.scale = scale;
  if (type == ElementType::float64 || size == 0 || (size >= kSmallest && size <= kLargest)) return;
  product.second_scale = size < 1 ? 0x1p-126 : 0x1p127;
  product.scale = std::clamp(scale / product.second_scale, -kLargest, kLargest);
}

// The options of products in which an L x S lower triangle is the result, the left factor, or the
// transpose of that.
struct Triangles {
  Product result, left, transposed_left;

  Triangles(const Product& common, bool triangular, int64_t queries, int64_t keys)
      : result(common), left(common), transposed_left(common) {
    if (!triangular) return;
    result.triangle = Triangle::result_lower;
    left.triangle = Triangle::left_lower;
    transposed_left.triangle = Triangle::left_upper;
    result.diagonal = left.diagonal = keys - queries;
    transposed_left.diagonal = queries - keys;
    result.fills = true;
  }
};

}  // namespace

ValidatedCall::ValidatedCall(const attentile_attention_scores_args* args) {
  lower(read_sized_struct(args, kArgsFormat));
}

ValidatedCall::ValidatedCall(const attentile_triangular_matmul_args* args) {
  lower(read_sized_struct(args, kArgsFormat));
}

ValidatedCall::ValidatedCall(const attentile_batched_matmul_args* args) {
  lower(read_sized_struct(args, kArgsFormat));
}

ValidatedCall::ValidatedCall(const attentile_attention_scores_args* args,
                             const attentile_attention_scores_gradients* gradients) {
  const auto given = read_sized_struct(gradients, kGradientsFormat);
  take_gradients(given.out, given.q, given.k);
  lower(read_sized_struct(args, kArgsFormat));
}

ValidatedCall::ValidatedCall(const attentile_triangular_matmul_args* args,
                             const attentile_triangular_matmul_gradients* gradients) {
  const auto given = read_sized_struct(gradients, kGradientsFormat);
  take_gradients(given.out, given.p, given.v);
  lower(read_sized_struct(args, kArgsFormat));
}

ValidatedCall::ValidatedCall(const attentile_batched_matmul_args* args,
                             const attentile_batched_matmul_gradients* gradients) {
  const auto given = read_sized_struct(gradients, kGradientsFormat);
  take_gradients(given.out, given.x, given.y);
  lower(read_sized_struct(args, kArgsFormat));
}

void ValidatedCall::take_gradients(const attentile_tensor& out, const attentile_tensor& first,
                                   const attentile_tensor& second) {
  backward_ = true;
  views_[2] = out;
  views_[3] = first;
  views_[4] = second;
}

void ValidatedCall::take_tensors(const Names& names, const attentile_tensor& first,
                                 const attentile_tensor& second, const attentile_tensor& out) {
  using enum ElementType;
  views_[0] = first;
  views_[1] = second;
  if (!backward_) views_[2] = out;
  for (attentile_tensor& view : views_) {
    if (view.dtype == ATTENTILE_ABSENT) view = {};  // its other fields may hold anything
  }
  first_ = {names.first, &views_[0]};
  second_ = {names.second, &views_[1]};
  out_ = {backward_ ? "the gradient of out" : "out", &views_[2]};
  grad_first_ = {names.grad_first, &views_[3]};
  grad_second_ = {names.grad_second, &views_[4]};

  for (const Argument& argument : {first_, second_, out_}) require_present(argument);
  for (const Argument& argument : {first_, second_, out_, grad_first_, grad_second_}) {
    if (argument.present()) check_view(argument);
    require_device_of(argument, first_);
  }
  require_type(first_, {float32, float16, bfloat16, float64});
  for (const Argument& argument : {second_, out_}) require_type_of(argument, first_);
  for (const Argument& argument : {first_, second_})
    require_rank(argument, 2, "[..., rows, columns]");
  problem_.type = first_.type();
  problem_.first_input = names.first;
}

void ValidatedCall::check_results(const Shape& out_shape) {
  require_shape(out_, out_shape);
  require_gradient_of(grad_first_, first_);
  require_gradient_of(grad_second_, second_);
  for (const Argument& input : {first_, second_}) memory_.add(input, Access::read);
  memory_.add(out_, backward_ ? Access::read : Access::write);
  for (const Argument& gradient : {grad_first_, grad_second_}) {
    if (gradient.present()) memory_.add(gradient, Access::write);
  }
}

void ValidatedCall::add(const Argument& result, Product product, const Shape& sizes,
                        const Operands<Stack>& stacks) {
  if (!result.present() || result.empty()) return;
  product.type = problem_.type;
  data_.at(problem_.count) = lay_out(product, sizes, stacks);
  problem_.storage.at(problem_.count++) = {result.name(), product};
}

void ValidatedCall::lower(const attentile_attention_scores_args& args) {
  take_tensors({"q", "k", "the gradient of q", "the gradient of k"}, args.q, args.k, args.out);
  if (args.feature_map < ATTENTILE_NO_FEATURE_MAP || args.feature_map > ATTENTILE_ELU_PLUS_ONE) {
    fail(Fault::invalid_argument, "feature_map is ", args.feature_map,
         "; expected an attentile_feature_map");
  }
  const GroupedHeads heads(first_, second_);
  Stack q = heads.by_query(first_);
  Stack k = heads.by_key(second_);
  q.map = k.map = static_cast<FeatureMap>(args.feature_map);
  if (q.columns != k.columns) {
    fail(Fault::invalid_argument, "q has ", q.columns, " features and k has ", k.columns,
         "; they must have the same number");
  }
  Product scaled;
  const auto features = static_cast<double>(std::max<int64_t>(q.columns, 1));
  set_scale(scaled, args.has_scale != 0 ? args.scale : 1 / std::sqrt(features), problem_.type);
  check_results(heads.result_shape(q.rows, k.rows));

  const Stack out = heads.by_query(out_);
  Triangles with(scaled, args.causal != 0, q.rows, k.rows);
  if (!backward_) {
    with.result.fills &= args.no_fill == 0;
    with.result.fill = args.fill;
    return add(out_, with.result, heads.sizes(), {q, k, out, {}});
  }
  add(grad_first_, with.left, heads.sizes(), {out, k.transposed(), heads.by_query(grad_first_), q});
  add(grad_second_, with.transposed_left, heads.sizes(),
      {out.transposed(), q.transposed(), heads.by_key(grad_second_), k});
}

void ValidatedCall::lower(const attentile_triangular_matmul_args& args) {
  take_tensors({"p", "v", "the gradient of p", "the gradient of v"}, args.p, args.v, args.out);
  const bool transpose = args.transpose != 0;
  const GroupedHeads heads(first_, second_);
  const Stack p = heads.by_query(first_);
  const Stack v = heads.by_key(second_);
  const Stack left = transpose ? p.transposed() : p;
  if (left.columns != v.rows) {
    fail(Fault::invalid_argument, "p has ", left.columns, transpose ? " rows" : " columns",
         " and v has ", v.rows, " tokens; ", transpose ? "with transpose " : "",
         "they must have the same number");
  }
  check_results(heads.result_shape(left.rows, v.columns));

  const Stack out = heads.by_query(out_);
  const Triangles with({}, true, p.rows, p.columns);
  if (!backward_) {
    return add(out_, transpose ? with.transposed_left : with.left, heads.sizes(),
               {left, v.transposed(), out, {}});
  }
  add(grad_first_, with.result, heads.sizes(),
      {transpose ? v : out, transpose ? out : v, heads.by_query(grad_first_), {}});
  add(grad_second_, transpose ? with.left : with.transposed_left, heads.sizes(),
      {left.transposed(), out.transposed(), heads.by_key(grad_second_), {}});
}

void ValidatedCall::lower(const attentile_batched_matmul_args& args) {
  take_tensors({"x", "y", "the gradient of x", "the gradient of y"}, args.x, args.y, args.out);
  const MatmulAxes axes = read_matmul_axes(args, first_, second_);
  const Stack x(first_, axes.x);
  const Stack y(second_, axes.y);
  check_results(axes.batch.followed_by({x.rows, y.rows}));

  AxisRoles out_roles;
  for (int axis = out_.rank() - 1; axis > 1; --axis) out_roles.stacked.append(axis);
  const Stack out(out_, out_roles);
  if (!backward_) return add(out_, {}, axes.batch, {x, y, out, {}});
  add(grad_first_, {}, axes.batch, {out, y.transposed(), {grad_first_, axes.x}, {}});
  add(grad_second_, {}, axes.batch, {out.transposed(), x.transposed(), {grad_second_, axes.y}, {}});
}

}  // namespace attentile::products
