#include "products/matmul_axes.hpp"

#include <algorithm>
#include <bit>

#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile::products {
namespace {

static_assert(ATTENTILE_MAX_BATCHING_DIMS == ATTENTILE_MAX_RANK - 2);

int axis_from_end(const Argument& tensor, const char* option, int64_t axis) {
  const int rank = tensor.rank();
  if (axis < -rank || axis >= rank) {
    fail(Fault::invalid_argument, option, " has axis ", axis, " for ", tensor.name(),
         ", whose shape is ", tensor.shape(), "; expected ", -rank, " to ", rank - 1);
  }
  return static_cast<int>(axis < 0 ? -1 - axis : rank - 1 - axis);
}

AxisRoles default_roles(const Argument& tensor, int contracted, int call_rank) {
  if (contracted > 1) {
    fail(Fault::invalid_argument, "contracting_dims has axis ", tensor.rank() - 1 - contracted,
         " of ", tensor.name(), ", whose shape is ", tensor.shape(),
         "; batching_dims is required unless that is one of the last two");
  }
  AxisRoles roles{1 - contracted, contracted, {}};
  for (int axis = call_rank - 1; axis > 1; --axis) roles.stacked.append(axis);
  return roles;
}

AxisRoles given_roles(const Argument& tensor, int contracted, const Shape& batching) {
  AxisRoles roles{0, contracted, {}};
  unsigned used = 1U << contracted;
  for (const int64_t given : batching) {
    const int axis = axis_from_end(tensor, "batching_dims", given);
    if ((used >> axis & 1U) != 0) {
      fail(Fault::invalid_argument, "batching_dims is ", batching, " for ", tensor.name(),
           ", and axis ", given, " is ", axis == contracted ? "also contracted" : "repeated",
           "; expected each axis once");
    }
    used |= 1U << axis;
    roles.stacked.append(axis);
  }
  if (batching.rank() != tensor.rank() - 2) {
    fail(Fault::invalid_argument, "batching_dims is ", batching, " for ", tensor.name(),
         ", whose shape is ", tensor.shape(), "; expected ", tensor.rank() - 2,
         " axes, which leave one contracted and one free");
  }
  roles.row = std::countr_one(used);
  return roles;
}

AxisRoles roles_of(const attentile_batched_matmul_args& args, const Argument& tensor, int side) {
  const int64_t given = args.has_contracting_dims != 0 ? args.contracting_dims[side] : -1 - side;
  const int contracted = axis_from_end(tensor, "contracting_dims", given);
  if (args.has_batching_dims == 0) {
    return default_roles(tensor, contracted, std::max(args.x.rank, args.y.rank));
  }
  require_option(args.batching_count >= 0 && args.batching_count <= ATTENTILE_MAX_BATCHING_DIMS,
                 "batching_count", args.batching_count, "0 to ", ATTENTILE_MAX_BATCHING_DIMS);
  return given_roles(tensor, contracted, {args.batching_dims[side], args.batching_count});
}

Shape batch_of(const Argument& tensor, const AxisRoles& roles) {
  Shape sizes;
  for (const int64_t axis : roles.stacked)
    sizes.append(tensor.size_from_end(static_cast<int>(axis)));
  return sizes;
}

}  // namespace

MatmulAxes read_matmul_axes(const attentile_batched_matmul_args& args, const Argument& x,
                            const Argument& y) {
  MatmulAxes axes{roles_of(args, x, 0), roles_of(args, y, 1), {}};
  const int64_t x_terms = x.size_from_end(axes.x.column);
  const int64_t y_terms = y.size_from_end(axes.y.column);
  if (x_terms != y_terms) {
    fail(Fault::invalid_argument, "the contracted axis of x has size ", x_terms,
         " and that of y has ", y_terms, "; they must have the same size");
  }
  axes.batch = broadcast_batch("x", batch_of(x, axes.x), "y", batch_of(y, axes.y));
  return axes;
}

}  // namespace attentile::products
