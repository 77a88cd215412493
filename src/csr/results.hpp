// The layout of a CSR result, for the operations that give one.
#pragma once

#include "base/api/results.hpp"

namespace attentile::api {

// Gives `out` its shape, and describes the one of its tensors that `result` points to. The values
// have the type and device of `model`.
attentile_tensor describe_csr(attentile_csr& out, const attentile_tensor* result,
                              const Argument& model, const Shape& shape, int64_t capacity);

}  // namespace attentile::api
