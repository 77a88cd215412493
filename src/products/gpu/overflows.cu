// Sums again, in float64, each element of a product that is not finite. A warp takes a row.
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/feature_maps.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "products/gpu/launches.hpp"

namespace attentile::cuda::products_kernels {
namespace {

struct WrittenProduct {
  products::Product product;
  products::ProductData data;
};

ATTENTILE_DEVICE float element_of(std::byte* data, ElementType type, int64_t offset) {
  return read_number({.data = data, .strides = {}, .type = type}, offset);
}

// `first` has the offsets of the left factor's row and the right one's column. A NaN ends the sum.
ATTENTILE_DEVICE double wide_sum(const WrittenProduct& written,
                                 const products::Operands<int64_t>& first, Range<int64_t> terms) {
  const products::Product& product = written.product;
  const auto factor = [&](std::byte* data, const products::MatrixLayout& layout, int64_t offset,
                          int64_t term) {
    const float element = element_of(data, product.type, offset + term * layout.inner);
    return double{mapped(layout.map, element)};
  };
  double sum = 0;
#pragma unroll 1
  for (int64_t summand = 0; summand < product.summands.count && sum == sum; ++summand) {
    const products::Operands<int64_t> offsets = product.summands.offsets(summand);
#pragma unroll 1
    for (int64_t term = terms.begin; term < terms.end && sum == sum; ++term) {
      sum =
          fma(factor(written.data.left, product.layouts.left, first.left + offsets.left, term),
              factor(written.data.right, product.layouts.right, first.right + offsets.right, term),
              sum);
    }
  }
  return sum;
}

__global__ void __launch_bounds__(kLoopThreads)
    redo_product_overflows(const __grid_constant__ WrittenProduct written) {
  const products::Product& product = written.product;
  const auto& layouts = product.layouts;
  const Numbers result{.data = written.data.result, .strides = {}, .type = product.type};
  for_each_warp_task(product.items.count * product.rows, [&](int64_t index) {
    const int64_t row = index % product.rows;
    const products::Operands<int64_t> item = product.items.offsets(index / product.rows);
    const int64_t columns = product.columns_of(row + 1);
#pragma unroll 1
    for (int64_t column = lane_index(); column < columns; column += kWarpThreads) {
      const int64_t place =
          item.result + row * layouts.result.outer + column * layouts.result.inner;
      if (read_number(result, place) * 0 == 0) continue;
      double sum = wide_sum(written,
                            {.left = item.left + row * layouts.left.outer,
                             .right = item.right + column * layouts.right.outer},
                            product.terms_of(row, row + 1));
      if (layouts.preimage.map != FeatureMap::none) {
        const int64_t input =
            item.preimage + row * layouts.preimage.outer + column * layouts.preimage.inner;
        sum *= times_slope(layouts.preimage.map, 1,
                           element_of(written.data.preimage, product.type, input));
      }
      write_number(result, place, static_cast<float>(sum * product.second_scale * product.scale));
    }
  });
}

}  // namespace

void launch_overflow_redo(const products::Product& product, const products::ProductData& data,
                          void* stream) {
  launch_for<redo_product_overflows, kLoopThreads / kWarpThreads>(
      product.items.count * product.rows, stream, WrittenProduct{product, data});
}

}  // namespace attentile::cuda::products_kernels
