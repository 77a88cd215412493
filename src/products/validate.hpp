// Checks a call of any product operation, once for all back ends, and lowers it to products.
#pragma once

#include "attentile/attentile.h"
#include "base/validation/argument.hpp"
#include "base/validation/call_memory.hpp"
#include "products/problem.hpp"
#include "products/stack.hpp"

namespace attentile::products {

// A valid call. Its constructors throw Failure on anything else.
class ValidatedCall {
 public:
  explicit ValidatedCall(const attentile_attention_scores_args* args);
  explicit ValidatedCall(const attentile_triangular_matmul_args* args);
  explicit ValidatedCall(const attentile_batched_matmul_args* args);
  ValidatedCall(const attentile_attention_scores_args* args,
                const attentile_attention_scores_gradients* gradients);
  ValidatedCall(const attentile_triangular_matmul_args* args,
                const attentile_triangular_matmul_gradients* gradients);
  ValidatedCall(const attentile_batched_matmul_args* args,
                const attentile_batched_matmul_gradients* gradients);

  // memory() points into the object's own copies of the tensors.
  ValidatedCall(const ValidatedCall&) = delete;
  ValidatedCall& operator=(const ValidatedCall&) = delete;

  const Problem& problem() const { return problem_; }
  const CallData& data() const { return data_; }
  const CallMemory& memory() const { return memory_; }
  DeviceId device() const { return first_.device(); }

 private:
  struct Names {
    const char* first;
    const char* second;
    const char* grad_first;
    const char* grad_second;
  };

  void take_gradients(const attentile_tensor& out, const attentile_tensor& first,
                      const attentile_tensor& second);
  void take_tensors(const Names& names, const attentile_tensor& first,
                    const attentile_tensor& second, const attentile_tensor& out);
  void check_results(const Shape& out_shape);
  void lower(const attentile_attention_scores_args& args);
  void lower(const attentile_triangular_matmul_args& args);
  void lower(const attentile_batched_matmul_args& args);
  // Adds result = left right^T, with the options in `product`, if that result is wanted.
  void add(const Argument& result, Product product, const Shape& sizes,
           const Operands<Stack>& stacks);

  bool backward_ = false;
  attentile_tensor views_[5] = {};
  Argument first_, second_;
  Argument out_;  // in a backward pass, its gradient
  Argument grad_first_, grad_second_;
  Problem problem_;
  CallData data_;
  CallMemory memory_;
};

}  // namespace attentile::products
