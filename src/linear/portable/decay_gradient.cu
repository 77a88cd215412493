// The gradient of log_decay, from traces in float32. A block takes one chunk of one head.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "linear/gpu/decay_sums.cuh"
#include "linear/gpu/global_panel.cuh"
#include "linear/gpu/launches.hpp"
#include "linear/portable/warp_products.cuh"

namespace attentile::cuda::linear_kernels {
namespace {

template <int kPieces>
struct DecayShared {
  union {
    SplitPanel<kPieces> panels[2];
    PairTile pairs;
  };
  DecaySums sums;
  float state_sum[kSide];
  float warp_sums[kGroupWarps];
};

// A state in a trace.
struct TracedState {
  const float* matrix;
  const float* sum;

  ATTENTILE_DEVICE TracedState(const StateView& trace, const HeadId& head_id, int64_t chunk)
      : matrix(trace.matrix.find<const float>(head_id, chunk)),
        sum(trace.sum.find<const float>(head_id, chunk)) {}
};

template <typename Element>
class DecayBlock {
  static constexpr int kPieces = pieces_of(kTypeOf<Element>);
  using Fragments = SplitFragments<kPieces>;

  struct Operand {
    GlobalSlice<Element> slice;
    FeatureMap map;
  };

 public:
  ATTENTILE_DEVICE DecayBlock(const DecayGradient& step, const HeadId& head_id, int64_t chunk)
      : step_(step),
        sweep_(step.sweep),
        head_id_(head_id),
        chunk_(chunk),
        stretch_(sweep_, head_id, chunk),
        shared_(dynamic_shared_memory<DecayShared<kPieces>>()) {}

  ATTENTILE_DEVICE void run() {
    if (first() >= stretch_.keys_end) return;
    if (threadIdx.x < kWarpThreads) {
      WeightMaker<Element> maker(sweep_, head_id_, stretch_.visible_end);
      maker.load(first());
      shared_.sums.prepare(maker);
    }
    __syncthreads();
#pragma unroll 1
    for (int of_keys = 0; of_keys < 2; ++of_keys) through_state(of_keys != 0);
    overlap({sweep_.trace, head_id_, chunk_}, {step_.later, head_id_, chunk_});
    within_chunk();
    finish();
  }

 private:
  ATTENTILE_DEVICE int64_t first() const { return stretch_.first; }
  ATTENTILE_DEVICE int key_features() const { return static_cast<int>(sweep_.u_columns); }
  ATTENTILE_DEVICE int value_features() const { return static_cast<int>(sweep_.x_columns); }

  // q or k.
  ATTENTILE_DEVICE Operand key_sized(bool of_keys) const {
    const MappedView& given = of_keys ? sweep_.u : sweep_.gate;
    return {{given.view, head_id_, first(), end(of_keys), 0, key_features()}, given.map};
  }

  // grad_out or v.
  ATTENTILE_DEVICE Operand value_sized(bool of_keys) const {
    const MappedView& given = of_keys ? sweep_.y : sweep_.x;
    return {{given.view, head_id_, first(), end(of_keys), 0, value_features()}, given.map};
  }

  ATTENTILE_DEVICE int64_t end(bool of_keys) const {
    return smaller(first() + kSide, of_keys ? stretch_.visible_end : stretch_.queries_end);
  }

  ATTENTILE_DEVICE RawPanel<Element> load(const Operand& operand, int panel) const {
    RawPanel<Element> raw;
    raw.load(operand.slice, unhoisted(0), panel);
    return raw;
  }

  ATTENTILE_DEVICE void store(const RawPanel<Element>& raw, const Operand& operand, int panel,
                              int place) {
    raw.store(shared_.panels[place], operand.map, operand.slice.rows,
              operand.slice.columns - panel * kSide);
  }

  // Waits for the stores, and returns the first panel.
  ATTENTILE_DEVICE Fragments left() {
    __syncthreads();
    Fragments fragments;
    fragments.load(shared_.panels[0]);
    return fragments;
  }

  ATTENTILE_DEVICE Fragments state_panel(const float* matrix, int key_panel,
                                         int value_panel) const {
    Square panel;
    const int key = unhoisted(key_panel * kSide + thread_row(0));
    const int at = value_panel * kSide + thread_first_column();
    const float* const rows[] = {matrix + key * value_features() + at,
                                 matrix + (key + 8) * value_features() + at};
    panel.for_each([&](float& value, int r, int column) {
      const int count = key + 8 * r < key_features() ? value_features() - at : 0;
      value = column < count ? rows[r][column] : 0;
    });
    Fragments fragments;
    fragments.split(panel);
    return fragments;
  }

  // q_i^T state grad_out_i for each query, or k_j^T state v_j for each key.
  ATTENTILE_DEVICE void through_state(bool of_keys) {
    const TracedState state(of_keys ? step_.later : sweep_.trace, head_id_, chunk_);
    const Operand narrow = key_sized(of_keys);
    const Operand wide = value_sized(of_keys);
    float sums[kThreadRows] = {};
    float with_sum[kThreadRows] = {};
    for (int key_panel = 0; key_panel * kSide < key_features(); ++key_panel) {
      Square product;
      product.clear();
      for (int panel = 0; panel * kSide < value_features(); ++panel) {
        const Fragments right = state_panel(state.matrix, key_panel, panel);
        __syncthreads();
        const RawPanel<Element> raw = load(wide, panel);
        right.store(shared_.panels[1]);
        store(raw, wide, panel, 0);
        add(product, WarpProducts::multiply<Over::columns>(left(), shared_.panels[1]));
      }
      const RawPanel<Element> raw_narrow = load(narrow, key_panel);
      __syncthreads();
      store(raw_narrow, narrow, key_panel, 0);
      if (const int key = key_panel * kSide + threadIdx.x; threadIdx.x < kSide) {
        const bool inside = sweep_.tracks_sum && key < key_features();
        shared_.state_sum[threadIdx.x] = inside ? state.sum[key] : 0;
      }
      const Fragments features = left();
      features.add_times(shared_.state_sum, with_sum);
#pragma unroll
      for (int i = 0; i < Fragments::kWords; ++i) {
        const float2 pair = features.get(i);
        sums[i % 2] += pair.x * product.values[2 * i] + pair.y * product.values[2 * i + 1];
      }
    }
    const ChunkWeights& weights = shared_.sums.weights;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = thread_row(r);
      const float extra = of_keys ? weights.y_extra[row] : weights.x_extra[row];
      const float total = row_total(fmaf(extra, with_sum[r], sums[r]));
      if (thread_first_column() != 0) continue;
      if (of_keys) {
        shared_.sums.of_key[row] = total * weights.to_state[row];
      } else {
        shared_.sums.of_query[row] = total * weights.from_state[row] * weights.x_factor[row];
      }
    }
  }

  // From the keys before the chunk to the queries after it. A state's sum follows its matrix.
  ATTENTILE_DEVICE void overlap(const TracedState& earlier, const TracedState& later) {
    constexpr int kRun = 16 * kGroupThreads;
    const int count = key_features() * (value_features() + (sweep_.tracks_sum ? 1 : 0));
    double total = 0;
    for (int start = threadIdx.x; start < count; start += kRun) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kRun; i += kGroupThreads) {
        if (start + i < count) sum = fmaf(earlier.matrix[start + i], later.matrix[start + i], sum);
      }
      total += sum;
    }
    const float sum = warp_total(static_cast<float>(total));
    if (lane_index() == 0) shared_.warp_sums[threadIdx.x / kWarpThreads] = sum;
  }

  ATTENTILE_DEVICE Square scores(const Operand& queries, const Operand& keys) {
    Square product;
    product.clear();
    for (int panel = 0; panel * kSide < queries.slice.columns; ++panel) {
      const RawPanel<Element> raw_queries = load(queries, panel);
      const RawPanel<Element> raw_keys = load(keys, panel);
      __syncthreads();
      store(raw_queries, queries, panel, 0);
      store(raw_keys, keys, panel, 1);
      add(product, WarpProducts::multiply<Over::columns>(left(), shared_.panels[1]));
    }
    return product;
  }

  // Leaves in pairs[i][j] what key j gives query i.
  ATTENTILE_DEVICE void within_chunk() {
    const ChunkWeights& weights = shared_.sums.weights;
    Square pairs;
    pairs.for_each([&](float& value, int r, int) { value = weights.x_factor[thread_row(r)]; });
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const bool of_values = side != 0;
      const Square factor = scores(of_values ? value_sized(false) : key_sized(false),
                                   of_values ? value_sized(true) : key_sized(true));
      pairs.for_each([&](float& value, int r, int column) {
        value *= factor.at(r, column) + (of_values ? weights.x_extra[thread_row(r)] : 0);
      });
    }
    __syncthreads();
    pairs.for_each([&](float value, int r, int column) {
      shared_.pairs[thread_row(r)][thread_first_column() + column] =
          value * weights.decay(r, column);
    });
    __syncthreads();
  }

  ATTENTILE_DEVICE void finish() {
    const int token = threadIdx.x;
    if (token < kSide) shared_.sums.sum_over_keys(shared_.pairs, token);
    __syncthreads();
    float gradient = 0;
    if (token < kSide && first() + token < stretch_.visible_end) {
      float overlap = 0;
      for (const float sum : shared_.warp_sums) overlap += sum;
      gradient = shared_.sums.gradient(shared_.pairs, token, overlap);
    }
    if (!step_.totals) {
      if (token < kSide && first() + token < stretch_.keys_end) {
        step_.result.find<float>(head_id_)[first() + token] = gradient;
      }
      return;
    }
    gradient = warp_total(gradient);
    __syncthreads();
    if (token == kWarpThreads) shared_.warp_sums[0] = gradient;
    __syncthreads();
    if (token == 0) *step_.result.find<float>(head_id_, chunk_) = gradient + shared_.warp_sums[0];
  }

  const DecayGradient& step_;
  const Sweep& sweep_;
  const HeadId& head_id_;
  int64_t chunk_;
  Stretch stretch_;
  DecayShared<kPieces>& shared_;
};

template <typename Element>
__global__ void __launch_bounds__(kGroupThreads, 2)
    decay_gradient_kernel(const __grid_constant__ DecayGradient step) {
  uint32_t index = blockIdx.x;
  const uint32_t chunk = next_digit(index, step.stretches());
  const uint32_t head = next_digit(index, step.sweep.heads);
  DecayBlock<Element>(step, HeadId{step.sweep.batch, index, head}, chunk).run();
}

}  // namespace

void launch(const DecayGradient& gradient, void* stream) {
  with_any_element(gradient.sweep.x.view.layout.type, [&]<typename Element>() {
    launch_kernel<decay_gradient_kernel<Element>, sizeof(DecayShared<pieces_of(kTypeOf<Element>)>)>(
        gradient.tasks(), kGroupThreads, stream, gradient);
  });
}

}  // namespace attentile::cuda::linear_kernels
