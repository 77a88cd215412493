// Checks the axes that a batched product is given, and finds the role of each.
#pragma once

#include "attentile/attentile.h"
#include "products/stack.hpp"

namespace attentile::products {

// In both roles the rows are the free axis and the columns the contracted one.
struct MatmulAxes {
  AxisRoles x;
  AxisRoles y;
  Shape batch;
};

MatmulAxes read_matmul_axes(const attentile_batched_matmul_args& args, const Argument& x,
                            const Argument& y);

}  // namespace attentile::products
