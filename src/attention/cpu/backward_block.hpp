// What one block of rows adds to the gradients of q, k and v, with the gain and before the scale.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/factors.hpp"
#include "attention/cpu/score_gradients.hpp"
#include "base/cpu/runtime/float_mode.hpp"
#include "base/cpu/simd/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// Their data is null where no gradient is wanted.
template <typename Real>
struct BlockSums {
  AddTo<Real> grad_q;  // [folded head][query][feature]
  AddTo<Real> grad_k;  // [key][feature]
  AddTo<Real> grad_v;
  const KeySlots& slots;
};

template <typename Real>
class BackwardBlock {
 public:
  // Tiles of keys are dealt to the parts in turn. Listed keys are dealt before they form tiles.
  BackwardBlock(const Block& block, int64_t key_part, int64_t worker, BlockSums<Real> sums,
                Real gain)
      : block_(block),
        call_(block.call()),
        plan_(call_.plan),
        features_(call_.problem.key_features),
        gain_(gain),
        sums_(sums),
        share_{all_keys(call_).window, key_part, plan_.gradient_group.key_parts},
        listed_(listed_keys_of(call_, worker)),
        scores_(block, share_, worker, GradientOf::scaled_products, gain),
        queries_(sums.grad_k, features_, sums.slots,
                 scratch_at<Real>(call_, worker, plan_.scratch.query_rows),
                 scratch_at<Pair>(call_, worker, plan_.scratch.paired_gradients)),
        grad_out_(sums.grad_v, call_.problem.value_features, sums.slots,
                  scratch_at<Real>(call_, worker, plan_.scratch.grad_out_rows),
                  scratch_at<Pair>(call_, worker, plan_.scratch.paired_weights)),
        grad_q_(scratch_at<Real>(call_, worker, plan_.scratch.sums)) {}

  void run() {
    const Span tiles = tiles_of(scores_.keys());
    if (tiles.empty()) return;
    queries_.read(block_, ATTENTILE_OPERAND(call_, q, block_.item()), 1);
    grad_out_.read(block_, ATTENTILE_OPERAND(call_, grad_out, block_.item()), gain_);
    const FloatMode mode(Denormals::flushed);
    for (int64_t first = tiles.begin; first < tiles.end; first += kCpuSegmentTiles) {
      block_.clear_sums(grad_q_, features_, plan_.key_pitch);
      for (int64_t tile = first; tile < smaller(first + kCpuSegmentTiles, tiles.end); ++tile) {
        const bool ours = listed_ != nullptr || tile % share_.parts == share_.part;
        if (ours && scores_.start_tile(tile)) run_tile();
      }
      if (sums_.grad_q.data != nullptr) flush_grad_q();
      scores_.flush_row_sums(largest_key_);
    }
  }

 private:
  // On a mask's edge the tile is cut into runs of this many keys, each with its own range of rows.
  static constexpr int64_t kEdgeKeys = kVectorBytes == 64 ? 32 : 24;

  void run_tile() {
    const Span tile = scores_.tile_keys();
    largest_key_ = larger(largest_key_, scores_.key_tile().measure());
    queries_.start_tile(tile, listed_);
    grad_out_.start_tile(tile, listed_);
    bool edge = false;
    for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
      const Span seen = scores_.compute_panel(row);
      seen_[row / kPanelRows<Real>] = seen;
      edge = edge || seen.size() < tile.size();
      if (seen.empty()) continue;
      grad_out_.keep(scores_.weights(row, seen));
      queries_.keep(scores_.gradients(row, seen));
      if (sums_.grad_q.data != nullptr) scores_.add_weighted_keys(row, seen, grad_q_);
    }
    // With few rows the time goes into reaching the sums of listed keys, which is quickest in
    // order.
    const bool scattered = listed_ != nullptr && block_.rows() <= kCpuRowGranule;
    const int64_t step = scattered ? kRowsAhead : edge ? kEdgeKeys : kCpuTileKeys;
    for (int64_t key = tile.begin; key < tile.end; key += step) {
      add_to_grad_k_and_v(tile.intersect({key, key + step}));
    }
  }

  void add_to_grad_k_and_v(Span keys) const {
    const auto seen_from = [&](int64_t row) {
      return seen_[row / kPanelRows<Real>].intersect(keys);
    };
    Span rows;
    for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
      if (!seen_from(row).empty()) rows = rows.bounding_range({row, row + kPanelRows<Real>});
    }
    if (rows.empty()) return;
    for (int64_t row = rows.begin; row < rows.end; row += kPanelRows<Real>) {
      const Span seen = seen_from(row).empty() ? Span{keys.end, keys.end} : seen_from(row);
      mark_gaps(row, {keys.begin, seen.begin});
      mark_gaps(row, {seen.end, keys.end});
    }
    rows.end = smaller(rows.end, block_.rows());
    grad_out_.combine(scores_.weights(rows.begin, keys), rows.end);
    queries_.combine(scores_.gradients(rows.begin, keys), rows.end);
  }

  // For keys that a panel skipped.
  void mark_gaps(int64_t first_row, Span keys) const {
    if (keys.empty()) return;
    grad_out_.keep_gaps(scores_.weights(first_row, keys));
    queries_.keep_gaps(scores_.gradients(first_row, keys));
  }

  void flush_grad_q() const {
    block_.unpack_sums(grad_q_, features_, plan_.key_pitch,
                       [&](int64_t row, int64_t feature, Vector<Real> x) {
                         sums_.grad_q.at(0, feature)(block_.row_among_heads(row), 0, x);
                       });
  }

  const Block& block_;
  const AttentionCall& call_;
  const CpuAttentionPlan& plan_;
  int64_t features_;
  Real gain_;
  Real largest_key_ = 0;
  BlockSums<Real> sums_;
  KeyShare share_;
  const int64_t* listed_;
  ScoreGradients<Real> scores_;
  RowFactor<Real> queries_;
  RowFactor<Real> grad_out_;
  Real* grad_q_;                                    // as Block::unpack_sums reads it
  Span seen_[kCpuMaxBlockRows / kPanelRows<Real>];  // of the tile, by each panel
};

}  // namespace attentile::cpu::ATTENTILE_ISA
