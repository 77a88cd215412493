// The gradient of log_decay in bfloat16, from compact traces. A block of one warpgroup takes one
// span of one head, and one slice of the features of v. Two blocks share a multiprocessor, so that
// one computes while the other waits for memory.
//
// The span's two chunks are then summed as decay_sums.cuh says. For each, the other is part of what
// lies outside it. Loops stay rolled where they can, as fetching instructions would else set the
// pace.
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "linear/gpu/compact_trace.cuh"
#include "linear/gpu/decay_sums.cuh"
#include "linear/gpu/launches.hpp"
#include "linear/gpu/sweep_block.cuh"
#include "linear/gpu/view_offsets.cuh"
#include "linear/hopper/mapped_fragments.cuh"
#include "linear/hopper/panel_product.cuh"
#include "linear/hopper/thread_rows.cuh"

namespace attentile::cuda::linear_kernels {
namespace {

static_assert(kSpanChunks == 2 && kSpanChunks * kSide == kGroupThreads);

// Indexes what there is one of for the queries and one of for the keys.
enum Side { kQueries, kKeys, kSides };

template <int kPanels>
struct SpanShared {
  struct Tiles {
    SplitPanel<1> wide[kSides][kSpanChunks][kPanels];  // grad_out and v
    SplitPanel<1> narrow[kSides][kSpanChunks];         // one panel of q and of k
  };
  union {
    Tiles tiles;
    PairTile pairs[kSpanChunks];
  };
  DecaySums sums[kSpanChunks];
  // Sums over columns come in one part for each warp.
  float through_state[kSides][kSpanChunks][kGroupWarps][kSide];
  float to_second_chunk[kGroupWarps][kSide];
  float from_first_chunk[kSide];
  float overlaps[kGroupWarps];
  float crossing[kGroupWarps];
  float totals[kGroupWarps];
};

// Among the pairs of a span: those within each chunk, and those from the first to the second.
struct SpanPairs {
  Square within[kSpanChunks];
  Square across;

  ATTENTILE_DEVICE void finish() {
    across.finish();
    for (Square& square : within) square.pin_all();
  }
};

// One step of column_totals(): lanes that differ in `bit` each keep half of the sums.
template <int kKept>
ATTENTILE_DEVICE void exchange_halves(float* sums, int bit) {
  const bool upper = (lane_index() & bit) != 0;
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const float given = upper ? sums[i] : sums[kKept + i];
    sums[i] = (upper ? sums[kKept + i] : sums[i]) + __shfl_xor_sync(kWholeWarp, given, bit);
  }
}

// Over the warp's 16 rows. Lane i gets the columns 2 i and 2 i + 1.
ATTENTILE_DEVICE float2 column_totals(const Square& square) {
  float sums[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int column = i / 2 * 8 + i % 2;
    sums[i] = square.at(0, column) + square.at(1, column);
  }
  exchange_halves<8>(sums, 16);
  exchange_halves<4>(sums, 8);
  exchange_halves<2>(sums, 4);
  return {sums[0], sums[1]};
}

ATTENTILE_DEVICE float over_warps(const float (&parts)[kGroupWarps][kSide], int column) {
  return (parts[0][column] + parts[1][column]) + (parts[2][column] + parts[3][column]);
}

template <int kPanels>
class SpanBlock {
  using State = SplitFragments<1>[kPanels];

 public:
  ATTENTILE_DEVICE SpanBlock(const DecayGradient& step, const HeadId& head_id, int span, int slice)
      : step_(step),
        sweep_(step.sweep),
        span_(span),
        slice_(slice),
        stretch_(sweep_, head_id, span),
        warp_(warp_index()),
        offsets_(head_id, sweep_.x.view, sweep_.y.view, sweep_.gate.view, sweep_.u.view,
                 sweep_.trace.matrix, step.later.matrix, sweep_.trace.sum, step.later.sum,
                 sweep_.log_decay, sweep_.factors, step.result),
        shared_(dynamic_shared_memory<SpanShared<kPanels>>()) {}

  ATTENTILE_DEVICE void run() {
    if (first() >= stretch_.keys_end) return;
    // The decays are asked for first, so that the weights are made while the tiles arrive.
    WeightMaker<BFloat16> maker(sweep_, offsets_[kDecay], offsets_[kFactors], stretch_.visible_end);
    if (warp_ < kSpanChunks) maker.load(first() + warp_ * kSide);
    copy_wide_tiles();
    SpanPairs of_keys;  // q k^T
    of_keys.across.clear();
    for (Square& square : of_keys.within) square.clear();
#pragma unroll 1
    for (int panel = 0; panel < sweep_.u_slices; ++panel) {
      take_key_panel(panel, of_keys, [&] {
        if (panel == 0 && warp_ < kSpanChunks) shared_.sums[warp_].prepare(maker);
      });
    }
    weigh_pairs(of_keys);
    finish();
  }

 private:
  // In offsets_. The first four have one for each side.
  enum View { kWide = 0, kNarrow = 2, kMatrix = 4, kSum = 6, kDecay = 8, kFactors, kResult };

  ATTENTILE_DEVICE int64_t first() const { return stretch_.first; }

  // Whether the normaliser's feature is in this block's products.
  ATTENTILE_DEVICE bool has_extra() const { return sweep_.tracks_sum && slice_ == 0; }

  ATTENTILE_DEVICE const StateView& trace(int side) const {
    return side == kQueries ? sweep_.trace : step_.later;
  }

  // How many tokens of the span the side has.
  ATTENTILE_DEVICE int tokens(int side) const {
    const int64_t end = side == kQueries ? stretch_.queries_end : stretch_.visible_end;
    return static_cast<int>(clamped<int64_t>(end - first(), 0, kSpanChunks * kSide));
  }

  ATTENTILE_DEVICE void copy_wide_tiles() const {
#pragma unroll 1
    for (int side = 0; side < kSides; ++side) {
      const ThreadRows<kPanels> rows((side == kQueries ? sweep_.x : sweep_.y).view,
                                     offsets_[kWide + side], sizeof(BFloat16), first(),
                                     tokens(side), slice_ * kPanels * kSide, sweep_.x_columns);
#pragma unroll 1
      for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
        rows.start_copies(chunk * kSide, shared_.tiles.wide[side][chunk]);
      }
    }
  }

  ATTENTILE_DEVICE void copy_narrow_tiles(int panel) const {
#pragma unroll 1
    for (int side = 0; side < kSides; ++side) {
      const ThreadRows<2> rows((side == kQueries ? sweep_.gate : sweep_.u).view,
                               offsets_[kNarrow + side], sizeof(BFloat16), first(), tokens(side),
                               panel * kSide, sweep_.u_columns);
#pragma unroll 1
      for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
        rows.template start_copies<1>(chunk * kSide, shared_.tiles.narrow[side] + chunk);
      }
    }
  }

  ATTENTILE_DEVICE void load_state(int side, int panel, State& state, SumPanel& sum) const {
    const auto& [matrix, sums] = trace(side);
    BFloat16* const head = reinterpret_cast<BFloat16*>(matrix.data) + offsets_[kMatrix + side];
    CompactState<kPanels>(sweep_, matrix, head, slice_, panel).load(span_, state);
    if (panel + 1 < sweep_.u_slices)
      CompactState<kPanels>(sweep_, matrix, head, slice_, panel + 1).prefetch(span_);
    if (!has_extra()) return;
    sum.read(reinterpret_cast<const float*>(sums.data) + offsets_[kSum + side] + span_ * sums.part,
             1, panel * kSide, sweep_.u_columns);
  }

  // Everything that depends on 64 of the features of k.
  template <typename WhileLoading>
  ATTENTILE_DEVICE void take_key_panel(int panel, SpanPairs& of_keys, WhileLoading while_loading) {
    State states[kSides];
    SumPanel sums[kSides] = {};
    copy_narrow_tiles(panel);
#pragma unroll
    for (int side = 0; side < kSides; ++side) load_state(side, panel, states[side], sums[side]);
    while_loading();
    wait_for_all_copies();
    if (sweep_.u.map != FeatureMap::none) map_narrow_tiles(panel);
    fence_shared_writes();
    __syncthreads();

    const auto& narrow = shared_.tiles.narrow;
    start_pairs(of_keys, Into::add, narrow[kQueries], narrow[kKeys], 1);
    add_overlap(states, sums);
    of_keys.finish();
#pragma unroll 1
    for (int side = 0; side < kSides; ++side) {
#pragma unroll
      for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
        through_state(side, chunk, states[0], sums[0], panel > 0);
      }
#pragma unroll
      for (int i = 0; i < kPanels; ++i) states[0][i] = states[1][i];
      sums[0] = sums[1];
    }
    __syncthreads();
  }

  ATTENTILE_DEVICE void map_narrow_tiles(int panel) const {
    const int columns = static_cast<int>(sweep_.u_columns) - panel * kSide;
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < kSides * kSpanChunks; ++i) {
      const int rows = tokens(i / kSpanChunks) - i % kSpanChunks * kSide;
      SplitPanel<1>& tile = shared_.tiles.narrow[i / kSpanChunks][i % kSpanChunks];
      SplitFragments<1> fragments;
      fragments.load(tile);
      map_fragments(fragments, sweep_.u.map == FeatureMap::elu_plus_one, rows, columns);
      fragments.pieces[0].store(tile.pieces[0], 0);
    }
  }

  // Each side has `panels` panels for its first chunk, and then as many for its second.
  static ATTENTILE_DEVICE void start_pairs(SpanPairs& pairs, Into into,
                                           const SplitPanel<1>* queries, const SplitPanel<1>* keys,
                                           int panels) {
    const auto start = [&](Square& result, int of_queries, int of_keys) {
#pragma unroll
      for (int i = 0; i < panels; ++i) {
#pragma unroll
        for (int step = 0; step < kSide / 16; ++step) {
          Wgmma<kSide>::from_shared<BFloat16, false, false>(
              result.values,
              queries[of_queries * panels + i].pieces[0].over_columns().descriptor(step),
              keys[of_keys * panels + i].pieces[0].over_columns().descriptor(step),
              into == Into::add || i + step > 0);
        }
      }
    };
    if (into == Into::add) {
      pairs.across.pin_all();
      for (Square& square : pairs.within) square.pin_all();
    }
    wgmma_fence();
    start(pairs.within[0], 0, 0);
    start(pairs.within[1], 1, 1);
    start(pairs.across, 1, 0);
    wgmma_commit();
  }

  // From the keys before the span to the queries after it.
  ATTENTILE_DEVICE void add_overlap(const State (&states)[kSides], const SumPanel (&sums)[kSides]) {
    float parts[2] = {};
#pragma unroll
    for (int i = 0; i < kPanels * SplitFragments<1>::kWords; ++i) {
      const float2 earlier = states[kQueries][i % kPanels].get(i / kPanels);
      const float2 later = states[kKeys][i % kPanels].get(i / kPanels);
      parts[0] = fmaf(earlier.x, later.x, parts[0]);
      parts[1] = fmaf(earlier.y, later.y, parts[1]);
    }
    if (thread_first_column() == 0) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        parts[r] = fmaf(sums[kQueries].values[r], sums[kKeys].values[r], parts[r]);
      }
    }
    overlap_ += parts[0] + parts[1];
  }

  // q_i^T state grad_out_i for each query of a chunk, or k_j^T state v_j for each key.
  ATTENTILE_DEVICE void through_state(int side, int chunk, State& state, const SumPanel& sum,
                                      bool adds) const {
    Square product;
    start_panel_product(product, Into::overwrite, state, shared_.tiles.wide[side][chunk]);
    SplitFragments<1> features;
    features.load_transposed(shared_.tiles.narrow[side][chunk]);
    product.finish();
    if (has_extra()) {
      const ChunkWeights& weights = shared_.sums[chunk].weights;
      const float* const extras = side == kQueries ? weights.x_extra : weights.y_extra;
      product.for_each([&](float& value, int r, int token) {
        value = fmaf(sum.values[r], column_entry(extras, token), value);
      });
    }
#pragma unroll
    for (int i = 0; i < SplitFragments<1>::kWords; ++i) {
      product.values[2 * i] *= features.get(i).x;
      product.values[2 * i + 1] *= features.get(i).y;
    }
    const float2 totals = column_totals(product);
    float2& stored =
        reinterpret_cast<float2*>(shared_.through_state[side][chunk][warp_])[lane_index()];
    stored = adds ? float2{stored.x + totals.x, stored.y + totals.y} : totals;
  }

  // Leaves the pairs within each chunk in shared memory, and the sums of those across them.
  ATTENTILE_DEVICE void weigh_pairs(SpanPairs& pairs) const {
    SpanPairs of_values;
    const auto& wide = shared_.tiles.wide;
    start_pairs(of_values, Into::overwrite, wide[kQueries][0], wide[kKeys][0], kPanels);
    const float overlap = warp_total(overlap_);
    if (lane_index() == 0) shared_.overlaps[warp_] = overlap;
    of_values.finish();
    __syncthreads();  // the pairs take the place of the tiles

    const auto multiply = [&](Square& square, const Square& factor, const ChunkWeights& weights) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        const float scale = weights.x_factor[thread_row(r)];
        const float extra = slice_ == 0 ? weights.x_extra[thread_row(r)] : 0;
        square.for_each([&](float& value, int row, int column) {
          if (row == r) value = scale * value * (factor.at(r, column) + extra);
        });
      }
    };
    multiply(pairs.across, of_values.across, shared_.sums[1].weights);
    sum_across(pairs.across);
#pragma unroll
    for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
      multiply(pairs.within[chunk], of_values.within[chunk], shared_.sums[chunk].weights);
    }
#pragma unroll 1
    for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
      const ChunkWeights& weights = shared_.sums[chunk].weights;
      Square& square = pairs.within[0];
      square.for_each([&](float& value, int r, int column) { value *= weights.decay(r, column); });
      float* const own = &shared_.pairs[chunk][thread_row(0)][thread_first_column()];
      square.for_each(
          [&](float value, int r, int column) { own[8 * r * (kSide + 1) + column] = value; });
      square = pairs.within[1];
    }
    __syncthreads();
  }

  // The sums by key and by query each lack the decay of their own token's chunk.
  ATTENTILE_DEVICE void sum_across(Square& pairs) const {
    const auto& [earlier, later] = shared_.sums;
    const int first_key = earlier.document(kSide - 1).begin - thread_first_column();
    float of_query[kThreadRows] = {};
    pairs.for_each([&](float value, int r, int key) {
      if (key >= first_key) of_query[r] += value * column_entry(earlier.weights.to_state, key);
    });
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int query = thread_row(r);
      const float total = row_total(of_query[r]);
      const float decay = later.weights.from_state[query];
      const bool sees = later.sees_earlier(query);
      if (thread_first_column() == 0) shared_.from_first_chunk[query] = total;
      pairs.for_each([&](float& value, int row, int) {
        if (row == r) value = sees ? value * decay : 0;
      });
    }
    reinterpret_cast<float2*>(shared_.to_second_chunk[warp_])[lane_index()] = column_totals(pairs);
  }

  // A thread has one token.
  ATTENTILE_DEVICE void finish() const {
    const int chunk = warp_ / 2;
    const int token = group_thread() % kSide;
    DecaySums& own = shared_.sums[chunk];
    const DecaySums& other = shared_.sums[1 - chunk];
    const ChunkWeights& weights = own.weights;
    // An invalid decay spoils every sum that crosses it, as it does in the traces.
    const bool joined = chunk == 1 || other.sees_earlier(0);
    const bool spoiled = joined && other.has_invalid_decay(other.document(chunk * (kSide - 1)));
    const float spoiling = spoiled ? NAN : 0;

    float of_query =
        over_warps(shared_.through_state[kQueries][chunk], token) * weights.x_factor[token];
    float of_key = over_warps(shared_.through_state[kKeys][chunk], token);
    float crossing = 0;  // from this token, over the whole of the other chunk
    if (chunk == 0) {
      if (own.is_seen_later(token)) crossing = of_key * weights.to_state[token];
      of_key = other.faded(of_key) + over_warps(shared_.to_second_chunk, token) + spoiling;
    } else {
      if (own.sees_earlier(token)) crossing = of_query * weights.from_state[token];
      of_query = other.faded(of_query) + shared_.from_first_chunk[token] + spoiling;
    }
    own.of_query[token] = of_query * weights.from_state[token];
    own.of_key[token] = of_key * weights.to_state[token];
    crossing = warp_total(crossing);
    if (lane_index() == 0) shared_.crossing[warp_] = crossing;
    own.sum_over_keys(shared_.pairs[chunk], token);
    __syncthreads();

    float overlap = 0;
    for (const float part : shared_.overlaps) overlap += part;
    const float* const of_other = shared_.crossing + 2 * (1 - chunk);
    overlap = other.faded(overlap) + of_other[0] + of_other[1] + spoiling;
    const float gradient = own.gradient(shared_.pairs[chunk], token, overlap);
    write(first() + group_thread() < stretch_.visible_end ? gradient : 0);
  }

  ATTENTILE_DEVICE void write(float gradient) const {
    float* const results = reinterpret_cast<float*>(step_.result.data) + offsets_[kResult];
    if (!step_.totals) {
      const int64_t token = first() + group_thread();
      if (token < stretch_.keys_end) results[slice_ * step_.result.part + token] = gradient;
      return;
    }
    gradient = warp_total(gradient);
    if (lane_index() == 0) shared_.totals[warp_] = gradient;
    __syncthreads();
    if (group_thread() != 0) return;
    float total = 0;
    for (const float part : shared_.totals) total += part;
    results[slice_ * step_.stretches() + span_] = total;
  }

  const DecayGradient& step_;
  const Sweep& sweep_;
  int span_;
  int slice_;
  Stretch stretch_;
  int warp_;
  ViewOffsets offsets_;
  SpanShared<kPanels>& shared_;
  float overlap_ = 0;  // this thread's share
};

template <int kPanels>
__global__ void __launch_bounds__(kGroupThreads, 2)
    span_decay_gradient_kernel(const __grid_constant__ DecayGradient step) {
  wait_for_earlier_kernels();
  uint32_t index = blockIdx.x;
  const uint32_t slice = next_digit(index, step.slices());
  const uint32_t head = next_digit(index, step.sweep.heads);
  const uint32_t item = next_digit(index, step.sweep.batch.count());
  // The sweeps before it ended on the first tokens, which are therefore still in the cache.
  SpanBlock<kPanels>(step, HeadId{step.sweep.batch, item, head}, index, slice).run();
}

}  // namespace

void launch_span_decay_gradient(const DecayGradient& gradient, void* stream) {
  with_flag(gradient.sweep.x_columns > kSide, [&]<bool kWide>() {
    constexpr int kPanels = kWide ? 2 : 1;
    launch_kernel<span_decay_gradient_kernel<kPanels>, sizeof(SpanShared<kPanels>)>(
        {.blocks = gradient.tasks(), .threads = kGroupThreads, .early = true}, stream, gradient);
  });
}

}  // namespace attentile::cuda::linear_kernels
