#include "attention/portable/unfused/launches.hpp"

namespace attentile::cuda::unfused {
namespace {

class Launcher {
 public:
  Launcher(const LaunchArguments& args, const UnfusedPlan& plan)
      : args_(args),
        plan_(plan),
        problem_(args.problem),
        layouts_(args.problem.layouts),
        data_(args.data) {}

  void run() const {
    const Matrices q = of_queries(data_.q, layouts_.q, problem_.key_features);
    const Matrices k = of_keys(data_.k, layouts_.k, problem_.key_heads, problem_.key_features);
    const Matrices v = of_keys(data_.v, layouts_.v, problem_.value_heads, problem_.value_features);
    const Matrices scores = in_workspace(plan_.scores_offset);
    launch({plan_.scores, q, k, scores});
    if (problem_.pass == Pass::forward) {
      launch_softmax(args_, plan_);
      return for_queries(plan_.out, scores, v, data_.out, layouts_.out, 1);
    }

    const Matrices grad_out =
        of_queries(data_.grad_out, layouts_.grad_out, problem_.value_features);
    const Matrices gradients = in_workspace(plan_.gradients_offset);
    const auto scale = static_cast<float>(problem_.scale);
    launch({plan_.grad_weights, grad_out, v, gradients});
    launch_softmax(args_, plan_);
    for_keys(plan_.grad_v, scores, grad_out, data_.grad_v, layouts_.grad_v, 1);
    for_queries(plan_.grad_q, gradients, k, data_.grad_q, layouts_.grad_q, scale);
    for_keys(plan_.grad_k, gradients, q, data_.grad_k, layouts_.grad_k, scale);
    if (layouts_.grad_bias.present()) launch_bias_gradient(args_, plan_);
  }

 private:
  void launch(const Product& product) const {
    if (product.result.type != ElementType::absent)
      launch_product(product, args_.items(), static_cast<int>(plan_.groups), args_.stream);
  }

  void for_queries(const UnfusedProduct& plan, const Matrices& left, const Matrices& right,
                   void* data, const Layout& layout, float factor) const {
    launch({plan, left, right, of_queries(data, layout, right.columns), false, true, factor,
            args_.alarm()});
  }

  // Each group leaves a result of its own.
  void for_keys(const UnfusedProduct& plan, const Matrices& left, const Matrices& right, void* data,
                const Layout& layout, float factor) const {
    launch({plan, left, right, of_keys(data, layout, plan_.groups, right.columns), true, true,
            factor, args_.alarm()});
  }

  Matrices of_queries(void* data, const Layout& layout, int64_t columns) const {
    return {.data = data,
            .type = layout.type,
            .strides = args_.strides(layout),
            .groups_per_head = Divisor(1),
            .heads_per_group = static_cast<int>(problem_.group_heads()),
            .rows_per_head = Divisor(static_cast<int>(problem_.queries)),
            .rows = static_cast<int>(problem_.group_heads() * problem_.queries),
            .columns = static_cast<int>(columns)};
  }

  Matrices of_keys(void* data, const Layout& layout, int64_t heads, int64_t columns) const {
    return {.data = data,
            .type = layout.type,
            .strides = args_.strides(layout),
            .groups_per_head = Divisor(static_cast<int>(plan_.groups / heads)),
            .rows_per_head = Divisor(static_cast<int>(problem_.keys)),
            .rows = static_cast<int>(problem_.keys),
            .columns = static_cast<int>(columns)};
  }

  Matrices in_workspace(int64_t offset) const {
    Layout layout{
        .type = ElementType::float32, .head = problem_.queries * plan_.pitch, .row = plan_.pitch};
    layout.batch[args_.plan.batch_axis] = problem_.query_heads * layout.head;
    return of_queries(args_.scratch<float>(offset), layout, plan_.pitch);
  }

  const LaunchArguments& args_;
  const UnfusedPlan& plan_;
  const AttentionProblem& problem_;
  const AttentionLayouts& layouts_;
  const AttentionData& data_;
};

}  // namespace

void run(const LaunchArguments& args, const UnfusedPlan& plan) { Launcher(args, plan).run(); }

}  // namespace attentile::cuda::unfused
