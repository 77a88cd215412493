// Checks a softmax attention call, once for all back ends. arguments.cpp takes the tensors out of
// each entry point's C structs, and validate.cpp checks them, whichever struct they came in.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include "attentile/attentile.h"
#include "attention/operands.hpp"
#include "base/validation/validated_call.hpp"

namespace attentile {

void read_options(const attentile_attention_args& args, AttentionProblem& problem);
void read_options(const attentile_attention_with_cache_args& args, AttentionProblem& problem);

// A call that is valid but for the values in its tensors. Its constructors throw Failure on
// anything else, and allocate nothing otherwise. A gradient that has no element is absent from the
// problem. The caller's structs must outlive the object.
class ValidatedAttention : public ValidatedCall<AttentionProblem, AttentionData> {
 public:
  // After `args` come the sequences if they are packed, and the gradients in the backward pass.
  template <typename... Structs>
  explicit ValidatedAttention(const attentile_attention_args* args, const Structs*... structs)
      : ValidatedAttention(pass_of<Structs...>(), args, structs...) {
    lay_out_tensors();
  }
  explicit ValidatedAttention(const attentile_attention_with_cache_args* given);

  // The tensor that the caller gave for an operand, which may be absent.
  Argument operator[](const Operand& operand) const;

 protected:
  // For a call that has further tensors. It checks all of attention's own, and reads the options.
  // The derived class then adds its tensors to memory_, and ends with lay_out_tensors(). Under
  // Pass::backward, `out` and `row_stats` are inputs.
  template <typename... Structs>
  ValidatedAttention(Pass pass, const attentile_attention_args* args, const Structs*... structs) {
    problem_.pass = pass;
    if ((std::is_same_v<Structs, attentile_sequences> || ...)) {
      problem_.query_layout = QueryLayout::packed;
      problem_.key_source = KeySource::packed;
    }
    const attentile_attention_args& options = take(args);
    (take(structs), ...);
    check_tensors();
    read_options(options, problem_);
  }

  template <typename... Structs>
  static constexpr Pass pass_of() {
    return (std::is_same_v<Structs, attentile_attention_gradients> || ...) ? Pass::backward
                                                                           : Pass::forward;
  }

  // The struct that the constructor was given, with every field of this release.
  const attentile_attention_args& whole_args(const attentile_attention_args* given) const {
    return given->size >= sizeof(*given) ? *given : args_;
  }

  // The batch axes as the caller gave them, or the packed sequences.
  const Shape& batch() const { return batch_; }

  // `further` are layouts over batch(), whose batch axes are merged with those of the rest.
  void lay_out_tensors(std::span<Layout* const> further = {});

 private:
  // Trivial, so that the unused ones cost nothing.
  struct Given {
    const Operand* operand;
    const char* name;
    const attentile_tensor* view;
    Access access;

    Argument argument() const { return {name, view}; }
  };

  std::span<const Given> given() const { return {given_.data(), count_}; }
  void take(const Operand& operand, const attentile_tensor& view, Access access = Access::read);
  void take_required(const Operand& operand, const attentile_tensor& view,
                     Access access = Access::read, const char* name = nullptr);
  void take_masks_and_modifiers(const auto& args);
  const attentile_attention_args& take(const attentile_attention_args* given);
  void take(const attentile_attention_gradients* given);
  void take(const attentile_sequences* given);

  // Once all tensors are taken, q first.
  void check_tensors();

  // Filled only if the caller's structs are those of an earlier release, and so too short.
  attentile_attention_args args_;
  attentile_attention_gradients gradients_;
  attentile_sequences sequences_;
  attentile_attention_with_cache_args cache_args_;

  static constexpr size_t kMaxOperands = sizeof(AttentionData) / sizeof(void*);
  std::array<Given, kMaxOperands> given_;
  size_t count_ = 0;
  Shape batch_;
};

}  // namespace attentile
