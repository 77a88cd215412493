// The tangents of `out` and `lse` on Hopper. See docs/internals/derivatives.md.
#include "attention/hopper/kept_weights.cuh"
#include "attention/tangent/gpu/launches.hpp"
#include "attention/tangent/gpu/row_tangents.cuh"
#include "attention/tangent/hopper/pipeline.cuh"
#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper {
namespace {

using namespace tangent_kernels;

struct TangentParameters {
  TangentInputs inputs;
  TangentResults results;
  Strided<const float> row_stats;
  SavedRows saved;
  Strided<float> centres;
};

// One warpgroup, with 64 rows of each tile.
template <typename Element, typename Shared>
class TangentConsumer {
  static constexpr int kKeys = Shared::kKeys;
  using Scores = Accumulator<kKeys>;
  using Weights = Fragments<Element, kKeys>;
  using Work = typename Shared::Work;

 public:
  ATTENTILE_DEVICE TangentConsumer(Shared& shared, const TangentParameters& parameters, int warp)
      : shared_(shared), parameters_(parameters), warp_(warp), group_(warp / kGroupWarps) {}

  ATTENTILE_DEVICE void run() {
    for (;; ++round_) {
      shared_.work_ring.wait(round_);
      const int tiles = warp_uniform(work().steps);
      if (tiles == 0) return;
      const int begin = warp_uniform(work().own_tiles[group_].begin);
      const int end = warp_uniform(work().own_tiles[group_].end);
      skip_tiles(begin);
      begin_rows();
      shared_.row_rings[group_].wait(round_);
      for (int left = end - begin; left > 0; --left) take_tile(left == 1);
      skip_tiles(tiles - end);
      finish_rows();
    }
  }

 private:
  ATTENTILE_DEVICE Work& work() const { return shared_.works[shared_.work_ring.slot(round_)]; }
  ATTENTILE_DEVICE const TangentInputs& inputs() const { return parameters_.inputs; }
  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return inputs().modifiers; }
  ATTENTILE_DEVICE auto& await_tile(uint32_t item) {
    return shared_.tiles[shared_.ring.wait(item)];
  }
  ATTENTILE_DEVICE Range<int>& keys_of(int r) const {
    return work().visible[group_ * kGroupRows + thread_row(r)];
  }

  // A slot must be full before it is released, or the release could count for the tile before.
  ATTENTILE_DEVICE void skip_tiles(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      const int flags = warp_uniform(shared_.headers[shared_.ring.wait(item_)].flags);
#pragma unroll 1
      for (int left = inputs().tiles_per_step(); left > 0; --left) {
        shared_.ring.wait(item_);
        release(shared_.ring, item_++);
        if constexpr (Shared::kGeneral) {
          if (left != 1) continue;
          if ((flags & kTileBiased) != 0) use_bias([](auto&) {});
          if (inputs().moves_bias(flags)) use_bias([](auto&) {});
        }
      }
    }
  }

  ATTENTILE_DEVICE void begin_rows() {
    const RowSpan span = work().rows_of(group_);
    const bool recentred = (work().recentred >> warp_ & 1) != 0;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int query = span.first + thread_row(r);
      TangentRow& row = rows_[r] = {};
      if (thread_row(r) >= span.count) continue;
      const GlobalRows& out = parameters_.results.out;
      const int column = lane_index() % 4 * kPanelColumns;
      prefetch_line(out.row<Element>(span.item, span.head, query) + column, column < out.columns);
      const float reference = parameters_.row_stats.at(span.item, span.head, query, 0);
      const float log_sum = parameters_.row_stats.at(span.item, span.head, query, 1);
      if (recentred) row.centre = parameters_.centres.at(span.item, span.head, query);
      if (log_sum == -kInfinity) {
        if (lane_index() % 4 == 0) keys_of(r) = {};  // so that no register need remember it
        continue;
      }
      row.exponent = parameters_.saved.exponent(modifiers(), span.item, span.head, query,
                                                keys_of(r), reference, log_sum);
      row.exponent.shift += kGainExponent<Element>;
    }
    __syncwarp();
    folded_ = __all_sync(kWholeWarp,
                         rows_[0].exponent.reference == 0 && rows_[1].exponent.reference == 0);
    if constexpr (Shared::kNonlinear) dropout_ = QueryDropout(modifiers(), span);
    sums_.clear();
  }

  // The exponentials run under Q K'^T, and the tangents' arithmetic under P V' if there are
  // registers for that.
  ATTENTILE_DEVICE void take_tile(bool last) {
    constexpr bool kOverlaps = Shared::kTiles.overlaps;
    Scores weights;
    Scores tangents;
    start_scores(weights, tangents);
    const KeyHeader header = shared_.headers[shared_.ring.slot(item_)].for_warp(warp_);
    const uint32_t kept = draw_dropout(header);
    weights.template finish<1>();
    release(shared_.ring, item_++);
    Scores slopes;
    if constexpr (Shared::kGeneral) modify_logits(weights, slopes, header);
    exponentiate(weights, header);

    Weights first;
    if constexpr (kOverlaps) {
      start_sum(first, weights, kept, inputs().v_moves, item_ + inputs().k_moves);
    } else {
      hold_back_wait(weights, shared_.work_ring, round_);
    }
    tangents.template finish<kOverlaps ? 1 : 0>();
    if (inputs().k_moves) release(shared_.ring, item_++);
    if (last) release(shared_.row_rings[group_], round_);
    if (!inputs().q_moves && !inputs().k_moves) tangents.clear();
    if constexpr (Shared::kGeneral) modify_tangents(tangents, slopes, header);
    weigh(tangents, weights);
    if constexpr (!kOverlaps) start_sum(first, weights, kept, inputs().v_moves, item_);
    Weights second;
    start_sum(second, tangents, kept, inputs().logits_move, item_ + inputs().v_moves);
    wgmma_wait<1>();
    if (inputs().v_moves) release(shared_.ring, item_++);
    sums_.finish();
    if (inputs().logits_move) release(shared_.ring, item_++);
  }

  // Q' K^T, Q K^T and Q K'^T, in that order. Without the first and the last, `tangents` is unset.
  ATTENTILE_DEVICE void start_scores(Scores& scores, Scores& tangents) {
    const auto queries = shared_.queries[group_].over_columns();
    const auto keys = await_tile(item_).over_columns();
    if (inputs().q_moves) {
      start_product<Element>(tangents, Into::overwrite,
                             shared_.query_tangents[group_].over_columns(), keys);
    }
    start_product<Element>(scores, Into::overwrite, queries, keys);
    if (inputs().k_moves) {
      start_product<Element>(tangents, inputs().q_moves ? Into::add : Into::overwrite, queries,
                             await_tile(item_ + 1).over_columns());
    } else {
      skip_product();
    }
  }

  // A wait counts groups of products, so an empty group stands for one that is not needed.
  static ATTENTILE_DEVICE void skip_product() {
    wgmma_fence();
    wgmma_commit();
  }

  ATTENTILE_DEVICE bool drops() const {
    return Shared::kNonlinear && modifiers().dropout_seed != nullptr;
  }

  // A bit for each of this thread's weights that is kept.
  ATTENTILE_DEVICE uint32_t draw_dropout(const KeyHeader& header) const {
    static_assert(!Shared::kNonlinear || Scores::kValues <= 32);
    uint32_t kept = 0;
    if (!drops()) return kept;
    uint32_t bit = 1;
    Scores().for_each([&](float&, int r, int column) {
      const int key = header.first_key + thread_first_column() + column;
      if (modifiers().dropout.keeps(dropout_.rows[r], dropout_key(key))) kept |= bit;
      bit <<= 1;
    });
    return kept;
  }

  ATTENTILE_DEVICE void start_sum(Weights& rounded, const Scores& terms, uint32_t kept, bool wanted,
                                  uint32_t item) {
    rounded.round_from(terms);
    if (drops()) {
#pragma unroll
      for (uint32_t& word : rounded.words) {
        word &= ((kept & 1) != 0 ? 0xffffU : 0) | ((kept & 2) != 0 ? 0xffff0000U : 0);
        kept >>= 2;
      }
    }
    if (!wanted) return skip_product();
    start_product<Element>(sums_, Into::add, rounded, await_tile(item).over_rows());
  }

  ATTENTILE_DEVICE void modify_logits(Scores& logits, Scores& slopes, const KeyHeader& header) {
    logits.for_each([&](float& score, int, int) { score = __fmul_rn(score, modifiers().scale); });
    expose_overflow(logits, modifiers());
    if (Shared::kNonlinear && modifiers().softcap.present()) {
      logits.for_each([&](float& logit, int r, int column) {
        const Capped capped = modifiers().softcap.apply_quickly(logit);
        logit = capped.logit;
        slopes.at(r, column) = capped.derivative;
      });
    }
    add_terms(logits, modifiers(), (header.flags & kTileBiased) != 0, header);
  }

  ATTENTILE_DEVICE void modify_tangents(Scores& tangents, const Scores& slopes,
                                        const KeyHeader& header) {
    tangents.for_each([&](float& tangent, int, int) { tangent *= modifiers().scale; });
    if (Shared::kNonlinear && modifiers().softcap.present())
      tangents.for_each(
          [&](float& tangent, int r, int column) { tangent *= slopes.at(r, column); });
    add_terms(tangents, inputs().tangent_modifiers, inputs().moves_bias(header.flags), header);
  }

  // The bias and ALiBi are linear, so their tangents go through the same code as they do.
  ATTENTILE_DEVICE void add_terms(Scores& sums, const ScoreModifiers& terms, bool biased,
                                  const KeyHeader& header) {
    if (biased) {
      use_bias([&](const auto& tile) {
        tile.template add_to<Element, false>(sums, group_ * kGroupRows, terms);
        sums.pin_all();
        __syncwarp();
      });
    }
    apply_alibi<false>(sums, terms, inputs().geometry,
                       {work().item, work().head, work().rows_of(group_).first, header.first_key});
  }

  template <typename Use>
  ATTENTILE_DEVICE void use_bias(Use use) {
    use(shared_.biases(shared_.bias_ring.wait(bias_item_)));
    release(shared_.bias_ring, bias_item_);
    bias_item_ += Shared::panels_of(modifiers().bias);
  }

  // The plain tier leaves the scale to the multiply-adds that follow.
  ATTENTILE_DEVICE float missing_scale() const { return Shared::kGeneral ? 1 : modifiers().scale; }

  ATTENTILE_DEVICE void exponentiate(Scores& scores, const KeyHeader& header) {
    float scale = missing_scale();
    if (header.is_edge() || !folded_) [[unlikely]] {
      scores.for_each([&](float& score, int r, int) {
        score = __fmul_rn(score, scale) - rows_[r].exponent.reference;
      });
      Shared::Dense::shown_keys(inputs().geometry, work(), header, group_).hide_others(scores);
      scale = 1;
    }
    scores.for_each([&](float& score, int r, int) {
      score = fast_exp2(fmaf(score, scale * kLog2E, rows_[r].exponent.shift));
    });
  }

  // From T to P (T - c).
  ATTENTILE_DEVICE void weigh(Scores& tangents, const Scores& weights) {
    tangents.for_each([&](float& tangent, int r, int column) {
      const float weight = weights.at(r, column);
      const float term = weight * fmaf(tangent, missing_scale(), -rows_[r].centre);
      // The tangent of a bias may be anything where that hides a key.
      tangent = Shared::kGeneral && weight == 0 ? 0 : term;
      rows_[r].sums.weights += weight;
      rows_[r].sums.residual += tangent;
    });
  }

  ATTENTILE_DEVICE void finish_rows() {
    const RowSpan span = work().rows_of(group_);
    const TangentResults& results = parameters_.results;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      rows_[r].blind = thread_row(r) >= span.count || keys_of(r).empty();
    if (results.finish<Element>(sums_, rows_, modifiers(), span) && work().recentred == 0) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        if (thread_row(r) < span.count)
          parameters_.centres.at(span.item, span.head, span.first + thread_row(r)) =
              rows_[r].centre;
      }
      if (lane_index() == 0) atomicOr(&work().cancelled, 1U << warp_);
    }
    __syncwarp();
    shared_.work_ring.release(round_);
    store_rows<Element>(results.out_tangent, span, sums_, {1, 1});
  }

  Shared& shared_;
  const TangentParameters& parameters_;
  const int warp_;
  const int group_;
  uint32_t round_ = 0;
  uint32_t item_ = 0;  // the first of the ring's that has not been released
  uint32_t bias_item_ = 0;
  TangentRow rows_[kThreadRows];
  bool folded_;  // the references of the warp's rows are all 0
  QueryDropout dropout_;
  Accumulator<Shared::kFeatures> sums_;
};

template <typename Element, int kIndex, typename = SpillPolicy<TangentPipeline<kIndex>::kGeneral>>
__global__ void __launch_bounds__(TangentPipeline<kIndex>::Roles::kThreads, 1)
    attention_tangent(const __grid_constant__ TangentParameters parameters) {
  using Shared = TangentPipeline<kIndex>;
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Roles::run(
      shared, [&](int warp) { shared.load(parameters.inputs, warp); },
      [&](int warp) { TangentConsumer<Element, Shared>(shared, parameters, warp).run(); });
}

// An absent tangent gets its tensor's map, which is never used.
TensorMaps maps_of_tangents(const LaunchArguments& primal, const LaunchArguments& tangent,
                            const QueryMajorTiles& tiles) {
  AttentionProblem problem = tangent.problem;
  AttentionData data = tangent.data;
  const auto stand_in = [](Layout& layout, void*& pointer, const Layout& own, void* own_data) {
    if (layout.present()) return;
    layout = own;
    pointer = own_data;
  };
  stand_in(problem.layouts.q, data.q, primal.problem.layouts.q, primal.data.q);
  stand_in(problem.layouts.k, data.k, primal.problem.layouts.k, primal.data.k);
  stand_in(problem.layouts.v, data.v, primal.problem.layouts.v, primal.data.v);
  return {{problem, tangent.plan, data, nullptr, nullptr, {}, 0, nullptr},
          kGroupRows,
          tiles.keys,
          tiles.queries()};
}

}  // namespace

void launch_tangent(const LaunchArguments& primal, const LaunchArguments& tangent,
                    const HopperLaunch& launch, float* centres) {
  const QueryMajorTiles& tiles = hopper_tiles::kTangentTiles[launch.tiles];
  const AttentionProblem& problem = primal.problem;
  const AttentionLayouts& moving = tangent.problem.layouts;
  const TangentParameters parameters{
      {{primal, launch, tiles},
       maps_of_tangents(primal, tangent, tiles),
       tangent.modifiers(),
       moving.q.present(),
       moving.k.present(),
       moving.v.present(),
       moving.q.present() || moving.k.present() || moving.bias.present() ||
           moving.alibi_slopes.present() || moving.sinks.present()},
      {primal, tangent},
      primal.view<const float>(primal.data.row_stats, problem.layouts.row_stats),
      SavedRows(problem),
      {centres, {problem.query_heads * problem.queries, problem.queries, 1}}};
  with_kernel<hopper_tiles::kTangentTiles.size()>(
      problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = TangentPipeline<kIndex>;
        launch_kernel<attention_tangent<Element, kIndex>, sizeof(Shared)>(
            launch.blocks, Shared::Roles::kThreads, primal.stream, parameters);
      });
}

}  // namespace attentile::cuda::hopper
