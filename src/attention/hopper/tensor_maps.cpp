#include "attention/hopper/tensor_maps.hpp"

#include "base/cuda/runtime/tensor_map.hpp"

namespace attentile::cuda::hopper {

TensorMaps::TensorMaps(const LaunchArguments& args, int query_rows, int key_rows, int bias_rows) {
  const AttentionProblem& problem = args.problem;
  const AttentionOperands<Layout>& layouts = problem.layouts;
  const auto map = [&](void* data, const Layout& layout, int64_t heads, int64_t rows,
                       int64_t columns, int tile_rows) {
    return encode_tensor_map(data, RowMap(args.items(), heads, rows, columns, args.strides(layout),
                                          size_of(layout.type), tile_rows));
  };
  q = map(args.data.q, layouts.q, problem.query_heads, problem.queries, problem.key_features,
          query_rows);
  if (problem.keys == 0) {
    // The driver takes no empty tensor. Kernels only ask this stand-in for rows outside it.
    k = v = map(args.data.q, layouts.q, 1, 1, problem.key_features, key_rows);
    return;
  }
  const auto key_map = [&](void* data, const Layout& layout, int64_t heads, int64_t columns) {
    const PageTable& pages = args.pages;
    if (!pages.present()) return map(data, layout, heads, problem.keys, columns, key_rows);
    return encode_tensor_map(
        data, RowMap(pages.pool, heads, pages.page_size.value(), columns, args.strides(layout),
                     size_of(layout.type), pages.box_rows(key_rows)));
  };
  k = key_map(args.data.k, layouts.k, problem.key_heads, problem.key_features);
  v = key_map(args.data.v, layouts.v, problem.value_heads, problem.value_features);
  if (problem.pass == Pass::backward) {
    grad_out = map(args.data.grad_out, layouts.grad_out, problem.query_heads, problem.queries,
                   problem.value_features, query_rows);
  }
  if (layouts.bias.present()) {
    bias = map(args.data.bias, layouts.bias, problem.query_heads, problem.queries, problem.keys,
               bias_rows);
  }
}

}  // namespace attentile::cuda::hopper
