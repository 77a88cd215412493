// The one computation that scores, triangular and batched products and all their gradients are:
//
//   result[item, row, column] = scale * sum over (summand, term) of
//                               f(left[item, summand, row, term]) g(right[item, summand, column,
//                               term])
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/element_type.hpp"
#include "base/feature_map.hpp"
#include "base/host_device.hpp"
#include "base/key_range.hpp"

namespace attentile::products {

// Five batch axes, the key heads and their groups.
inline constexpr int kMaxStackAxes = 7;

// One T for each tensor of a product.
template <typename T>
struct Operands {
  T left{};
  T right{};
  T result{};
  T preimage{};  // shaped as the result, which is multiplied by a feature map's slope there
};

using ProductData = Operands<std::byte*>;

// Axes along which matrices are stacked, outermost first. All strides are in elements.
struct StackAxes {
  struct Axis {
    int64_t size = 1;
    Operands<int64_t> strides;
  };

  int64_t count = 1;  // of matrices
  int rank = 0;
  Axis axes[kMaxStackAxes];

  // Index must hold `count`. A GPU divides 32 bits much sooner than 64.
  template <typename Index>
  ATTENTILE_HOST_DEVICE Operands<int64_t> offsets(Index index) const {
    Operands<int64_t> sums;
    ATTENTILE_KEEP_ROLLED
    for (int axis = rank - 1; axis >= 0; --axis) {
      const auto size = static_cast<Index>(axes[axis].size);
      const Index rest = axis == 0 ? 0 : index / size;
      const int64_t digit = index - rest * size;
      sums.left += digit * axes[axis].strides.left;
      sums.right += digit * axes[axis].strides.right;
      sums.result += digit * axes[axis].strides.result;
      sums.preimage += digit * axes[axis].strides.preimage;
      index = rest;
    }
    return sums;
  }
};

struct MatrixLayout {
  int64_t outer = 0;  // the stride of a factor's rows or columns, or of the result's rows
  int64_t inner = 0;  // that of a factor's terms, or of the result's columns
  FeatureMap map = FeatureMap::none;
  // Whether the smaller stride is `outer`. A GPU kernel is compiled for each case.
  bool transposed = false;
  // Whether the smaller stride is 1, and every run along it starts at a multiple of 16 bytes.
  bool vectors = false;
};

enum class Triangle : int32_t {
  none,
  result_lower,  // only column <= row + diagonal is computed
  left_lower,    // the left factor counts as zero unless term <= row + diagonal
  left_upper     // or unless term >= row + diagonal
};

struct Product {
  ElementType type = ElementType::absent;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t terms = 0;
  StackAxes items;
  StackAxes summands;  // grouped heads and broadcast batch axes, in a gradient
  Operands<MatrixLayout> layouts;

  Triangle triangle = Triangle::none;
  int64_t diagonal = 0;
  bool fills = false;  // whether the result's other triangle gets `fill`
  double fill = 0;

  // A scale beyond the range of the type that sums are kept in comes as two factors within it.
  double scale = 1;
  double second_scale = 1;

  ATTENTILE_HOST_DEVICE bool cuts_terms() const { return triangle >= Triangle::left_lower; }

  // The terms that count for any of the rows from `first_row` to before `end_row`.
  ATTENTILE_HOST_DEVICE Range<int64_t> terms_of(int64_t first_row, int64_t end_row) const {
    return {
        triangle == Triangle::left_upper ? clamped<int64_t>(first_row + diagonal, 0, terms) : 0,
        triangle == Triangle::left_lower ? clamped<int64_t>(end_row + diagonal, 0, terms) : terms};
  }

  // How many columns are computed in any of the rows before `end_row`.
  ATTENTILE_HOST_DEVICE int64_t columns_of(int64_t end_row) const {
    if (triangle != Triangle::result_lower) return columns;
    return clamped<int64_t>(end_row + diagonal, 0, columns);
  }
};

}  // namespace attentile::products
