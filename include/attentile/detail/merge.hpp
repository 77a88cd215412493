// Merging partial attention in C++. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include <vector>

#include "attentile/detail/pass.hpp"

namespace attentile {
inline namespace v1 {

// The result of attention over some of the keys.
struct MergePart {
  TensorView out;
  TensorView lse;
};

struct MergeResults {
  MutableTensorView out;
  std::optional<MutableTensorView> lse{};
};

namespace detail {

inline void check_part_count(size_t parts) {
  if (parts <= ATTENTILE_MAX_MERGED_PARTS) return;
  throw Error(ATTENTILE_INVALID_ARGUMENT, "merge_attention: there are " + std::to_string(parts) +
                                              " parts; the limit is " +
                                              std::to_string(ATTENTILE_MAX_MERGED_PARTS));
}

}  // namespace detail

// A forward call. Like Attention, it holds views and no data.
class MergeAttention : public ATTENTILE_PASS(attentile_merge_attention) {
 public:
  [[nodiscard]] MergeAttention(const std::vector<MergePart>& parts, const MergeResults& results)
      : Pass(to_c(parts, results)) {}

 private:
  static attentile_merge_attention_args to_c(const std::vector<MergePart>& parts,
                                             const MergeResults& results) {
    attentile_merge_attention_args args{};
    detail::check_part_count(parts.size());
    args.size = sizeof(args);
    for (size_t part = 0; part < parts.size(); ++part) {
      args.outs[part] = parts[part].out.c_tensor();
      args.lses[part] = parts[part].lse.c_tensor();
    }
    args.out = results.out.c_tensor();
    args.lse = detail::to_c(results.lse);
    return args;
  }
};

// The gradients that a backward pass is given.
struct MergeResultGradients {
  TensorView out;
  std::optional<TensorView> lse{};
};

// The gradients that it computes for one part. They are overwritten.
struct MergePartGradients {
  std::optional<MutableTensorView> out{};
  std::optional<MutableTensorView> lse{};
};

// The backward pass of a call whose parts are unchanged. It needs none of that call's results.
class MergeAttentionBackward : public ATTENTILE_PASS(attentile_merge_attention_backward) {
 public:
  [[nodiscard]] MergeAttentionBackward(const MergeAttention& forward,
                                       const MergeResultGradients& given,
                                       const std::vector<MergePartGradients>& wanted)
      : Pass(forward.c_args(), to_c(given, wanted)) {}

 private:
  static attentile_merge_attention_gradients to_c(const MergeResultGradients& given,
                                                  const std::vector<MergePartGradients>& wanted) {
    attentile_merge_attention_gradients gradients{};
    detail::check_part_count(wanted.size());
    gradients.size = sizeof(gradients);
    gradients.out = given.out.c_tensor();
    gradients.lse = detail::to_c(given.lse);
    for (size_t part = 0; part < wanted.size(); ++part) {
      gradients.outs[part] = detail::to_c(wanted[part].out);
      gradients.lses[part] = detail::to_c(wanted[part].lse);
    }
    return gradients;
  }
};

}  // namespace v1
}  // namespace attentile
