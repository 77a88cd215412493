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
  return {.lists = args.lists,
          .geometry = args.dense.geometry(),
          .mask = args.mask(),
          .k = row_source(args.dense, problem.layouts.k, args.dense.data.k, problem.key_features),
          .queries = Divisor(static_cast<int>(problem.queries)),
          .groups = Divisor(args.dense.query_heads() / heads),
          .key_head_groups = Divisor(static_cast<int>(problem.group_heads() / heads)),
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
