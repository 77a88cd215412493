#include "attention/plans/cpu_plan.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "base/failure.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

constexpr int64_t kMaxFoldedHeads = 64;
// A block's own buffers should leave room for the tiles in a 512 KB second-level cache.
constexpr int64_t kBlockBytes = int64_t{256} << 10;
// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 5e5;
// Enough work items for each thread that the last to finish is not far behind.
constexpr int64_t kItemsPerThread = 4;
// Enough that one long sequence among many short ones still occupies a good many threads.
constexpr int64_t kMaxUnevenSplits = 16;
// Adding up more float32 terms than this one by one costs more accuracy than a gradient can spare.
constexpr int64_t kMaxPlainTerms = 1024;

int64_t wide_bytes(const AttentionProblem& problem) { return size_of(wide_type(problem.type())); }

// An odd number of granules, so that a column of a tile spreads over all cache sets.
int64_t pitch_for(int64_t features) {
  return (ceil_div(features, kCpuFeatureGranule) | 1) * kCpuFeatureGranule;
}

int64_t heads_to_fold(const AttentionProblem& problem) {
  const int64_t sharing = problem.group_heads();
  int64_t folded = std::min(sharing, kMaxFoldedHeads);
  while (sharing % folded != 0) --folded;
  return folded;
}

// Where heads take turns in memory, token by token or in small pages, a block that read one of them
// would keep jumping. With few keys, fewer blocks save the cost of starting each.
int64_t groups_to_fold(const AttentionProblem& problem, int64_t group) {
  const auto& layouts = problem.layouts;
  const auto readable_in_place = [](const Layout& layout, int64_t features) {
    return layout.column == 1 && features % kCpuFeatureGranule == 0;
  };
  const bool possible = !layouts.weights.present() && problem.key_heads == problem.value_heads &&
                        readable_in_place(layouts.k, problem.key_features) &&
                        readable_in_place(layouts.v, problem.value_features);
  const bool interleaved = std::abs(layouts.k.head) / kCpuTileKeys < std::abs(layouts.k.row);
  if (!possible || (!interleaved && problem.keys > kCpuTileKeys)) return 1;
  int64_t groups =
      std::min(kCpuRowGranule / padded_decode_rows(group * problem.queries), problem.key_heads);
  while (problem.key_heads % groups != 0) --groups;
  return groups;
}

// The same in both passes, which must round the logits alike.
PairProduct choose_pairs(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  // A scale of 0 is no power of two, and so cannot be folded into the queries' exponents.
  const bool possible = problem.type() == ElementType::bfloat16 && !plan.decode &&
                        problem.scale != 0 && problem.key_features > 0 &&
                        problem.value_features > 0;
  if (possible && plan.instruction_set == InstructionSet::amx) return PairProduct::amx;
  if (possible && plan.instruction_set == InstructionSet::avx512_bf16)
    return PairProduct::avx512_bf16;
  return PairProduct::none;
}

// `keys` is what a sequence has on average.
int64_t useful_threads(const AttentionProblem& problem, const CpuAttentionPlan& plan, double keys,
                       int64_t available) {
  // With few rows the time goes into reading keys and values, which costs as much as 8 rows do.
  const int64_t group = plan.folded_heads / plan.folded_groups;
  const auto rows = static_cast<double>(std::max(problem.queries * group, int64_t{8}));
  const int64_t groups = problem.batch.count() * (problem.query_heads / group);
  const double work = static_cast<double>(groups) * rows * (keys + 16) *
                      static_cast<double>(problem.key_features + problem.value_features + 16);
  const double most = static_cast<double>(std::clamp<int64_t>(available, 1, 1 << 16));
  return static_cast<int64_t>(std::clamp(work / kWorkPerThread, 1.0, most));
}

void choose_blocks(const AttentionProblem& problem, CpuAttentionPlan& plan) {
  const int64_t groups = problem.batch.count() * (problem.query_heads / plan.folded_heads);
  const int64_t copies = problem.pass == Pass::forward ? 1 : 2;
  const int64_t features = std::max<int64_t>(problem.key_features + problem.value_features, 1);
  int64_t rows = std::clamp(kBlockBytes / copies / wide_bytes(problem) / features,
                            2 * kCpuRowGranule, kCpuMaxBlockRows / copies);
  // Pairs are smaller, and the processors that multiply them have at least twice that cache.
  if (plan.pairs != PairProduct::none) rows = std::min(2 * rows, kCpuMaxBlockRows);
  // Whole vectors of rows where the head count allows it.
  const int64_t step = kCpuRowGranule / std::gcd(kCpuRowGranule, plan.folded_heads);
  do {
    const int64_t queries = std::max<int64_t>(rows / plan.folded_heads, 1);
    plan.block_queries = queries < step || plan.decode ? queries : queries / step * step;
    plan.query_blocks = ceil_div(problem.queries, plan.block_queries);
    plan.blocks = groups * plan.query_blocks;
    rows /= 2;
  } while (plan.threads > 1 && plan.blocks / kItemsPerThread < plan.threads &&
           rows >= 2 * kCpuRowGranule);
  plan.block_queries = std::min(plan.block_queries, std::max<int64_t>(problem.queries, 1));
}

int64_t most_key_splits(int64_t keys) { return std::max<int64_t>(keys / (4 * kCpuTileKeys), 1); }

int64_t choose_key_splits(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  // Weights are written by the worker that knows the whole row's sum.
  if (plan.threads == 1 || plan.blocks == 0 || problem.layouts.weights.present()) return 1;
  const int64_t items = kItemsPerThread * plan.threads;
  int64_t splits = ceil_div(items, plan.blocks);
  // Each sequence of a cache sees some of the keys, and only the run will know how many.
  if (problem.has_cache() && plan.decode) {
    const int64_t blocks_per_sequence = plan.blocks / problem.batch.count();
    splits = std::max(splits, std::min(ceil_div(items, blocks_per_sequence), kMaxUnevenSplits));
  }
  return std::min(splits, most_key_splits(problem.keys));
}

// The batch items of a gradient that one gradient group writes.
int64_t own_items(const AttentionProblem& problem, const GradientGroupLayout& gradient_group,
                  const Layout& gradient) {
  int64_t items = 1;
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    if (gradient_group.shares_axis[axis] && gradient.batch[axis] != 0)
      items *= problem.batch.sizes[axis];
  }
  return items;
}

// The count that leaves the fewest threads idle, given that each part repacks the queries.
int64_t choose_parts(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  const int64_t blocks = own_items(problem, plan.gradient_group, problem.layouts.grad_q) *
                         (plan.gradient_group.query_heads / plan.folded_heads) * plan.query_blocks;
  const int64_t most = std::min({plan.threads, blocks, ceil_div(problem.keys, kCpuTileKeys)});
  const auto time_with = [&](int64_t parts) {
    const auto rounds =
        static_cast<double>(ceil_div(plan.gradient_group.count * parts, plan.threads));
    const double repacking = 32.0 * static_cast<double>(parts) / static_cast<double>(problem.keys);
    const double waiting = parts > 1 ? 0.1 : 0;  // for the slowest part of each round
    return rounds / static_cast<double>(parts) * (1 + repacking + waiting);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= most; ++parts) {
    if (time_with(parts) < time_with(best)) best = parts;
  }
  return best;
}

void form_groups(const AttentionProblem& problem, CpuAttentionPlan& plan) {
  const auto& layouts = problem.layouts;
  GradientGroupLayout& gradient_group = plan.gradient_group;
  const int64_t per_key_head = problem.query_heads / problem.key_heads;
  const int64_t per_value_head = problem.query_heads / problem.value_heads;
  gradient_group.query_heads = std::lcm(per_key_head, per_value_head);
  gradient_group.count = problem.query_heads / gradient_group.query_heads;
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    for (const Layout* gradient : {&layouts.grad_q, &layouts.grad_k, &layouts.grad_v}) {
      gradient_group.shares_axis[axis] |= gradient->present() && gradient->batch[axis] == 0;
    }
    if (!gradient_group.shares_axis[axis]) gradient_group.count *= problem.batch.sizes[axis];
  }

  WorkspaceLayout sums;
  const auto reserve = [&](const Layout& gradient, int64_t heads, int64_t rows, int64_t pitch) {
    const int64_t items = gradient.present() ? own_items(problem, gradient_group, gradient) : 0;
    return sums.reserve({items, heads, rows, pitch, wide_bytes(problem)});
  };
  gradient_group.grad_q =
      reserve(layouts.grad_q, gradient_group.query_heads, problem.queries, plan.key_pitch);
  gradient_group.grad_k = reserve(layouts.grad_k, gradient_group.query_heads / per_key_head,
                                  problem.keys, plan.key_pitch);
  gradient_group.grad_v = reserve(layouts.grad_v, gradient_group.query_heads / per_value_head,
                                  problem.keys, plan.value_pitch);
  if (plan.blocks / gradient_group.count > kMaxPlainTerms)
    gradient_group.errors = sums.reserve({sums.bytes()});
  gradient_group.bytes = sums.bytes();
  gradient_group.parts = choose_parts(problem, plan);
}

CpuScratchLayout lay_out_scratch(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  const int64_t element = wide_bytes(problem);
  const int64_t rows = round_up(plan.block_queries * plan.folded_heads, kCpuRowGranule);
  const bool paired = plan.pairs != PairProduct::none;
  // AMX reads 16 rows at a time, from any key on.
  const int64_t keys = paired ? kCpuTileKeys + 16 : std::min(problem.keys, kCpuTileKeys);
  WorkspaceLayout buffers;
  CpuScratchLayout scratch;
  scratch.queries = buffers.reserve({rows, plan.key_pitch, element});
  scratch.keys = buffers.reserve({keys, plan.key_pitch, element});
  scratch.values = buffers.reserve({keys, plan.value_pitch, element});
  if (problem.pass == Pass::forward) {
    scratch.scores = buffers.reserve({kCpuTileKeys, kCpuRowGranule, element});
    scratch.sums = buffers.reserve({rows, plan.value_pitch, element});
    for (int64_t* totals : {&scratch.totals, &scratch.segment_totals}) {
      *totals = buffers.reserve({rows, plan.value_pitch + kCpuFeatureGranule, element});
    }
  } else {
    scratch.scores = buffers.reserve({kCpuTileKeys, rows + kCpuFeatureGranule, element});
    scratch.grad_scores = buffers.reserve({kCpuTileKeys, rows + kCpuFeatureGranule, element});
    scratch.cap_slopes = buffers.reserve({kCpuTileKeys, kCpuRowGranule, element});
    scratch.sums = buffers.reserve({rows, plan.key_pitch, element});
    scratch.query_rows = buffers.reserve({rows, plan.key_pitch, element});
    scratch.grad_out = buffers.reserve({rows, plan.value_pitch, element});
    scratch.grad_out_rows = buffers.reserve({rows, plan.value_pitch, element});
    scratch.bias_sums =
        buffers.reserve({problem.layouts.grad_bias.present() ? rows : 0, kCpuBiasKeys, 8});
  }
  if (paired) {
    scratch.paired_keys =
        buffers.reserve({kCpuTileKeys / 2, std::max(plan.key_pitch, plan.value_pitch), 4});
  }
  if (paired && problem.pass == Pass::backward) {
    scratch.paired_weights = buffers.reserve({keys, kCpuKeptPitch, 4});
    scratch.paired_gradients = buffers.reserve({keys, kCpuKeptPitch, 4});
  }
  scratch.bytes = buffers.bytes();
  return scratch;
}

}  // namespace

CpuAttentionPlan plan_cpu_attention(const AttentionProblem& problem, const CpuInfo& cpu) {
  CpuAttentionPlan plan;
  plan.pass = problem.pass;
  plan.instruction_set = cpu.instruction_set;
  if (!problem.has_rows()) return plan;

  plan.folded_heads = heads_to_fold(problem);
  // The same in both passes, which must round the logits alike.
  plan.decode = problem.queries <= kCpuMaxDecodeRows / plan.folded_heads;
  if (plan.decode && problem.pass == Pass::forward) {
    plan.folded_groups = groups_to_fold(problem, plan.folded_heads);
    plan.folded_heads *= plan.folded_groups;
  }
  plan.pairs = choose_pairs(problem, plan);
  plan.key_pitch = pitch_for(problem.key_features);
  plan.value_pitch = pitch_for(problem.value_features);
  plan.threads = useful_threads(problem, plan, static_cast<double>(problem.keys), cpu.threads);
  choose_blocks(problem, plan);
  if (problem.pass == Pass::forward) {
    plan.key_splits = choose_key_splits(problem, plan);
    plan.threads = std::min(plan.threads, plan.blocks * plan.key_splits);
  } else {
    form_groups(problem, plan);
  }
  plan.scratch = lay_out_scratch(problem, plan);

  const int64_t element = wide_bytes(problem);
  WorkspaceLayout workspace;
  workspace.reserve({plan.threads, plan.scratch.bytes});
  if (plan.key_splits > 1) {
    plan.split_totals =
        workspace.reserve({plan.blocks, plan.key_splits, plan.block_queries, plan.folded_heads,
                           plan.value_pitch + kCpuFeatureGranule, element});
  }
  if (problem.pass == Pass::backward) {
    plan.row_terms =
        workspace.reserve({problem.batch.count(), problem.query_heads, problem.queries, element});
    plan.row_sums = workspace.reserve(
        {problem.batch.count(), problem.query_heads, problem.queries, sizeof(CpuRowSums)});
    // A gradient group in one part is finished by the worker that starts it, which then reuses the
    // sums.
    const int64_t at_once = plan.gradient_group.parts == 1
                                ? std::min(plan.threads, plan.gradient_group.count)
                                : plan.gradient_group.count;
    plan.group_sums = workspace.reserve({at_once, plan.gradient_group.bytes});
  }
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

CpuAttentionPlan fit_to_lengths(CpuAttentionPlan plan, const AttentionProblem& problem,
                                int64_t longest, double total) {
  if (plan.blocks == 0) return plan;
  const double average = total / static_cast<double>(problem.batch.count());
  plan.threads = useful_threads(problem, plan, average, plan.threads);
  // So many that no work item has more than its share of all the keys.
  const double wanted = static_cast<double>(kItemsPerThread * plan.threads) *
                        static_cast<double>(longest) /
                        (static_cast<double>(plan.blocks) * std::max(average, 1.0));
  const int64_t most = plan.threads == 1 ? 1 : std::min(plan.key_splits, most_key_splits(longest));
  plan.key_splits =
      static_cast<int64_t>(std::clamp(std::ceil(wanted), 1.0, static_cast<double>(most)));
  return plan;
}

std::string describe(const CpuAttentionPlan& plan) {
  const bool forward = plan.pass == Pass::forward;
  const char* forward_kernel = plan.decode ? "decode" : "prefill";
  return concatenate("kernel: cpu ", name_of(plan.instruction_set), ' ',
                     forward ? forward_kernel : "backward", "\ntiles: ", plan.block_queries,
                     " queries x ", plan.folded_heads, " heads x ", kCpuTileKeys,
                     " keys\nsplits: ", forward ? plan.key_splits : plan.gradient_group.parts,
                     "\nthreads: ", plan.threads, '\n',
                     plan.pairs == PairProduct::none ? "" : "products: pairs of bfloat16\n");
}

}  // namespace attentile
