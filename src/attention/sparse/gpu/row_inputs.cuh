// What the kernels that gather their own rows are given, and how they make logits and their
// gradients.
#pragma once

#include "attention/gpu/kernel_inputs.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/sparse/gpu/launch_arguments.hpp"
#include "attention/sparse/quick_cap.hpp"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::listed {

struct Row {
  int head;
  int query;
};

// The lists of one group of heads of one item.
struct Matrix {
  int item;
  int group;
};

struct RowInputs : KernelInputs {
  Lists lists;
  GlobalRows q, k, v, grad_out;
  Strided<const uint8_t> mask;
  Divisor group_heads;
  Divisor groups;
  Divisor query_blocks;

  explicit RowInputs(const Arguments& args)
      : KernelInputs(args.dense),
        lists(args.lists),
        mask(args.mask()),
        group_heads(static_cast<int>(args.problem.group_heads())),
        groups(query_heads / group_heads.value()),
        query_blocks(lists.query_blocks) {
    const LaunchArguments& dense = args.dense;
    const AttentionProblem& problem = dense.problem;
    q = dense.rows(dense.data.q, problem.layouts.q, problem.key_features);
    k = dense.rows(dense.data.k, problem.layouts.k, problem.key_features);
    v = dense.rows(dense.data.v, problem.layouts.v, problem.value_features);
    grad_out = dense.rows(dense.data.grad_out, problem.layouts.grad_out, problem.value_features);
  }

  ATTENTILE_DEVICE Matrix matrix_at(int number) const {
    const auto [item, group] = groups.divide(number);
    return {item, group};
  }
  ATTENTILE_DEVICE int first_head(Matrix matrix) const {
    return matrix.group * group_heads.value();
  }
  ATTENTILE_DEVICE int key_head(Matrix matrix) const {
    return first_head(matrix) / heads_per_key_head;
  }
  ATTENTILE_DEVICE int value_head(Matrix matrix) const {
    return first_head(matrix) / heads_per_value_head;
  }

  // The rows of a list are numbered by query and then by head.
  ATTENTILE_DEVICE Row row_at(Matrix matrix, int query_block, int row) const {
    const auto [query, head] = group_heads.divide(row);
    return {first_head(matrix) + head, query_block * lists.block_queries.value() + query};
  }

  // Its entry is query % QueryBlock::kQueries.
  ATTENTILE_DEVICE QueryBlock& block_of(int item, Row row) const {
    return blocks[(item * query_heads + row.head) * blocks_per_head +
                  static_cast<unsigned>(row.query) / QueryBlock::kQueries];
  }
};

ATTENTILE_DEVICE bool holds(Range<int> keys, int key) {
  return static_cast<unsigned>(key - keys.begin) < static_cast<unsigned>(keys.end - keys.begin);
}

// What a part of a softmax is multiplied by to join the whole. Both references may be -inf.
ATTENTILE_DEVICE float weight_of_part(float own_reference, float reference) {
  return own_reference == reference ? 1 : fast_exp2((own_reference - reference) * kLog2E);
}

// Whether a kernel has the accurate tanh, the hardware's, or both.
enum class Caps { accurate, quick, either };

// Turns products into logits. on_slope(r, column, derivative) hears of the softcap. A product that
// has overflowed would look like a hidden key, so it becomes NaN, which leads to the exact route.
template <Caps kCaps, int kColumns, typename OnSlope>
ATTENTILE_DEVICE void make_logits(Accumulator<kColumns>& scores, const ScoreModifiers& modifiers,
                                  OnSlope on_slope) {
  scores.for_each(
      [&](float& score, int, int) { score = fmaf(score, 0, __fmul_rn(score, modifiers.scale)); });
  const Softcap& softcap = modifiers.softcap;
  if (!softcap.present()) [[likely]]
    return;
  const auto cap_with = [&](auto cap) {
    scores.for_each([&](float& logit, int r, int column) {
      const Capped capped = cap(logit);
      logit = capped.logit;
      on_slope(r, column, capped.derivative);
    });
  };
  if (kCaps == Caps::quick || (kCaps == Caps::either && is_quick_cap(softcap.cap))) {
    cap_with([&](float logit) { return softcap.apply_quickly(logit); });
  } else {
    cap_with([&](float logit) { return softcap.apply(logit); });
  }
}

// Turns a logit into its weight, and dP - delta into the logit's gradient. Both are 0 for a hidden
// key, whatever it holds.
ATTENTILE_DEVICE void differentiate(float& logit, float& gradient, float reference, float shift) {
  const bool hidden = logit == -kInfinity;
  logit = hidden ? 0 : fast_exp2(fmaf(logit - reference, kLog2E, shift));
  gradient = hidden ? 0 : logit * gradient;
}

}  // namespace attentile::cuda::listed
