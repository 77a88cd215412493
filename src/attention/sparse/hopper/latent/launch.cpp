#include "attention/sparse/hopper/latent/launch.hpp"

#include "attention/capabilities.hpp"
#include "attention/sparse/hopper/latent/parameters.hpp"
#include "base/cuda/runtime/tensor_map.hpp"

namespace attentile::cuda::listed {
namespace {

using namespace hopper::latent;

ListedKeys listed_keys(const Arguments& args) {
  const AttentionProblem& problem = args.problem.dense;
  const auto heads = static_cast<int>(args.problem.group_heads());
  const int groups = args.dense.query_heads() / heads;
  return {.lists = args.lists,
          .geometry = args.dense.geometry(),
          .mask = args.mask(),
          .k = row_source(args.dense, problem.layouts.k, args.dense.data.k, problem.key_features),
          .v = row_source(args.dense, problem.layouts.v, args.dense.data.v, problem.value_features),
          .queries = Divisor(static_cast<int>(problem.queries)),
          .groups = Divisor(groups),
          .key_head_groups = Divisor(static_cast<int>(groups / problem.key_heads)),
          .value_head_groups = Divisor(static_cast<int>(groups / problem.value_heads)),
          .group_heads = heads};
}

void launch_pass(const Arguments& args, const ListedForwardPlan& plan) {
  const LaunchArguments& dense = args.dense;
  const AttentionProblem& problem = dense.problem;
  const ListedKeys keys = listed_keys(args);
  launch_forward({.plan = plan,
                  .team_blocks = Divisor(plan.team_blocks),
                  .list_tasks = Divisor(plan.list_tasks),
                  .group_heads = Divisor(keys.group_heads),
                  .value_features = static_cast<int>(problem.value_features),
                  .modified = modifies_scores(problem) || !scale_folds(problem.scale),
                  .q = row_source(dense, problem.layouts.q, dense.data.q, problem.key_features),
                  .k = keys.k,
                  .keys = keys,
                  .modifiers = dense.modifiers(),
                  .out = dense.numbers(dense.data.out, problem.layouts.out),
                  .statistics = dense.statistics(),
                  .alarm = dense.alarm(),
                  .reports = dense.scratch<std::byte>(plan.reports_offset),
                  .partials = dense.scratch<float>(plan.partials_offset)},
                 dense.stream);
}

CUtensorMap parked_map(const LaunchArguments& args, const ListedBackwardPlan& plan) {
  if (plan.slabs() == 0) return {};
  const int64_t matrices = int64_t{plan.row_blocks} * ListedBackward::kParkedKinds;
  const int64_t rows = int64_t{plan.tiles} * LatentPlan::kRows;
  const int64_t columns = LatentPlan::kKeys;
  return encode_tensor_map(args.scratch<std::byte>(plan.parked_offset),
                           RowMap(plan.chunk_lists, matrices, rows, columns,
                                  {matrices * rows * columns, rows * columns, columns},
                                  size_of(args.problem.type()), LatentPlan::kRows));
}

// Returns the keys as the sorted lists name them.
ListedKeys sort_lists(const Arguments& args, Range<int> lists, int32_t* sorted) {
  ListedKeys keys = listed_keys(args);
  const auto count = static_cast<int>(args.problem.dense.keys);
  launch_sorting({keys, count, lists, sorted, args.dense.alarm()}, args.dense.stream);
  const int positions = keys.lists.positions();
  const int64_t group = int64_t{keys.queries.value()} * positions;
  keys.lists = {.data = sorted,
                .strides = {keys.groups.value() * group, group, positions},
                .column = 1,
                .entries = positions,
                .query_blocks = keys.queries.value(),
                .key_blocks = count,
                .block_queries = Divisor(1),
                .block_keys = Divisor(1),
                .heads_served = Divisor(keys.group_heads)};
  keys.first_entry = int64_t{lists.begin} * positions;
  keys.mask = {};
  return keys;
}

void launch_pass(const Arguments& args, const ListedBackwardPlan& plan) {
  const LaunchArguments& dense = args.dense;
  const AttentionProblem& problem = dense.problem;
  ListedBackward call{.parked = parked_map(dense, plan),
                      .plan = plan,
                      .first_of_chunk = 0,
                      .lists = {},
                      .q = row_source(dense, problem.layouts.q, dense.data.q, problem.key_features),
                      .grad_out = row_source(dense, problem.layouts.grad_out, dense.data.grad_out,
                                             problem.value_features),
                      .keys = listed_keys(args),
                      .modifiers = dense.modifiers(),
                      .query_blocks = dense.query_blocks(),
                      .numbering = dense.block_numbering(),
                      .grad_q = dense.grad_q(),
                      .sums = args.sums,
                      .terms = {}};
  const auto start_chunk = [&](int first) {
    call.first_of_chunk = first;
    call.lists = {first, smaller(first + plan.chunk_lists, plan.lists)};
    if (plan.sorted_offset)
      call.keys = sort_lists(args, call.lists, dense.scratch<int32_t>(*plan.sorted_offset));
    launch_query_gradient(call, problem.type(), dense.stream);
  };
  if (plan.terms) {
    return for_each_wave(args, *plan.terms, [&](const KeyTerms& terms) {
      if (terms.lists.begin % plan.chunk_lists == 0) start_chunk(terms.lists.begin);
      call.lists = terms.lists;
      call.terms = terms;
      launch_key_gradients(call, problem.type(), dense.stream);
    });
  }
  for (int first = 0; first < plan.lists; first += plan.chunk_lists) {
    start_chunk(first);
    if (plan.slabs() > 0) launch_key_gradients(call, problem.type(), dense.stream);
  }
}

}  // namespace

void launch(const Arguments& args, const ListedLatentPlan& plan) {
  std::visit([&](const auto& pass) { launch_pass(args, pass); }, plan);
}

}  // namespace attentile::cuda::listed
