// Checks a call for attention's tangents: the forward call that they belong to, and then their own
// tensors.
#pragma once

#include <array>

#include "attention/tangent/problem.hpp"
#include "attention/validate.hpp"

namespace attentile {

// The inputs that may have a tangent.
inline constexpr std::array kMovingInputs = {&operand::kQ,    &operand::kK,     &operand::kV,
                                             &operand::kBias, &operand::kSinks, &operand::kSlopes};

class ValidatedTangent : private ValidatedAttention {
 public:
  ValidatedTangent(const attentile_attention_args* args,
                   const attentile_attention_tangents* tangents);
  ValidatedTangent(const attentile_attention_args* args,
                   const attentile_attention_tangents* tangents,
                   const attentile_attention_score_derivatives* derivatives);

  using ValidatedAttention::device;
  using ValidatedAttention::memory;

  const TangentProblem& problem() const { return whole_; }
  const TangentData& data() const { return whole_data_; }

 private:
  attentile_attention_tangents take_inputs(const attentile_attention_tangents* given);
  Argument take(const Argument& argument, Access access, ElementType type, const Shape& shape);
  void place(const Argument& tensor, int inner_axes, Layout& layout, void*& data);
  void place_tangent(const Argument& tangent, const Operand& operand);
  Shape rows() const;
  void finish();

  TangentProblem whole_;
  TangentData whole_data_;
  std::array<Layout*, CallMemory::kCapacity> further_;
  size_t further_count_ = 0;
};

}  // namespace attentile
