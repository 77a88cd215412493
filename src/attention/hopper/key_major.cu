// The keys' and values' gradients: dV = P^T dO and dK = scale * dS^T Q, where
// dS = P * (dO V^T - delta). P and dS are computed transposed, so that they feed these products
// straight from registers. If dQ = scale * dS K is wanted too, dS also passes through shared
// memory.
#include "attention/gpu/query_sums.cuh"
#include "attention/hopper/key_major_scores.cuh"
#include "attention/hopper/query_sums.cuh"

namespace attentile::cuda::hopper {
namespace {

struct KeyMajorParameters {
  KeyMajorInputs inputs;
  QuerySums query_sums;
  const DropoutRow<uint32_t>* dropout_rows;
};

// One warpgroup, with 64 keys of each tile. The two groups take turns at the tensor cores. In its
// turn a group starts dK and dV for one tile of queries, dQ for the tile before, since that needs
// both groups' dS, and S and dP for the tile after, which may belong to the next work. It takes the
// exponentials in the other group's turn.
template <typename Element, typename Shared>
class KeyMajorConsumer {
 public:
  ATTENTILE_DEVICE KeyMajorConsumer(Shared& shared, const KeyMajorParameters& parameters, int group)
      : shared_(shared), parameters_(parameters), group_(group), turns_(group) {}

  ATTENTILE_DEVICE void run() {
    if (!begin_work()) return;
    turns_.wait();
    wait_for_queries();
    start_scores();
    shared_.grad_out_ring.wait(step_);
    start_grad_scores();
    turns_.pass();
    finish_scores();

    bool first = true;  // of its work
    QuerySums::Tile grad_q;
    while (true) {
      differentiate();
      if constexpr (kDQ) block_ = warp_uniform(header().first_block);
      turns_.wait();
      start_gradients(first ? Into::overwrite : Into::add, grad_q, first ? round_ - 1 : round_);
      const bool last = --steps_left_ == 0;
      finish_key_gradients();
      // The next work's keys go where the last work's are, which both groups' dQ still needs.
      const bool yields = kDQ && first && last;
      if (last) {
        if (yields) {
          wgmma_wait<0>();
          if (step_ > 1) shared_.key_ring.release(round_ - 1);
          turns_.pass();
        }
        ++round_;
        begin_work();
      }
      // After the block's last step S and dP are garbage: a way out here would serialise wgmma.
      if (steps_left_ > 0) wait_for_queries();
      start_scores();
      if constexpr (kDQ) {
        grad_q.template finish<1>();
        if (first && !last && step_ > 1) shared_.key_ring.release(round_ - 1);
        parameters_.query_sums.stage<Shared::kFeatures>(grad_q, own_panel(),
                                                        shared_.outgoing[group_]);
      }
      if (steps_left_ > 0) shared_.grad_out_ring.wait(step_);
      start_grad_scores();
      if (!yields) turns_.pass();
      if constexpr (kDQ) {
        fence_shared_writes();
        shared_.exchange_ring.publish(step_ - 1);
        add_staged_sums(block_);
      }
      if (last) store_results();
      finish_scores();
      first = last;
      if (steps_left_ == 0) break;
    }
    if constexpr (kDQ) add_last_query_gradient();
  }

 private:
  static constexpr bool kDQ = Shared::kDQ;
  static constexpr bool kDK = Shared::kDK;
  static constexpr bool kDV = Shared::kDV;
  static constexpr int kQueries = Shared::kQueries;
  using Scores = Accumulator<kQueries>;
  using Gradient = Accumulator<Shared::kFeatures>;

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return parameters_.inputs.modifiers; }
  ATTENTILE_DEVICE const auto& work() const {
    return shared_.works[shared_.work_ring.slot(round_)];
  }
  ATTENTILE_DEVICE const auto& keys(uint32_t round) const {
    return shared_.keys[shared_.key_ring.slot(round)];
  }
  ATTENTILE_DEVICE int query_slot() const { return shared_.query_ring.slot(step_); }
  ATTENTILE_DEVICE const QueryHeader& header() const { return shared_.headers[query_slot()]; }
  ATTENTILE_DEVICE auto& grad_out() const {
    return shared_.grad_out[shared_.grad_out_ring.slot(step_)];
  }
  // Each group computes a half of a step's dQ: one of two QueryBlocks, or else one of two panels.
  ATTENTILE_DEVICE int own_block() const { return Shared::kBlocks > 1 ? group_ : 0; }
  ATTENTILE_DEVICE int own_panel() const { return Shared::kBlocks > 1 ? 0 : group_; }
  ATTENTILE_DEVICE int first_row() const { return group_ * kGroupRows; }
  ATTENTILE_DEVICE int first_key() const { return work().keys.begin + first_row(); }
  ATTENTILE_DEVICE KeyMajorScores<kQueries> scores() const {
    return {header(), shared_.blocks[query_slot()], work().item, first_key()};
  }
  ATTENTILE_DEVICE bool drops() const {
    return Shared::kNonlinear && parameters_.dropout_rows != nullptr;
  }

  ATTENTILE_DEVICE bool begin_work() {
    shared_.work_ring.wait(round_);
    steps_left_ = warp_uniform(work().steps);
    if (steps_left_ == 0) return false;
    shared_.key_ring.wait(round_);
    if constexpr (kDK) shared_.value_ring.wait(round_);
    return true;
  }

  ATTENTILE_DEVICE void wait_for_queries() { shared_.query_ring.wait(step_); }

  ATTENTILE_DEVICE void start_scores() {
    start_product<Element>(weights_, Into::overwrite, keys(round_).over_columns(first_row()),
                           shared_.queries[query_slot()].over_columns());
  }

  ATTENTILE_DEVICE void start_grad_scores() {
    if constexpr (kDK) {
      start_product<Element>(grad_scores_, Into::overwrite,
                             shared_.values[0].over_columns(first_row()),
                             grad_out().over_columns());
    }
  }

  ATTENTILE_DEVICE void finish_scores() {
    if (drops() && steps_left_ > 0) kept_ = draw_dropout(header());
    edge_ = scores().is_edge();
    weights_.finish();
    if constexpr (kDK) grad_scores_.finish();
    if constexpr (!kDV) shared_.grad_out_ring.release(step_);
    if (steps_left_ != 1) return;
    if constexpr (!kDQ) shared_.key_ring.release(round_);
    if constexpr (kDK) shared_.value_ring.release(round_);
  }

  // From S and dP to the rounded P and dS.
  ATTENTILE_DEVICE void differentiate() {
    if (edge_ && scores().has_blind_queries()) [[unlikely]] {
      if constexpr (kDK) scores().zero_blind_rows(group_, shared_.queries[query_slot()]);
      if constexpr (kDV) scores().zero_blind_rows(group_, grad_out());
      if constexpr (kDK) scores().zero_blind_columns(grad_scores_);
      if constexpr (Shared::kNonlinear) scores().zero_blind_columns(weights_);
    }
    SoftcapTile<kQueries> softcap;
    scores().template to_weights<Shared::kModified>(weights_, parameters_.inputs, edge_,
                                                    [&] { modify(weights_, softcap, header()); });
    if (drops()) {
      differentiate_with_dropout(weights_, grad_scores_, kept_, scores().blocks);
    } else if constexpr (kDK) {
      scores().differentiate(grad_scores_, weights_);
    }
    if constexpr (kDK && Shared::kNonlinear) softcap.differentiate(grad_scores_, modifiers());
    if constexpr (kDK) rounded_grad_scores_.round_from(grad_scores_);
    if constexpr (kDV) rounded_weights_.round_from(weights_);
  }

  ATTENTILE_DEVICE void start_gradients(Into into, QuerySums::Tile& grad_q,
                                        uint32_t earlier_round) {
    if constexpr (kDK) {
      start_product<Element>(grad_k_, into, rounded_grad_scores_,
                             shared_.queries[query_slot()].over_rows());
    }
    if constexpr (kDQ) {
      shared_.exchange_ring.wait(step_ - 1);
      rounded_grad_scores_.store(shared_.grad_scores[step_ % 2], first_row());
    }
    if constexpr (kDV)
      start_product<Element>(grad_v_, into, rounded_weights_, grad_out().over_rows());
    if constexpr (kDQ) start_query_gradient(grad_q, earlier_round);
  }

  ATTENTILE_DEVICE void finish_key_gradients() {
    if constexpr (kDK) grad_k_.template finish<kDV + kDQ>();
    shared_.query_ring.release(step_);
    if constexpr (kDV) {
      grad_v_.template finish<kDQ>();
      shared_.grad_out_ring.release(step_);
    }
    ++step_;
  }

  ATTENTILE_DEVICE void add_last_query_gradient() {
    QuerySums::Tile grad_q;
    shared_.exchange_ring.wait(step_ - 1);
    start_query_gradient(grad_q, round_ - 1);
    grad_q.finish();
    parameters_.query_sums.stage<Shared::kFeatures>(grad_q, own_panel(), shared_.outgoing[group_]);
    fence_shared_writes();
    add_staged_sums(-1);
    wait_for_bulk_reads();
  }

  // Those of the work before this one.
  ATTENTILE_DEVICE void store_results() {
    const auto& done = shared_.works[shared_.work_ring.slot(round_ - 1)];
    const int first = done.keys.begin + first_row();
    const RowSpan rows{done.item, done.head_group, done.key_origin + first, done.keys.end - first};
    __syncwarp();
    shared_.work_ring.release(round_ - 1);
    if constexpr (kDK) store(parameters_.inputs.grad_k, rows, grad_k_, modifiers().scale);
    if constexpr (kDV) store(parameters_.inputs.grad_v, rows, grad_v_, modifiers().dropout.gain);
  }

  ATTENTILE_DEVICE void modify(Scores& logits, SoftcapTile<kQueries>& softcap,
                               const QueryHeader& header) {
    if constexpr (Shared::kNonlinear) softcap.apply(logits, modifiers());
    if constexpr (Shared::kBiased) {
      if (__any_sync(kWholeWarp, (header.flags & kTileBiased) != 0)) {
        shared_.biases[shared_.bias_ring.wait(bias_step_)].template add_to<Element, true>(
            logits, first_row(), modifiers());
        logits.pin_all();
        __syncwarp();
        shared_.bias_ring.release(bias_step_++);
      }
    }
    apply_alibi<true>(logits, modifiers(), parameters_.inputs.geometry,
                      {work().item, header.head, header.first_query, first_key()});
  }

  static ATTENTILE_DEVICE uint32_t bit_of(int r, int column) {
    return 1U << (column / 8 * 4 + column % 2 * 2 + r) % 32;
  }

  // A bit for each of this thread's weights that is kept. It is drawn while the products run.
  ATTENTILE_DEVICE uint32_t draw_dropout(const QueryHeader& header) const {
    static_assert(!Shared::kNonlinear || Scores::kValues <= 32);
    const DropoutRow<uint32_t>* const rows = parameters_.dropout_rows +
                                             int64_t{header.first_block} * QueryBlock::kQueries +
                                             thread_first_column();
    const int key = first_key() + thread_row(0);
    uint32_t kept = 0;
    Scores().for_each([&](float&, int r, int column) {
      if (modifiers().dropout.keeps(rows[column], dropout_key(key + 8 * r)))
        kept |= bit_of(r, column);
    });
    return kept;
  }

  // Leaves the kept weights without their gain, which dV gets at the end.
  ATTENTILE_DEVICE void differentiate_with_dropout(Scores& weights, Scores& grad_scores,
                                                   uint32_t kept_bits,
                                                   const QueryBlock* blocks) const {
    weights.for_each([&](float& weight, int r, int column) {
      const bool kept = (kept_bits & bit_of(r, column)) != 0;
      if constexpr (kDK) {
        float& gradient = grad_scores.at(r, column);
        gradient = weight * (modifiers().dropout.apply(gradient, kept) -
                             entry(&QueryBlock::delta, blocks, column));
      }
      weight *= kept ? 1 : 0;
    });
  }

  // For the step before step_; in a block's first step the result is garbage that nobody adds. The
  // turns alone keep a slot of dS from being written while it is read.
  ATTENTILE_DEVICE void start_query_gradient(QuerySums::Tile& grad_q, uint32_t round) {
    static_assert(Shared::kBlocks * Shared::KeyTile::kPanels == KeyMajorTiles::kGroups);
    start_product<Element>(grad_q, Into::overwrite,
                           shared_.grad_scores[(step_ - 1) % 2].over_rows(own_block()),
                           keys(round).over_rows(own_panel()));
  }

  ATTENTILE_DEVICE void add_staged_sums(int next_block) {
    if (earlier_block_ >= 0) {
      parameters_.query_sums.add(earlier_block_ + own_block(), own_panel(),
                                 shared_.outgoing[group_]);
    }
    earlier_block_ = next_block;
  }

  static ATTENTILE_DEVICE void store(const ResultRows& target, const RowSpan& rows,
                                     const Gradient& gradient, float factor) {
    if (!target.present()) return;
    Accumulator<round_up(Shared::kFeatures, 32)> padded;
    padded.for_each([&](float& value, int r, int column) {
      value = column < Shared::kFeatures ? gradient.at(r, column) : 0;
    });
    store_rows<Element>(target, rows, padded, {factor, factor});
  }

  Shared& shared_;
  const KeyMajorParameters& parameters_;
  const int group_;
  Turns<KeyMajorTiles::kGroups> turns_;

  uint32_t round_ = 0;  // work items before this one
  uint32_t step_ = 0;   // query tiles before this one, in all rounds
  uint32_t bias_step_ = 0;
  int steps_left_;
  int earlier_block_ = -1;  // the first QueryBlock of the step before this one
  int block_;
  uint32_t kept_ = 0;
  bool edge_;

  Scores weights_;
  Scores grad_scores_;
  Fragments<Element, kQueries> rounded_weights_;
  Fragments<Element, kQueries> rounded_grad_scores_;
  Gradient grad_k_;
  Gradient grad_v_;
};

template <typename Element, int kIndex, typename = SpillPolicy<KeyMajorPipeline<kIndex>::kModified>>
__global__ void __launch_bounds__(KeyMajorPipeline<kIndex>::Roles::kThreads, 1)
    attention_key_major(const __grid_constant__ KeyMajorParameters parameters) {
  using Shared = KeyMajorPipeline<kIndex>;
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Roles::run(
      shared, [&](int warp) { shared.load(parameters.inputs, warp); },
      [&](int warp) {
        KeyMajorConsumer<Element, Shared>(shared, parameters, warp / kGroupWarps).run();
      });
}

}  // namespace

void launch_key_major(const LaunchArguments& args, const HopperLaunch& launch) {
  const KeyMajorParameters parameters{{args, launch, hopper_tiles::kKeyMajorTiles[launch.tiles]},
                                      QuerySums(args),
                                      args.dropout_rows()};
  with_kernel<hopper_tiles::kKeyMajorTiles.size()>(
      args.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = KeyMajorPipeline<kIndex>;
        if constexpr (!Shared::kTiles.splits_roles()) {
          launch_kernel<attention_key_major<Element, kIndex>, sizeof(Shared)>(
              {.blocks = launch.blocks, .threads = Shared::Roles::kThreads, .early = true},
              args.stream, parameters);
        }
      });
}

void launch_query_sum_conversion(const LaunchArguments& args) {
  convert_query_sums(args, QuerySums(args), /*early=*/true);
}

}  // namespace attentile::cuda::hopper
