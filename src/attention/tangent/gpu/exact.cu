// The exact route of the tangent kernels: a warp redoes a row whose results are not finite, from
// its visible keys alone and in float64. See docs/internals/exact-route.md.
#include "attention/gpu/alarm.cuh"
#include "attention/gpu/exact/dense_query.cuh"
#include "attention/tangent/formulas.hpp"
#include "attention/tangent/gpu/launches.hpp"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::tangent_kernels {
namespace {

using namespace exact;

struct Tensor {
  Layout layout;
  void* data;
};

struct ExactParameters {
  Call call;
  Tensor out_tangent, lse_tangent;
  ScoreOperands<Tensor> scores;
  int64_t first_query;
};
static_assert(sizeof(ExactParameters) <= 4096);

struct LogitTangent {
  double tangent;
  double cap_slope = 1;
  double cap_slope_tangent = 0;
};

struct MovingQuery : DenseQuery {
  __device__ __attribute__((noinline)) FeatureRow row(const Tensor& tensor, int64_t size) const {
    return row_of(call, tensor.data, tensor.layout, item, head, index, size);
  }

  ATTENTILE_DEVICE FeatureRow value_tangent(int j) const {
    const AttentionProblem& problem = call.problem;
    return shared({problem.layouts.grad_v, call.data.grad_v}, problem.value_heads, j,
                  problem.value_features);
  }

  ATTENTILE_DEVICE float sink_tangent() const {
    const FeatureRow moving = row({call.problem.layouts.grad_sinks, call.data.grad_sinks}, 1);
    return moving.present() ? moving[0] : 0;
  }

  __device__ __attribute__((noinline)) LogitTangent logit_tangent(int j) const {
    const AttentionProblem& problem = call.problem;
    const FeatureRow key_tangent = shared({problem.layouts.grad_k, call.data.grad_k},
                                          problem.key_heads, j, problem.key_features);
    LogitTangent found{(dot_unless_absent(key(j), grad_q()) + dot_unless_absent(q(), key_tangent)) *
                       problem.scale};
    if (const Softcap& softcap = modifiers().softcap; softcap.present()) {
      const Capped capped = softcap.apply(static_cast<float>(dot(q(), key(j)) * problem.scale));
      found.cap_slope = capped.derivative;
      found.tangent *= found.cap_slope;
      found.cap_slope_tangent =
          tangent::cap_slope_tangent<double, double>(capped.logit, found.tangent, softcap.inverse);
    }
    const FeatureRow bias = row({problem.layouts.grad_bias, call.data.grad_bias}, problem.keys);
    if (bias.present()) found.tangent += bias[j];
    if (const FeatureRow slope = grad_slope(); slope.present())
      found.tangent -= slope[0] * fabs(static_cast<double>(position() - j));
    return found;
  }

  static ATTENTILE_DEVICE double dot_unless_absent(const FeatureRow& a, const FeatureRow& tangent) {
    return tangent.present() ? dot(a, tangent) : 0;
  }

 private:
  __device__ __attribute__((noinline)) FeatureRow shared(const Tensor& tensor, int64_t heads, int j,
                                                         int64_t size) const {
    const auto own_head = static_cast<int>(head / (call.problem.query_heads / heads));
    return row_of(call, tensor.data, tensor.layout, item, own_head, j, size);
  }
};

__device__ __attribute__((noinline)) double weight_at(const DenseQuery& query, Softmax softmax,
                                                      int key) {
  return weight_of(logit_of(query, key).logit, softmax.reference) * softmax.normaliser();
}

struct MovingSoftmax {
  Softmax softmax;
  double mean;  // of the logits' tangents
};

ATTENTILE_DEVICE MovingSoftmax find_softmax(const MovingQuery& query) {
  double sum = 0;
  const Softmax softmax = sweep(query, [&](int key, bool visible, float weight, float correction) {
    sum = sum * correction + (visible ? weight * query.logit_tangent(key).tangent : 0);
    return false;
  });
  const float sink_weight = weight_of(query.sink(), softmax.reference);
  sum = warp_total(sum) + (sink_weight == 0 ? 0 : double{sink_weight} * query.sink_tangent());
  return {softmax, sum * softmax.normaliser()};
}

ATTENTILE_DEVICE void redo_tangents(const ExactParameters& parameters, const MovingQuery& query,
                                    Softmax softmax, double mean) {
  const FeatureRow lse = query.row(parameters.lse_tangent, 1);
  if (lse.present() && lane_index() == 0) lse.write(0, static_cast<float>(mean));
  const FeatureRow out = query.row(parameters.out_tangent, query.call.problem.value_features);
  compute_row(out, [&](ColumnSums& sums) {
    for_visible_keys(query, [&](int key, bool visible) {
      const double weight = visible ? weight_at(query, softmax, key) * query.dropout_gain(key) : 0;
      const double centred = visible ? query.logit_tangent(key).tangent - mean : 0;
#pragma unroll 1
      for (int term = 0; term < 2; ++term) {
        const FeatureRow row = term == 0 ? query.value(key) : query.value_tangent(key);
        sums.add(row.only_if(visible), term == 0 ? weight * centred : weight);
      }
      return sums.all_nan();
    });
  });
}

ATTENTILE_DEVICE void redo_scores(const ExactParameters& parameters, const MovingQuery& query,
                                  Softmax softmax) {
  using Derivatives = tangent::ScoreDerivatives<double>;
  const FeatureRow terms = query.row(parameters.scores.row_terms, 3);
  const Range<int> keys = query.keys();
  const int64_t count = query.call.problem.keys;
  const auto dropout_gain = [&, &given = query.modifiers()](int key) {
    if (given.dropout_seed == nullptr) return 1.0F;
    const auto row = attentile::dropout_row(*given.dropout_seed, query.item, query.head,
                                            parameters.first_query + query.index);
    return given.dropout.apply(1.0F, given.dropout.keeps(row, dropout_key(key)));
  };
#pragma unroll 1
  for (int key = lane_index(); key < count; key += kWarpThreads) {
    Derivatives found{};
    if (keys.covers(key, 1) && shows(query, key)) {
      const LogitTangent logit = query.logit_tangent(key);
      found = Derivatives::of(
          {weight_at(query, softmax, key), dropout_gain(key), logit.tangent,
           dot(query.grad_out(), query.value(key)),
           MovingQuery::dot_unless_absent(query.grad_out(), query.value_tangent(key)),
           logit.cap_slope, logit.cap_slope_tangent},
          {terms[0], terms[1], terms[2]});
    }
#pragma unroll
    for (int i = 0; i < Derivatives::kCount; ++i) {
      const FeatureRow target = query.row(parameters.scores.results[i], count);
      if (target.present()) target.write(key, static_cast<float>(found.values[i]));
    }
  }
}

// For one lane.
ATTENTILE_DEVICE bool is_spoiled(const ExactParameters& parameters, const MovingQuery& query) {
  const AttentionProblem& problem = query.call.problem;
  const auto spoiled = [&](const Tensor& tensor, int64_t size) {
    return tensor.layout.present() && !is_finite(query.row(tensor, size));
  };
  bool any = false;
#pragma unroll 1
  for (const Tensor& result : parameters.scores.results) any = any || spoiled(result, problem.keys);
  return any || ((spoiled(parameters.out_tangent, problem.value_features) ||
                  spoiled(parameters.lse_tangent, 1)) &&
                 !is_plainly_nan(query));
}

template <typename = MaySpill>
__global__ void __launch_bounds__(exact::kThreads, CommonGpuPlan::kExactBlocksPerMultiprocessor)
    attention_tangent_exact(const __grid_constant__ ExactParameters parameters) {
  const Call& call = parameters.call;
  if (!answer(call.alarm)) return;
  const AttentionProblem& problem = call.problem;
  for_each_run(problem.batch.count(), problem.query_heads, problem.queries, [&](const RowRun& run) {
    const bool bad =
        run.has_own_row() && is_spoiled(parameters, {{call, run.item, run.head, run.own_row()}});
    for_each_lane_with(bad, [&](int lane) {
      const MovingQuery query{{call, run.item, run.head, run.rows.begin + lane}};
      const auto [softmax, mean] = find_softmax(query);
      parameters.scores.row_terms.layout.present()
          ? redo_scores(parameters, query, softmax)
          : redo_tangents(parameters, query, softmax, mean);
    });
  });
}

}  // namespace

void launch_exact_route(const TangentProblem& problem, const TangentData& data,
                        const LaunchArguments& whole) {
  ExactParameters parameters{};
  parameters.call.problem = whole.problem;
  parameters.call.data = whole.data;
  parameters.call.modifiers = whole.modifiers();
  parameters.call.alarm = whole.alarm();
  parameters.out_tangent = {problem.tangent.layouts.out, data.tangent.out};
  parameters.lse_tangent = {problem.tangent.layouts.lse, data.tangent.lse};
  parameters.first_query = problem.first_query;
  parameters.scores.row_terms = {problem.scores.row_terms, data.scores.row_terms};
  for (size_t i = 0; i < std::size(data.scores.results); ++i)
    parameters.scores.results[i] = {problem.scores.results[i], data.scores.results[i]};
  launch_kernel<attention_tangent_exact<>>(whole.plan.exact_blocks, exact::kThreads, whole.stream,
                                           parameters);
}

}  // namespace attentile::cuda::tangent_kernels
