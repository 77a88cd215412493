// Tensors as stacks of matrices, and the product of two such stacks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/validation/argument.hpp"
#include "products/product.hpp"

namespace attentile::products {

// Which axis of a tensor plays each role, counted from its last. One past its rank is missing.
struct AxisRoles {
  int row = 1;
  int column = 0;
  Shape stacked;
};

struct Stack {
  std::byte* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  Shape strides;  // along the call's stacking axes; 0 where the tensor broadcasts
  FeatureMap map = FeatureMap::none;

  Stack() = default;
  Stack(const Argument& argument, const AxisRoles& roles);

  Stack transposed() const;
};

// Sets the sizes and layouts of result = left right^T, and returns its pointers. The stacking axes
// have the given sizes; those that the result lacks are summed. It must have an element.
ProductData lay_out(Product& product, const Shape& sizes, Operands<Stack> stacks);

}  // namespace attentile::products
