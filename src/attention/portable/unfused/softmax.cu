// The passes over whole rows of scores, between the products.
#include <bit>

#include "attention/gpu/alarm.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/portable/unfused/launches.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/tile_schedule.hpp"

namespace attentile::cuda::unfused {
namespace {

constexpr int kWidth = kUnfusedWidth;
constexpr int kThreads = 256;
using Four = Vector<float>;

// Joins the values of a team of `lanes` neighbouring threads: at most a warp, or the whole block.
template <typename Number, typename Join>
ATTENTILE_DEVICE Number over_team(Number value, int lanes, Join join) {
#pragma unroll 1
  for (int step = smaller(lanes, int{kWarpThreads}) / 2; step > 0; step /= 2)
    value = join(value, __shfl_xor_sync(kWholeWarp, value, step));
  if (lanes <= kWarpThreads) return value;
  __shared__ Number of_warps[kThreads / kWarpThreads];
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  value = of_warps[0];
#pragma unroll 1
  for (int warp = 1; warp < kThreads / kWarpThreads; ++warp) value = join(value, of_warps[warp]);
  return value;
}

template <typename Number>
ATTENTILE_DEVICE Number team_total(Number value, int lanes) {
  return over_team(value, lanes, [](Number a, Number b) { return a + b; });
}

struct SoftmaxParameters {
  Geometry geometry;
  Strided<const uint8_t> mask;
  ScoreModifiers modifiers;
  Alarm alarm;
  float* scores;
  int pitch;
  int rows;
  Divisor queries;
  Divisor heads;
  Divisor lanes;  // that share a row
  RowStatistics statistics;
  Numbers weights;  // the returned ones, or in the backward pass their gradient

  // Backward only.
  float* gradients;
  float* bias_terms;
  Strided<const float> grad_lse;
  Numbers out;  // present only for partial rows
  Numbers grad_out;
  int value_features;
};

// The backward pass has whole rows too, and takes their softmax afresh. So it does not depend on
// how the forward pass rounded its logits, and its gradients add up to nothing as they should.
template <bool kBackward>
class RowSoftmax {
 public:
  ATTENTILE_DEVICE explicit RowSoftmax(const SoftmaxParameters& parameters)
      : parameters_(parameters),
        modifiers_(parameters.modifiers),
        lanes_(parameters.lanes.value()) {
    const auto [team, lane] = parameters.lanes.divide(threadIdx.x);
    const int row = blockIdx.x * parameters.lanes.divide(kThreads).quotient + team;
    lane_ = lane;
    // A team past the last row has no columns, but still takes part in its warp's shuffles.
    columns_ = row < parameters.rows ? parameters.pitch : 0;
    const int own = smaller(row, parameters.rows - 1);
    origin_ = own * parameters.pitch;
    const auto [matrix, query] = parameters.queries.divide(own);
    const auto [item, head] = parameters.heads.divide(matrix);
    item_ = item;
    head_ = head;
    query_ = query;
    keys_ = parameters.geometry.keys_of(item, head, query);
    if (modifiers_.dropout_seed != nullptr) dropout_ = dropout_row(modifiers_, item, head, query);
  }

  ATTENTILE_DEVICE void run() {
    if (kBackward && parameters_.out.present()) {
      read_totals();
    } else {
      find_totals();
    }
    if (kBackward && parameters_.grad_lse.present())
      delta_ -= parameters_.grad_lse.at(item_, head_, query_);
    if (!kBackward && lane_ == 0 && columns_ > 0) {
      parameters_.statistics.write(item_, head_, query_, reference_, logf(sum_));
      check_finite(parameters_.alarm, sum_);
    }
    write_weights();
  }

 private:
  // The logits of four keys, with -inf for the hidden ones.
  struct Terms {
    float logits[kWidth];
    float derivatives[kWidth];
    float gains[kWidth];      // of dropout
    float gradients[kWidth];  // of the weights before dropout
  };

  static ATTENTILE_DEVICE float exponential(float logit, float reference) {
    return logit == -kInfinity ? 0 : fast_exp2((logit - reference) * kLog2E);
  }

  ATTENTILE_DEVICE Four& four(float* array, int first) const {
    return *reinterpret_cast<Four*>(array + origin_ + first);
  }

  ATTENTILE_DEVICE float read(const Numbers& numbers, int column) const {
    return read_number(numbers, numbers.offset(item_, head_, query_, column));
  }

  template <typename Visit>
  static ATTENTILE_DEVICE void for_each_key(Visit visit) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) visit(i);
  }

  ATTENTILE_DEVICE Terms terms_from(int first) const {
    const Four products = four(parameters_.scores, first);
    const Four given = kBackward ? four(parameters_.gradients, first) : Four{};
    const auto real_key = [&](int i) { return smaller(first + i, parameters_.geometry.keys - 1); };
    Terms terms;
    for_each_key([&](int i) {
      // A product that overflows says nothing of its logit. NaN sends it along the exact route.
      const float product = products.elements[i];
      terms.logits[i] = isfinite(product) ? __fmul_rn(product, modifiers_.scale) : NAN;
      terms.derivatives[i] = terms.gains[i] = 1;
      terms.gradients[i] = given.elements[i];
    });
    if (modifiers_.softcap.present()) {
      for_each_key([&](int i) {
        const Capped capped = modifiers_.softcap.apply(terms.logits[i]);
        terms.logits[i] = capped.logit;
        terms.derivatives[i] = capped.derivative;
      });
    }
    if (modifiers_.bias.present()) {
      for_each_key([&](int i) {
        terms.logits[i] = Bias{read(modifiers_.bias, real_key(i))}.apply_or_hide(terms.logits[i]);
      });
    }
    if (kBackward && parameters_.weights.present())
      for_each_key([&](int i) { terms.gradients[i] += read(parameters_.weights, real_key(i)); });
    if (modifiers_.dropout_seed != nullptr) {
      const Dropout& dropout = modifiers_.dropout;
      for_each_key([&](int i) {
        terms.gains[i] = dropout.apply(1.0F, dropout.keeps(dropout_, dropout_key(first + i)));
        terms.gradients[i] *= terms.gains[i];
      });
    }
    if (parameters_.mask.present()) {
      for_each_key([&](int i) {
        if (parameters_.mask.at(item_, head_, query_, real_key(i)) == 0)
          terms.logits[i] = -kInfinity;
      });
    }
    for_each_key([&](int i) {
      if (!keys_.covers(first + i, 1)) terms.logits[i] = -kInfinity;
    });
    return terms;
  }

  // Delta is kept in float64, since it cancels the mean of the weights' gradients.
  ATTENTILE_DEVICE void find_totals() {
    using Sum = std::conditional_t<kBackward, double, float>;
    float reference = -kInfinity;
    Sum sum = 0;
    Sum dot = 0;
    const auto move_reference = [&](float moved) {
      const float correction = moved == reference ? 1 : exponential(reference, moved);
      sum *= correction;
      dot *= correction;
      reference = moved;
    };
#pragma unroll 1
    for (int first = lane_ * kWidth; first < columns_; first += lanes_ * kWidth) {
      const Terms terms = terms_from(first);
      float peak = reference;
      for_each_key([&](int i) { peak = fmaxf(peak, terms.logits[i]); });
      move_reference(peak);
      for_each_key([&](int i) {
        const Sum weight = exponential(terms.logits[i], reference);
        sum += weight;
        if (kBackward && terms.logits[i] != -kInfinity) dot += weight * terms.gradients[i];
      });
    }
    move_reference(over_team(reference, lanes_, [](float a, float b) { return fmaxf(a, b); }));
    sum = team_total(sum, lanes_);
    reference_ = sum == 0 ? 0 : reference;
    sum_ = static_cast<float>(sum);
    if constexpr (kBackward) delta_ = team_total(dot, lanes_) / sum;
  }

  // For rows that have more keys than this call.
  ATTENTILE_DEVICE void read_totals() {
    const Strided<float>& saved = parameters_.statistics.row_stats;
    reference_ = saved.at(item_, head_, query_, 0);
    sum_ = expf(saved.at(item_, head_, query_, 1));
    if (sum_ == 0) keys_ = {};
    double dot = 0;
#pragma unroll 1
    for (int feature = lane_; feature < parameters_.value_features; feature += lanes_)
      dot += double{read(parameters_.out, feature)} * read(parameters_.grad_out, feature);
    delta_ = team_total(dot, lanes_);
  }

  // Adding 0 turns -0, which marks a hidden key, into 0.
  static ATTENTILE_DEVICE float marked(float value, float logit) {
    return logit == -kInfinity ? __uint_as_float(kHidden) : __fadd_rn(value, 0);
  }

  ATTENTILE_DEVICE void write_weights() const {
    const float normaliser = 1 / sum_;
#pragma unroll 1
    for (int first = lane_ * kWidth; first < columns_; first += lanes_ * kWidth) {
      const Terms terms = terms_from(first);
      Four weights;
      Four gradients;
      Four bias_terms;
      for_each_key([&](int i) {
        const float weight = exponential(terms.logits[i], reference_) * normaliser;
        weights.elements[i] = marked(weight * terms.gains[i], terms.logits[i]);
        if constexpr (kBackward) {
          const auto centred = static_cast<float>(terms.gradients[i] - delta_);
          bias_terms.elements[i] = marked(weight * centred, terms.logits[i]);
          gradients.elements[i] = marked(weight * centred * terms.derivatives[i], terms.logits[i]);
        }
      });
      four(parameters_.scores, first) = weights;
      if constexpr (kBackward) {
        four(parameters_.gradients, first) = gradients;
        if (parameters_.bias_terms != parameters_.gradients)
          four(parameters_.bias_terms, first) = bias_terms;
      } else if (const Numbers& returned = parameters_.weights; returned.present()) {
        for_each_key([&](int i) {
          if (first + i >= parameters_.geometry.keys) return;
          write_number(returned, returned.offset(item_, head_, query_, first + i),
                       __fadd_rn(weights.elements[i], 0));
        });
      }
    }
  }

  const SoftmaxParameters& parameters_;
  const ScoreModifiers& modifiers_;
  const int lanes_;
  int lane_;
  int columns_;
  int origin_;
  int item_;
  int head_;
  int query_;
  Range<int> keys_;
  DropoutRow<uint32_t> dropout_ = {};

  float reference_ = 0;
  float sum_ = 0;
  double delta_ = 0;
};

template <bool kBackward>
__global__ void __launch_bounds__(kThreads)
    attention_unfused_softmax(const __grid_constant__ SoftmaxParameters parameters) {
  RowSoftmax<kBackward>(parameters).run();
}

constexpr int kBiasThreads = 1024;

// Each axis counts in either `owned` or `summed`, and is 1 in the other.
struct BiasParameters {
  const float* terms;
  RowStrides strides;
  ScoreTiles owned;
  ScoreTiles summed;
  int width;  // the elements of the result that a block has
  Numbers result;
  bool started;  // by an earlier slice of the batch
  Alarm alarm;
};

// The threads that share an element each take some of its terms, in a fixed order.
__global__ void __launch_bounds__(kBiasThreads)
    attention_unfused_bias_gradient(const __grid_constant__ BiasParameters parameters) {
  __shared__ double shares[kBiasThreads];
  const int width = parameters.width;
  const int element = blockIdx.x * width + threadIdx.x % width;
  const bool exists = element < parameters.owned.count();
  const ScoreTiles own = parameters.owned.at(element);
  const auto offset_of = [&](const ScoreTiles& at) {
    return parameters.strides.offset(at.items, at.heads, at.queries) + at.keys;
  };
  const float* const terms = parameters.terms + offset_of(own);
  const int count = exists ? static_cast<int>(parameters.summed.count()) : 0;
  double sum = 0;
#pragma unroll 4
  for (int term = threadIdx.x / width; term < count; term += kBiasThreads / width)
    sum += terms[offset_of(parameters.summed.at(term))];
  for (unsigned half = kBiasThreads / 2; half >= static_cast<unsigned>(width); half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shares[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += shares[threadIdx.x + half];
  }
  if (!exists || threadIdx.x >= static_cast<unsigned>(width)) return;
  const int64_t offset = parameters.result.offset(own.items, own.heads, own.queries, own.keys);
  if (parameters.started) sum += read_number(parameters.result, offset);
  write_number(parameters.result, offset, static_cast<float>(sum));
  check_finite(parameters.alarm, static_cast<float>(sum));
}

}  // namespace

void launch_softmax(const LaunchArguments& args, const UnfusedPlan& plan) {
  const AttentionProblem& problem = args.problem;
  const AttentionLayouts& layouts = problem.layouts;
  const bool backward = problem.pass == Pass::backward;
  const auto vectors = static_cast<unsigned>(plan.pitch / kWidth);
  // A thread with four vectors or more spends less on its row's totals.
  const int lanes = vectors >= kThreads ? kThreads
                                        : clamped<int>(std::bit_ceil(vectors) / 4,
                                                       vectors > 1 ? 2 : 1, kWarpThreads);
  const int rows = args.items() * args.query_heads() * static_cast<int>(problem.queries);
  const SoftmaxParameters parameters{
      args.geometry(),
      args.view<const uint8_t>(args.data.mask, layouts.mask),
      args.modifiers(),
      args.alarm(),
      args.scratch<float>(plan.scores_offset),
      static_cast<int>(plan.pitch),
      rows,
      Divisor(static_cast<int>(problem.queries)),
      Divisor(args.query_heads()),
      Divisor(lanes),
      args.statistics(),
      backward ? args.numbers(args.data.grad_weights, layouts.grad_weights)
               : args.numbers(args.data.weights, layouts.weights),
      args.scratch<float>(plan.gradients_offset),
      args.scratch<float>(plan.bias_terms_offset),
      args.view<const float>(args.data.grad_lse, layouts.grad_lse),
      problem.partial_rows ? args.numbers(args.data.out, layouts.out) : Numbers{},
      args.numbers(args.data.grad_out, layouts.grad_out),
      static_cast<int>(problem.value_features)};
  with_flag(backward, [&]<bool kBackward>() {
    launch_kernel<attention_unfused_softmax<kBackward>>(ceil_div(rows, kThreads / lanes), kThreads,
                                                        args.stream, parameters);
  });
}

void launch_bias_gradient(const LaunchArguments& args, const UnfusedPlan& plan) {
  const AttentionProblem& problem = args.problem;
  const Layout& layout = problem.layouts.grad_bias;
  ScoreTiles owned;
  ScoreTiles summed;
  const auto assign = [&](int ScoreTiles::*axis, int64_t count, int64_t stride) {
    ScoreTiles& side = stride == 0 ? summed : owned;
    side.*axis = static_cast<int>(count);
  };
  assign(&ScoreTiles::items, args.items(), layout.batch[args.plan.batch_axis]);
  assign(&ScoreTiles::heads, problem.query_heads, layout.head);
  assign(&ScoreTiles::queries, problem.queries, layout.row);
  assign(&ScoreTiles::keys, problem.keys, layout.column);

  // Its offset is 0 in the first of the slices that add to the same elements.
  Layout shared_axes;
  for (int axis = 0; axis < args.outer.axes; ++axis)
    shared_axes.batch[axis] = layout.batch[axis] == 0;

  constexpr int kSectorFloats = 8;
  constexpr int kThreadTerms = 16;
  const auto sharers = std::bit_ceil(static_cast<unsigned>(summed.count() / kThreadTerms));
  const int width = larger<int>(kBiasThreads / sharers, kSectorFloats);
  const int64_t head = problem.queries * plan.pitch;
  launch_kernel<attention_unfused_bias_gradient>(
      ceil_div<int64_t>(owned.count(), width), kBiasThreads, args.stream,
      BiasParameters{args.scratch<float>(plan.bias_terms_offset),
                     {problem.query_heads * head, head, plan.pitch},
                     owned,
                     summed,
                     width,
                     args.numbers(args.data.grad_bias, layout),
                     shared_axes.batch_offset(args.outer, args.index) != 0,
                     args.alarm()});
}

}  // namespace attentile::cuda::unfused
