// Checks a call of any product operation, once for all back ends, and lowers it to products.
#pragma once

#include "base/validation/validated_call.hpp"
#include "products/problem.hpp"
#include "products/stack.hpp"

namespace attentile::products {

class Validated : public ValidatedCall<Problem, CallData> {
 public:
  explicit Validated(const attentile_attention_scores_args* given,
                     IfBackward<attentile_attention_scores_gradients> gradients = {});
  explicit Validated(const attentile_triangular_matmul_args* given,
                     IfBackward<attentile_triangular_matmul_gradients> gradients = {});
  explicit Validated(const attentile_batched_matmul_args* given,
                     IfBackward<attentile_batched_matmul_gradients> gradients = {});

 private:
  // The names are those of the two inputs, and then those of their gradients.
  void take_tensors(const std::array<const char*, 4>& names, const attentile_tensor& first,
                    const attentile_tensor& second, const attentile_tensor& out, auto gradients);
  // Adds result = left right^T, with the options in `product`, if that result is wanted.
  void add(const Argument& result, Product product, const Shape& sizes,
           const Operands<Stack>& stacks);

  Argument first_, second_;
  Argument out_;  // in a backward pass, its gradient
  Argument grad_first_, grad_second_;
};

}  // namespace attentile::products
