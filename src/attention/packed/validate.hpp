// Checks a call of attention over packed sequences, once for all back ends.
#pragma once

#include <cstddef>
#include <functional>

#include "attentile/attentile.h"
#include "attention/packed/problem.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/validate.hpp"

namespace attentile {

class ValidatedVarlen {
 public:
  ValidatedVarlen(const attentile_attention_args* args, const attentile_sequences* sequences);
  ValidatedVarlen(const attentile_attention_args* args, const attentile_sequences* sequences,
                  const attentile_attention_gradients* gradients);

  const VarlenProblem& problem() const { return problem_; }
  const AttentionData& data() const { return data_; }
  DeviceId device() const { return dense_.device(); }
  const CallMemory& memory() const { return memory_; }

  Argument query_offsets() const { return {"cu_seqlens_q", &sequences_.cu_seqlens_q}; }
  Argument key_offsets() const {
    return problem_.shares_offsets ? query_offsets()
                                   : Argument("cu_seqlens_k", &sequences_.cu_seqlens_k);
  }

  // Throws if an offset is bad. `on_host` gives the address of a tensor's first element, in the
  // tensor or in a copy of it that lasts until the next call.
  void check_offsets(const std::function<const std::byte*(const Argument&)>& on_host) const;

 private:
  void validate();
  void read_sequences();
  void read_positions();
  void read_slope_gradient();

  attentile_attention_args args_;
  attentile_sequences sequences_;
  attentile_tensor grad_alibi_slopes_{};
  ValidatedAttention dense_;
  VarlenProblem problem_;
  AttentionData data_;
  CallMemory memory_;
};

varlen::Offsets offsets_in(const Argument& tensor, const void* first);

}  // namespace attentile
