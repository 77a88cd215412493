// Gradients that are known without any arithmetic.
#pragma once

#include "delta/gpu/outside_rows.cuh"

namespace attentile::cuda::delta_kernels {

// Every gradient that has tokens. The blocks share the work as in fill().
ATTENTILE_DEVICE void fill_gradients(const Call& call, int item, Range<int> key_heads,
                                     Range<int> tokens, float value, int block = 0,
                                     int blocks = 1) {
#pragma unroll 1
  for (int index = 0; index < 6; ++index) {
    const Numbers& tensor = index == 0   ? call.grad_q
                            : index == 1 ? call.grad_k
                            : index == 2 ? call.grad_feature_log_decay
                            : index == 3 ? call.grad_v
                            : index == 4 ? call.grad_beta
                                         : call.grad_log_decay;
    const int heads = index < 2 ? call.key_parts : call.group;
    const int columns = index < 3 ? call.key_features : index == 3 ? call.value_features : 1;
    fill(tensor, {item, {key_heads.begin * heads, key_heads.end * heads}, tokens, {0, columns}},
         value, block, blocks);
  }
}

// Whether all gradients of a key head's sequence are NaN, as they are once a model has diverged.
// NaN in the whole last row of grad_out spoils the state's gradient, unless a reset clears it, and
// NaN in each other row spoils that of its query. The whole block must call it.
ATTENTILE_DEVICE bool has_diverged(const Call& call, const delta::Sequence& sequence,
                                   int key_head) {
  const Range<int> tokens = sequence.tokens;
  const auto in_all = [&](const Numbers& tensor, Range<int> rows, int columns, auto holds) {
    bool all = true;
    const int64_t count = tensor.present() ? int64_t{rows.size()} * call.group : 0;
#pragma unroll 1
    for (int64_t row = threadIdx.x; row < count; row += blockDim.x) {
      const int64_t first =
          tensor.offset(sequence.item, key_head * call.group + static_cast<int>(row % call.group),
                        rows.begin + static_cast<int>(row / call.group));
#pragma unroll 1
      for (int column = 0; column < columns; ++column) {
        all &= holds(read_number(tensor, first + column * tensor.column));
      }
    }
    return __syncthreads_and(all) != 0;
  };
  const auto is_nan = [](float value) { return value != value; };
  const auto keeps = [](float log) { return log != -kInfinity; };
  return !tokens.empty() &&
         in_all(call.grad_out, {tokens.end - 1, tokens.end}, call.value_features, is_nan) &&
         in_all(call.grad_out, tokens, 1, is_nan) && in_all(call.log_decay, tokens, 1, keeps) &&
         in_all(call.feature_log_decay, tokens, call.key_features, keeps);
}

}  // namespace attentile::cuda::delta_kernels
