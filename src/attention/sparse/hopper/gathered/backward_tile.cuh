// What both backward kernels do to a tile of rows and keys. Each of a block's two warpgroups
// computes P and dS for half of the keys. Then the first computes P^T dO for dV and the second
// dS^T Q for dK, and each half of the columns of dS K for dQ.
#pragma once

#include "attention/sparse/hopper/gathered/tiles.cuh"

namespace attentile::cuda::listed::gathered {

// A row that does not exist has zeros from its QueryBlock, and so sees no key.
struct RowFacts {
  float shift[kRows];
  float reference[kRows];
  float delta[kRows];
  int key_begin[kRows];
  int key_end[kRows];
  Row rows[kRows];
};

// The rows have kStages buffers. `Own` is what else the kernel keeps in shared memory.
template <typename Element, int kIndex, int kStages, typename Own>
class BackwardTile {
 public:
  static constexpr int kKeys = gathered_tiles::kBackwardTiles[kIndex].keys;
  static constexpr int kFeatures = gathered_tiles::kBackwardTiles[kIndex].features;
  static constexpr int kPanels = kFeatures / kPanelColumns;
  static constexpr int kOwnKeys = kKeys / kGroups;
  static constexpr int kOwnFeatures = kFeatures / kGroups;

  // In the pairs, the first is for dV and the second for dK.
  struct Shared {
    SharedTile<kKeys, kFeatures> values_and_keys[kGroups];
    SharedTile<kRows, kFeatures> grad_out_and_queries[kStages][kGroups];
    SharedTile<kRows, kKeys> weights_and_gradients[kGroups];
    RowFacts facts[kStages];
    Own own;
  };

  ATTENTILE_DEVICE explicit BackwardTile(const RowInputs& inputs) : inputs_(inputs) {}

  ATTENTILE_DEVICE int group() const { return group_; }
  ATTENTILE_DEVICE Own& own() const { return shared_.own; }
  ATTENTILE_DEVICE Row row_in(int stage, int row) const { return shared_.facts[stage].rows[row]; }

  // Each group fetches one of these, and adds to its gradient.
  ATTENTILE_DEVICE uint32_t key_tile() const { return shared_.values_and_keys[group_].address(); }
  ATTENTILE_DEVICE const GlobalRows& key_tensor() const {
    return group_ == 0 ? inputs_.v : inputs_.k;
  }
  ATTENTILE_DEVICE const GlobalRows& own_sums(const KeySums& sums) const {
    return group_ == 0 ? sums.values : sums.keys;
  }
  ATTENTILE_DEVICE int key_head(Matrix matrix) const {
    return group_ == 0 ? inputs_.value_head(matrix) : inputs_.key_head(matrix);
  }

  // `row` is the one that this lane follows.
  ATTENTILE_DEVICE void gather(int stage, int item, Row row) const {
    gather_rows<Element>(shared_.grad_out_and_queries[stage][group_].address(), kPanels,
                         group_ == 0 ? inputs_.grad_out : inputs_.q, item, row);
    if (lane_index() >= kWarpRows) return;
    RowFacts& facts = shared_.facts[stage];
    const int own = followed_row();
    const Row real{row.head, larger(row.query, 0)};
    const QueryBlock& block = inputs_.block_of(item, real);
    const auto copy = [&](const auto* target, const auto* source) {
      copy_word(shared_address(target + own), source + real.query % QueryBlock::kQueries,
                row.query >= 0);
    };
    if (group_ == 0) {
      copy(facts.shift, block.shift);
      copy(facts.reference, block.reference);
      copy(facts.delta, block.delta);
    } else {
      copy(facts.key_begin, block.key_begin);
      copy(facts.key_end, block.key_end);
      facts.rows[own] = row;
    }
  }

  // Waits for the copies, and leaves P and dS in shared memory. find(shown, r, row, keys) says
  // which of the group's keys a row sees, and meanwhile() runs under the products.
  template <typename Find, typename Meanwhile>
  ATTENTILE_DEVICE void find_weights(int stage, Find find, Meanwhile meanwhile) const {
    wait_for_all_copies();
    share_writes();
    const RowFacts& facts = shared_.facts[stage];
    const int rows[] = {thread_row(0), thread_row(1)};
    ShownKeys<kOwnKeys> shown;
    bool plain = !inputs_.modifiers.softcap.present();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      find(shown, r, facts.rows[rows[r]],
           Range<int>{facts.key_begin[rows[r]], facts.key_end[rows[r]]});
      plain &= shown.all(r) & (facts.reference[rows[r]] == 0);
    }
    Scores weights;
    Scores gradients;
    start_scores(weights, stage, 1);
    start_scores(gradients, stage, 0);
    meanwhile();
    const float shifts[] = {facts.shift[rows[0]], facts.shift[rows[1]]};
    const float deltas[] = {facts.delta[rows[0]], facts.delta[rows[1]]};
    gradients.finish();
    weights.pin_all();
    gradients.for_each([&](float& gradient, int r, int) { gradient -= deltas[r]; });
    if (__all_sync(kWholeWarp, plain)) {
      const float gain = inputs_.modifiers.scale * kLog2E;
      weights.for_each([&](float& weight, int r, int column) {
        weight = fast_exp2(fmaf(weight, gain, shifts[r]));
        gradients.at(r, column) *= weight;
      });
    } else {
      make_logits<Caps::quick>(weights, inputs_.modifiers, [&](int r, int column, float slope) {
        gradients.at(r, column) *= slope;
      });
      shown.hide_others(weights);
      weights.for_each([&](float& logit, int r, int column) {
        differentiate(logit, gradients.at(r, column), facts.reference[rows[r]], shifts[r]);
      });
    }
    store_scores(weights, 0);
    store_scores(gradients, 1);
    share_writes();
  }

  ATTENTILE_DEVICE void start_query_gradient(Accumulator<kOwnFeatures>& terms, Into into) const {
    start_product<Element>(
        terms, into, shared_.weights_and_gradients[1].over_columns(),
        shared_.values_and_keys[1].over_rows(group_ * kOwnFeatures / kPanelColumns));
  }

  // For 64 of the keys, from one panel of the features on.
  template <int kColumns>
  ATTENTILE_DEVICE void start_key_gradient(Accumulator<kColumns>& terms, Into into, int stage,
                                           int key_panel, int feature_panel) const {
    start_product<Element>(terms, into, shared_.weights_and_gradients[group_].over_rows(key_panel),
                           shared_.grad_out_and_queries[stage][group_].over_rows(feature_panel));
  }

 private:
  using Scores = Accumulator<kOwnKeys>;

  ATTENTILE_DEVICE void start_scores(Scores& scores, int stage, int tensor) const {
    start_product<Element>(scores, Into::overwrite,
                           shared_.grad_out_and_queries[stage][tensor].over_columns(),
                           shared_.values_and_keys[tensor].over_columns(group_ * kOwnKeys));
  }

  ATTENTILE_DEVICE void store_scores(const Scores& scores, int tile) const {
    Fragments<Element, kOwnKeys> rounded;
    rounded.round_from(scores);
    const int first =
        swizzled_offset(kRows, followed_row(), group_ * kOwnKeys / 8 + lane_index() / kWarpRows);
#pragma unroll
    for (int step = 0; step < rounded.kSteps; ++step) {
      store_matrices(shared_.weights_and_gradients[tile].address() + (first ^ step * 32),
                     rounded.words + 4 * step);
    }
  }

  const RowInputs& inputs_;
  Shared& shared_ = dynamic_shared_memory<Shared>();
  const int group_ = warp_index() / kGroupWarps;
};

// A Block has the types Parameters and Tile, is made from the parameters, and has kResidentBlocks
// and run().
template <typename Block>
__global__ void __launch_bounds__(kThreads, Block::kResidentBlocks)
    sparse_gathered_backward(const __grid_constant__ typename Block::Parameters parameters) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Block(parameters).run();
}

template <typename Block>
void launch_backward(int64_t blocks, void* stream, const typename Block::Parameters& parameters) {
  launch_kernel<sparse_gathered_backward<Block>, sizeof(typename Block::Tile::Shared)>(
      {.blocks = blocks, .threads = kThreads, .early = true}, stream, parameters);
}

}  // namespace attentile::cuda::listed::gathered
