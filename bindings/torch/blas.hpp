// Hands a batched product to PyTorch's BLAS if that can take its tensors as they lie.
#pragma once

#include "call.hpp"

namespace attentile::torch {

// For a call that is prepared. Both return whether nothing is left for the library. A gradient that
// has been computed becomes absent in `gradients`.
bool multiply_by_blas(Call& call, const attentile_batched_matmul_args& args);
bool differentiate_by_blas(Call& call, const attentile_batched_matmul_args& args,
                           attentile_batched_matmul_gradients& gradients);

}  // namespace attentile::torch
