// Checks a call of attention to listed keys: the dense call, and then its lists.
#pragma once

#include "attention/sparse/problem.hpp"
#include "attention/validate.hpp"

namespace attentile {

// Valid but for the values of the indices, which sparse/values.hpp checks.
class ValidatedSparseAttention : private ValidatedAttention {
 public:
  // The gradients come last in the backward pass.
  template <typename... Gradients>
  ValidatedSparseAttention(const attentile_attention_args* args, const attentile_key_lists* lists,
                           const Gradients*... gradients)
      : ValidatedAttention(pass_of<Gradients...>(), args, gradients...) {
    refuse_dense_options(args);
    read_lists(lists);
  }

  using ValidatedAttention::device;
  using ValidatedAttention::memory;

  const SparseAttentionProblem& problem() const { return sparse_problem_; }
  const SparseAttentionData& data() const { return sparse_data_; }
  const Argument& indices() const { return indices_; }

 private:
  void refuse_dense_options(const attentile_attention_args* args) const;
  void read_lists(const attentile_key_lists* given);

  SparseAttentionProblem sparse_problem_;
  SparseAttentionData sparse_data_;
  Argument indices_;
};

}  // namespace attentile
