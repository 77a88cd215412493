// Cards and attention problems to plan for, with no memory and no device behind them.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "base/device_info.hpp"

namespace attentile {

inline constexpr GpuInfo kH100{90, 132, 227 << 10, 50 << 20};
inline constexpr GpuInfo kA100{80, 108, 163 << 10, 40 << 20};
inline constexpr GpuInfo kRtx{89, 128, 99 << 10, 72 << 20};

inline Layout contiguous(ElementType type, int64_t heads, int64_t rows, int64_t columns) {
  return {type, 16, {heads * rows * columns}, rows * columns, columns, 1};
}

// Four items of eight key heads, with the gradients of q, k and v in the backward pass.
inline AttentionProblem make_problem(Pass pass, ElementType type, int64_t tokens,
                                     int64_t key_features, int64_t value_features,
                                     int64_t query_heads = 8) {
  AttentionProblem problem;
  problem.pass = pass;
  problem.batch.sizes[0] = 4;
  problem.query_heads = query_heads;
  problem.key_heads = problem.value_heads = 8;
  problem.queries = problem.keys = tokens;
  problem.key_features = key_features;
  problem.value_features = value_features;
  AttentionLayouts& layouts = problem.layouts;
  layouts.q = contiguous(type, query_heads, tokens, key_features);
  layouts.k = contiguous(type, 8, tokens, key_features);
  layouts.v = contiguous(type, 8, tokens, value_features);
  layouts.out = contiguous(type, query_heads, tokens, value_features);
  if (pass == Pass::backward) {
    layouts.row_stats = contiguous(wide_type(type), query_heads, tokens, 2);
    layouts.grad_out = layouts.out;
    layouts.grad_q = layouts.q;
    layouts.grad_k = layouts.k;
    layouts.grad_v = layouts.v;
  }
  return problem;
}

}  // namespace attentile
