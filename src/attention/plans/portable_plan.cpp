#include "attention/plans/portable_plan.hpp"

#include "attention/plans/portable_planner.hpp"
#include "attention/plans/portable_tiles.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

class Planner : public PortablePlanner {
 public:
  using PortablePlanner::PortablePlanner;

  PortableLaunch key_major() const {
    const int index = first_fit(portable_tiles::kKeyGradients);
    const int64_t passing_rows = problem_.query_heads / common_.head_groups * problem_.queries;
    return launch(index, portable_tiles::kKeyGradients.at(static_cast<size_t>(index)),
                  problem_.most_features(), {common_.head_groups, problem_.keys, 1, passing_rows});
  }

  PortableAttentionPlan score_results() {
    PortableAttentionPlan plan;
    if ((problem_.pass == Pass::forward ? layouts_.weights : layouts_.grad_weights).present() &&
        problem_.keys > 0) {
      plan.weights = query_major(portable_tiles::kWeights, 1);
    }
    if (layouts_.grad_bias.present()) plan.bias_gradient = bias_gradient(layouts_.grad_bias);
    if (layouts_.grad_alibi_slopes.present()) {
      plan.slope_gradient = bias_gradient(layouts_.grad_alibi_slopes);
    }
    return plan;
  }

  PortableBiasGradientLaunch bias_gradient(const Layout& layout) {
    PortableBiasGradientLaunch plan;
    // A panel wider than the rows would multiply zeros.
    plan.tiles = first_fit(portable_tiles::kBiasGradient,
                           round_up<int64_t>(problem_.most_features(), kPanelColumns));
    const PortableTiles& tiles = portable_tiles::kBiasGradient.at(static_cast<size_t>(plan.tiles));
    if (problem_.packed_sequences > 0) {
      plan.owned.heads = static_cast<int>(problem_.query_heads);
      plan.owned.queries = static_cast<int>(count_tiles(problem_, problem_.queries, tiles.kept));
      plan.summed.keys = static_cast<int>(ceil_div<int64_t>(problem_.keys, tiles.passing));
      plan.sums_offset = workspace_.reserve({checked_count(plan.blocks()), sizeof(double)});
      return plan;
    }
    const auto assign = [&](int ScoreTiles::*axis, int64_t count, int64_t stride) {
      ScoreTiles& side = stride == 0 ? plan.summed : plan.owned;
      side.*axis = static_cast<int>(count);
    };
    assign(&ScoreTiles::items, common_.items, layout.batch[common_.batch_axis]);
    assign(&ScoreTiles::heads, problem_.query_heads, layout.head);
    assign(&ScoreTiles::queries, ceil_div<int64_t>(problem_.queries, tiles.kept), layout.row);
    assign(&ScoreTiles::keys, ceil_div<int64_t>(problem_.keys, tiles.passing), layout.column);

    // A small bias has too few tiles to fill the card, so several blocks share each one's terms.
    constexpr int64_t kMostParts = 64;
    constexpr int64_t kLeastTerms = 4;
    const int64_t wanted = int64_t{2} * gpu_.multiprocessors / plan.owned.count();
    const int64_t possible = checked_count(plan.summed.count()) / kLeastTerms;
    plan.parts = static_cast<int>(clamped<int64_t>(smaller(wanted, possible), 1, kMostParts));

    int64_t owned_slices = 1;
    bool sums_slices = false;
    for (int axis = 0; axis < problem_.batch.axes; ++axis) {
      if (axis == common_.batch_axis || problem_.batch.sizes[axis] == 1) continue;
      sums_slices |= layout.batch[axis] == 0;
      owned_slices *= layout.batch[axis] == 0 ? 1 : problem_.batch.sizes[axis];
    }
    const bool sums_inside_tiles =
        (layout.row == 0 && problem_.queries > 1) || (layout.column == 0 && problem_.keys > 1);
    const int blocks = checked_count(plan.blocks());
    if (plan.parts > 1 || sums_slices || sums_inside_tiles) {
      plan.sums_offset =
          workspace_.reserve({owned_slices, blocks, smaller<int64_t>(tiles.kept, problem_.queries),
                              smaller<int64_t>(tiles.passing, problem_.keys), sizeof(float)});
    }
    return plan;
  }
};

template <typename List>
std::string describe_query_major(const char* name, const List& list,
                                 const std::optional<PortableLaunch>& launch) {
  return launch ? name + describe_tiles(list, launch->tiles, "queries", "keys", launch->blocks())
                : "";
}

std::string describe_bias_gradient(const char* name,
                                   const std::optional<PortableBiasGradientLaunch>& launch) {
  if (!launch) return {};
  return concatenate(name, launch->sums_offset ? " (partial sums): " : ": ",
                     describe_tiles(portable_tiles::kBiasGradient, launch->tiles, "queries", "keys",
                                    launch->blocks()));
}

}  // namespace

PortableAttentionPlan plan_portable_score_results(const AttentionProblem& problem,
                                                  const GpuInfo& gpu, const CommonGpuPlan& common,
                                                  WorkspaceLayout& workspace) {
  return Planner(problem, gpu, common, workspace).score_results();
}

PortableAttentionPlan plan_portable_attention(const AttentionProblem& problem, const GpuInfo& gpu,
                                              CommonGpuPlan& common, WorkspaceLayout& workspace) {
  Planner planner(problem, gpu, common, workspace);
  PortableAttentionPlan plan = planner.score_results();
  if (problem.type() == ElementType::float32) plan.splits = planner.splits();
  if (problem.pass == Pass::forward) {
    plan.forward = planner.query_major(portable_tiles::kForward, problem.value_features);
    return plan;
  }
  const AttentionOperands<Layout>& layouts = problem.layouts;
  if (layouts.grad_k.present() || layouts.grad_v.present()) {
    plan.key_gradients = planner.key_major();
    const PortableTiles& tiles =
        portable_tiles::kKeyGradients.at(static_cast<size_t>(plan.key_gradients->tiles));
    plan.sums_queries = layouts.grad_q.present() && tiles.sums_queries() &&
                        !problem.deterministic && has_room_for_query_sums(problem);
    if (plan.sums_queries) {
      reserve_query_sums(problem, tiles.features * size_of(ElementType::float32), common,
                         workspace);
    }
  }
  if (layouts.grad_q.present() && !plan.sums_queries) {
    plan.query_gradient = planner.query_major(portable_tiles::kQueryGradient, problem.key_features);
  }
  return plan;
}

std::string describe(const PortableAttentionPlan& plan) {
  std::string text =
      plan.splits ? "split: float32 inputs become two float16 halves in the workspace\n" : "";
  text += describe_query_major("forward: ", portable_tiles::kForward, plan.forward);
  text += describe_query_major("weights: ", portable_tiles::kWeights, plan.weights);
  text += describe_query_major("dQ: ", portable_tiles::kQueryGradient, plan.query_gradient);
  if (const auto& launch = plan.key_gradients) {
    text += plan.sums_queries ? "dQ (atomic sums), dK, dV: " : "dK, dV: ";
    text += describe_tiles(portable_tiles::kKeyGradients, launch->tiles, "keys", "queries",
                           launch->blocks());
  }
  text += describe_bias_gradient("dBias", plan.bias_gradient);
  text += describe_bias_gradient("dSlopes", plan.slope_gradient);
  return text;
}

}  // namespace attentile
