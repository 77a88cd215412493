#include "products/stack.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/strided_copy.hpp"

namespace attentile::products {
namespace {

// Whether reading down the rows touches nearer memory than reading along them. The stride of an
// axis of size 1 is 0, and says nothing.
bool is_transposed(const Stack& stack) {
  if (stack.column_stride == 1 || stack.row_stride == 0) return false;
  if (stack.column_stride == 0) return stack.row_stride == 1;
  return std::abs(stack.row_stride) < std::abs(stack.column_stride);
}

MatrixLayout layout_of(const Stack& stack, ElementType type, bool transposed) {
  const Stack stored = transposed ? stack.transposed() : stack;
  const auto aligned = [&](int64_t stride) { return stride * size_of(type) % kVectorBytes == 0; };
  return {.outer = stack.row_stride,
          .inner = stack.column_stride,
          .map = stack.map,
          .transposed = transposed,
          .vectors = (stored.column_stride == 1 || stored.columns == 1) &&
                     reinterpret_cast<uintptr_t>(stack.data) % kVectorBytes == 0 &&
                     aligned(stored.row_stride) && std::ranges::all_of(stack.strides, aligned)};
}

// Merges the axis with the one before where every operand allows it.
void append(StackAxes& stack, const StackAxes::Axis& axis) {
  stack.count *= axis.size;
  if (stack.rank > 0) {
    StackAxes::Axis& last = stack.axes[stack.rank - 1];
    if (last.strides.left == axis.strides.left * axis.size &&
        last.strides.right == axis.strides.right * axis.size &&
        last.strides.result == axis.strides.result * axis.size &&
        last.strides.preimage == axis.strides.preimage * axis.size) {
      last = {last.size * axis.size, axis.strides};
      return;
    }
  }
  stack.axes[stack.rank++] = axis;
}

}  // namespace

Stack::Stack(const Argument& argument, const AxisRoles& roles)
    : data(static_cast<std::byte*>(argument.view().data)),
      rows(argument.size_from_end(roles.row)),
      columns(argument.size_from_end(roles.column)),
      row_stride(argument.stride_from_end(roles.row)),
      column_stride(argument.stride_from_end(roles.column)) {
  for (const int64_t axis : roles.stacked) {
    strides.append(argument.stride_from_end(static_cast<int>(axis)));
  }
}

Stack Stack::transposed() const {
  Stack other = *this;
  std::swap(other.rows, other.columns);
  std::swap(other.row_stride, other.column_stride);
  return other;
}

ProductData lay_out(Product& product, const Shape& sizes, Operands<Stack> stacks) {
  auto& [left, right, result, preimage] = stacks;
  // Kernels write along rows, so a result that lies by columns is computed as its transpose.
  if (product.triangle == Triangle::none && result.columns > 1 && is_transposed(result)) {
    std::swap(left, right);
    result = result.transposed();
    preimage = preimage.transposed();
  }
  product.rows = result.rows;
  product.columns = result.columns;
  product.terms = left.columns;
  product.layouts = {layout_of(left, product.type, is_transposed(left)),
                     layout_of(right, product.type, is_transposed(right)),
                     layout_of(result, product.type, false),
                     layout_of(preimage, product.type, false)};
  for (int axis = 0; axis < sizes.rank(); ++axis) {
    const auto stride = [&](const Stack& stack) { return stack.strides.begin()[axis]; };
    if (sizes.begin()[axis] == 1) continue;
    const int64_t of_preimage = preimage.map == FeatureMap::none ? 0 : stride(preimage);
    append(stride(result) == 0 ? product.summands : product.items,
           {sizes.begin()[axis], {stride(left), stride(right), stride(result), of_preimage}});
  }
  if (product.summands.count == 0 || product.terms == 0) {
    // The factors have no element, and their pointers may be null.
    product.summands = {};
    product.terms = 0;
    for (StackAxes::Axis& axis : product.items.axes) axis.strides.left = axis.strides.right = 0;
  }
  return {left.data, right.data, result.data, preimage.data};
}

}  // namespace attentile::products
