#include "products/validate.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"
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
    require_grouped_heads(by_query, by_key);
    group_ = key_heads_ == 0 ? 0 : by_query.size_from_end(2) / key_heads_;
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

void Validated::take_tensors(const std::array<const char*, 4>& names, const attentile_tensor& first,
                             const attentile_tensor& second, const attentile_tensor& out,
                             auto gradients) {
  first_ = memory_.take_required(names[0], &first);
  second_ = memory_.take_required(names[1], &second);
  if (gradients) {
    const auto [size, of_out, of_first, of_second] =
        read_sized_struct(*gradients, kGradientsFormat);
    out_ = memory_.take_required("the gradient of out", &of_out);
    grad_first_ = memory_.take(names[2], &of_first, Access::write);
    grad_second_ = memory_.take(names[3], &of_second, Access::write);
  } else {
    out_ = memory_.take_required("out", &out, Access::write);
  }
  require_floating(first_);
  for (const Argument& argument : {second_, out_}) require_type_of(argument, first_);
  for (const Argument& input : {first_, second_}) require_rank(input, 2, "[..., rows, columns]");
  require_gradient_of(grad_first_, first_);
  require_gradient_of(grad_second_, second_);
  problem_.type = first_.type();
  problem_.first_input = names[0];
}

void Validated::add(const Argument& result, Product product, const Shape& sizes,
                    const Operands<Stack>& stacks) {
  if (!result.present() || result.empty()) return;
  product.type = problem_.type;
  data_.at(problem_.count) = lay_out(product, sizes, stacks);
  problem_.storage.at(problem_.count++) = {result.name(), product};
}

Validated::Validated(const attentile_attention_scores_args* given,
                     IfBackward<attentile_attention_scores_gradients> gradients) {
  const auto args = read_sized_struct(given, kArgsFormat);
  take_tensors({"q", "k", "the gradient of q", "the gradient of k"}, args.q, args.k, args.out,
               gradients);
  const GroupedHeads heads(first_, second_);
  Stack q = heads.by_query(first_);
  Stack k = heads.by_key(second_);
  q.map = k.map = read_feature_map(args.feature_map);
  const auto features = static_cast<double>(common_size(first_, second_, 0, "features"));
  Product scaled;
  set_scale(scaled, scale_or(args, 1 / std::sqrt(std::max(features, 1.0))), problem_.type);
  require_shape(out_, heads.result_shape(q.rows, k.rows));

  const Stack out = heads.by_query(out_);
  Triangles with(scaled, args.causal != 0, q.rows, k.rows);
  if (!gradients) {
    with.result.fills &= args.no_fill == 0;
    with.result.fill = args.fill;
    add(out_, with.result, heads.sizes(), {q, k, out, {}});
    return;
  }
  add(grad_first_, with.left, heads.sizes(), {out, k.transposed(), heads.by_query(grad_first_), q});
  add(grad_second_, with.transposed_left, heads.sizes(),
      {out.transposed(), q.transposed(), heads.by_key(grad_second_), k});
}

Validated::Validated(const attentile_triangular_matmul_args* given,
                     IfBackward<attentile_triangular_matmul_gradients> gradients) {
  const auto args = read_sized_struct(given, kArgsFormat);
  take_tensors({"p", "v", "the gradient of p", "the gradient of v"}, args.p, args.v, args.out,
               gradients);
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
  require_shape(out_, heads.result_shape(left.rows, v.columns));

  const Stack out = heads.by_query(out_);
  const Triangles with({}, true, p.rows, p.columns);
  if (!gradients) {
    add(out_, transpose ? with.transposed_left : with.left, heads.sizes(),
        {left, v.transposed(), out, {}});
    return;
  }
  add(grad_first_, with.result, heads.sizes(),
      {transpose ? v : out, transpose ? out : v, heads.by_query(grad_first_), {}});
  add(grad_second_, transpose ? with.left : with.transposed_left, heads.sizes(),
      {left.transposed(), out.transposed(), heads.by_key(grad_second_), {}});
}

Validated::Validated(const attentile_batched_matmul_args* given,
                     IfBackward<attentile_batched_matmul_gradients> gradients) {
  const auto args = read_sized_struct(given, kArgsFormat);
  take_tensors({"x", "y", "the gradient of x", "the gradient of y"}, args.x, args.y, args.out,
               gradients);
  const MatmulAxes axes = read_matmul_axes(args, first_, second_);
  const Stack x(first_, axes.x);
  const Stack y(second_, axes.y);
  require_shape(out_, axes.batch.followed_by({x.rows, y.rows}));

  AxisRoles out_roles;
  for (int axis = out_.rank() - 1; axis > 1; --axis) out_roles.stacked.append(axis);
  const Stack out(out_, out_roles);
  if (!gradients) {
    add(out_, {}, axes.batch, {x, y, out, {}});
    return;
  }
  add(grad_first_, {}, axes.batch, {out, y.transposed(), {grad_first_, axes.x}, {}});
  add(grad_second_, {}, axes.batch, {out.transposed(), x.transposed(), {grad_second_, axes.y}, {}});
}

}  // namespace attentile::products
