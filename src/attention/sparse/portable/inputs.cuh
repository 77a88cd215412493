// What all three kernels are given, how they make logits and their gradients, and how one is
// launched.
#pragma once

#include "attention/gpu/kernel_inputs.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/plans/portable_tiles.hpp"
#include "attention/sparse/portable/launches.hpp"
#include "attention/sparse/portable/warp.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::listed::portable {

struct Row {
  int head;
  int query;
};

// The lists of one group of heads of one item.
struct Matrix {
  int item;
  int group;
};

struct Inputs : KernelInputs {
  Lists lists;
  GlobalRows q, k, v, grad_out;
  Strided<const uint8_t> mask;
  Divisor group_heads;
  Divisor groups;
  Divisor query_blocks;

  explicit Inputs(const Arguments& args)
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

// Turns products into logits. on_slope(r, column, derivative) hears of the softcap. A product that
// has overflowed would look like a hidden key, so it becomes NaN, which leads to the exact route.
template <typename Element, typename OnSlope>
ATTENTILE_DEVICE void make_logits(Scores& scores, const ScoreModifiers& modifiers,
                                  OnSlope on_slope) {
  constexpr float kLargestQuickCap = 256;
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
  if (!kIsFloat32<Element> && softcap.cap >= 1 && softcap.cap <= kLargestQuickCap) {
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

// A Block has the type Parameters, is made from those, and has run().
template <typename Block, int kMostWarps, typename SpillPolicy>
__global__ void __launch_bounds__(kMostWarps* kWarpThreads, 1)
    sparse_portable(const __grid_constant__ typename Block::Parameters parameters) {
  Block(parameters).run();
}

template <template <typename> class Block, SparseKernel kKernel, typename Parameters>
void launch_blocks(const Arguments& args, const GatherBlock& block, int64_t blocks,
                   const Parameters& parameters) {
  const LaunchConfig config{.blocks = blocks,
                            .threads = block.warps() * kWarpThreads,
                            .shared_bytes = static_cast<size_t>(block.shared_bytes()),
                            .shared_limit = kPortableLeastSharedBytes};
  void* const stream = args.dense.stream;
  with_any_element(args.problem.dense.type(), [&]<typename Element>() {
    constexpr int kWarps = GatherBlock::most_warps(kKernel);
    if constexpr (kIsFloat32<Element> && kWarps < GatherBlock::kMostSlices) {
      // Past 512 features, one more slice leaves each thread a third fewer registers.
      if (block.warps() > kWarps) {
        return launch_kernel<sparse_portable<Block<Element>, GatherBlock::kMostSlices, MaySpill>>(
            config, stream, parameters);
      }
    }
    launch_kernel<sparse_portable<Block<Element>, kWarps, void>>(config, stream, parameters);
  });
}

}  // namespace attentile::cuda::listed::portable
