// Finds a packed call's sequences and results in its memory.
#pragma once

#include "attention/operands.hpp"
#include "attention/packed/sequences.hpp"
#include "attention/packed/spare_rows.hpp"

namespace attentile {

inline const Operand& offsets_of_keys(const AttentionProblem& problem) {
  return problem.layouts.cu_seqlens_k.present() ? operand::kCuSeqlensK : operand::kCuSeqlensQ;
}

inline varlen::Offsets offsets_in(const Operand& tensor, const AttentionProblem& problem,
                                  const AttentionData& data) {
  const Layout& layout = problem.layouts.*tensor.layout;
  return {data.*tensor.data, layout.head, layout.type == ElementType::int64};
}

// They are absent if the call is not packed. Over a cache only their queries mean anything.
varlen::Sequences sequences_of(const AttentionProblem& problem, const AttentionData& data);

varlen::SpareRows spare_rows_of(const AttentionProblem& problem, const AttentionData& data);

}  // namespace attentile
