// Describes the tensors to the copy engine, and launches the kernels that the plan names.
#include "base/cuda/runtime/tensor_map.hpp"
#include "delta/hopper/forward/launch.hpp"
#include "delta/hopper/forward/parameters.cuh"

namespace attentile::cuda::delta_kernels {

void launch_hopper_forward(const Call& call, const HopperForwardPlan& plan, std::byte* workspace,
                           void* stream) {
  const auto map = [&](const Rows& rows, int heads, int columns) {
    return encode_tensor_map(rows.data, RowMap(call.items, heads, call.sequences.tokens, columns,
                                               rows.strides, 2, kChunkTokens));
  };
  const forward::Parameters parameters{map(call.q, call.key_heads, call.key_columns),
                                       map(call.k, call.key_heads, call.key_columns),
                                       map(call.v, call.value_heads, call.value_columns),
                                       map(call.out, call.value_heads, call.value_columns),
                                       call,
                                       plan,
                                       workspace,
                                       Divisor(call.value_heads),
                                       Divisor(call.group)};
  if (plan.prepared == forward::Prepared::nothing) return launch_fused_sweep(parameters, stream);
  if (plan.prepared == forward::Prepared::weights) {
    launch_head_weights(parameters, stream);
  } else {
    launch_feature_weights(parameters, stream);
  }
  launch_prepared_sweep(parameters, stream);
}

}  // namespace attentile::cuda::delta_kernels
