#include "attention/hopper/launches.hpp"

#include "base/cuda/runtime/check.hpp"
#include "base/cuda/runtime/tensor_map.hpp"

namespace attentile::cuda::sm90 {

TensorMaps::TensorMaps(const Slice& slice, int query_rows, int key_rows, int bias_rows) {
  const AttentionProblem& problem = slice.problem;
  const AttentionOperands<Layout>& layouts = problem.layouts;
  const auto map = [&](void* data, const Layout& layout, int64_t heads, int64_t rows,
                       int64_t columns, int tile_rows) {
    return encode_tensor_map(data, RowMap(slice.items(), heads, rows, columns,
                                          slice.strides(layout), size_of(layout.type), tile_rows));
  };
  q = map(slice.data.q, layouts.q, problem.query_heads, problem.queries, problem.key_features,
          query_rows);
  if (problem.keys == 0) {
    // The driver takes no empty tensor. Kernels only ask this stand-in for rows outside it.
    k = v = map(slice.data.q, layouts.q, 1, 1, problem.key_features, key_rows);
    return;
  }
  const auto key_map = [&](void* data, const Layout& layout, int64_t heads, int64_t columns) {
    const PageTable& pages = slice.pages;
    if (!pages.present()) return map(data, layout, heads, problem.keys, columns, key_rows);
    return encode_tensor_map(
        data, RowMap(pages.pool, heads, pages.page_size.value(), columns, slice.strides(layout),
                     size_of(layout.type), pages.box_rows(key_rows)));
  };
  k = key_map(slice.data.k, layouts.k, problem.key_heads, problem.key_features);
  v = key_map(slice.data.v, layouts.v, problem.value_heads, problem.value_features);
  if (problem.pass == Pass::backward) {
    grad_out = map(slice.data.grad_out, layouts.grad_out, problem.query_heads, problem.queries,
                   problem.value_features, query_rows);
  }
  if (layouts.bias.present()) {
    bias = map(slice.data.bias, layouts.bias, problem.query_heads, problem.queries, problem.keys,
               bias_rows);
  }
}

int* start_counter(const Slice& slice, const Sm90Launch& launch) {
  if (!launch.counter_offset) return nullptr;
  int* const counter = slice.scratch<int>(*launch.counter_offset);
  if (slice.problem.pass == Pass::backward) return counter;
  check(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(slice.stream)),
        "zeroing a counter");
  return counter;
}

}  // namespace attentile::cuda::sm90
