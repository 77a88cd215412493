// What one block of rows adds to the gradients of q, k and v, with the gain and before the scale.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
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
};

// A block's rows of q or grad_out, which the gradients of k or v are combinations of.
template <typename Real>
class RowMatrix {
 public:
  RowMatrix(Real* data, int64_t features, int64_t pitch)
      : data_(data), features_(features), pitch_(pitch) {}

  void read(const Block& block, const TensorRows& tensor, Real factor) {
    for (int64_t row = 0; row < block.rows(); ++row) {
      Real* const target = data_ + row * pitch_;
      read_run(block.row_of(tensor, row), features_, target);
      if (factor != 1) scale_row(target, features_, factor);
    }
    finite_ = all_finite(data_, block.rows(), features_, pitch_);
  }

  // sums[key] += the rows from that of `factors` up to `end_row`, each times its factor.
  void combine_into(AddTo<Real> sums, Strip<Real> factors, int64_t end_row) const {
    const LeftFactor<Real> left{factors.data, factors.pitch, 1};
    const RightFactor<Real> right{data_ + factors.first_row * pitch_, pitch_};
    const AddTo<Real> target = sums.at(factors.keys.begin, 0);
    const int64_t depth = end_row - factors.first_row;
    if (finite_) {
      add_product<Gaps::none>(left, right, factors.keys.size(), depth, features_, target);
    } else {
      add_product<Gaps::left>(left, right, factors.keys.size(), depth, features_, target);
    }
  }

 private:
  Real* data_;
  int64_t features_;
  int64_t pitch_;
  bool finite_ = true;
};

template <typename Real>
class BackwardBlock {
 public:
  BackwardBlock(const Block& block, int64_t worker, BlockSums<Real> sums, Real gain)
      : block_(block),
        call_(block.call()),
        plan_(call_.plan),
        features_(call_.problem.key_features),
        gain_(gain),
        sums_(sums),
        scores_(block, {0, call_.problem.keys}, worker, GradientOf::scaled_products, gain),
        queries_(scratch_at<Real>(call_, worker, plan_.scratch.query_rows), features_,
                 plan_.key_pitch),
        grad_out_(scratch_at<Real>(call_, worker, plan_.scratch.grad_out_rows),
                  call_.problem.value_features, plan_.value_pitch),
        grad_q_(scratch_at<Real>(call_, worker, plan_.scratch.sums)) {}

  // Key tiles are dealt to the parts in turn.
  void run(int64_t key_part) {
    const Span tiles = tiles_of(scores_.keys());
    if (tiles.empty()) return;
    queries_.read(block_, ATTENTILE_OPERAND(call_, q, block_.item()), 1);
    grad_out_.read(block_, ATTENTILE_OPERAND(call_, grad_out, block_.item()), gain_);
    const FloatMode mode(Denormals::flushed);
    for (int64_t first = tiles.begin; first < tiles.end; first += kTilesPerSegment) {
      fill_zeros(grad_q_, round_up(block_.rows(), kPanelRows<Real>) * features_);
      for (int64_t tile = first; tile < smaller(first + kTilesPerSegment, tiles.end); ++tile) {
        if (tile % plan_.gradient_group.parts == key_part && scores_.start_tile(tile)) run_tile();
      }
      if (sums_.grad_q.data != nullptr) flush_grad_q();
      scores_.flush_row_sums(largest_key_);
    }
  }

 private:
  // On a mask's edge the tile is cut into runs of this many keys, each with its own range of rows.
  static constexpr int64_t kEdgeKeys = 24;

  void run_tile() {
    const Span tile = scores_.tile_keys();
    const bool keys_finite = measure_keys();
    bool edge = false;
    for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
      const Span seen = scores_.compute_panel(row);
      seen_[row / kPanelRows<Real>] = seen;
      edge = edge || seen.size() < tile.size();
      if (seen.empty() || sums_.grad_q.data == nullptr) continue;
      keys_finite ? add_to_grad_q<Gaps::none>(row, seen) : add_to_grad_q<Gaps::right>(row, seen);
    }
    const int64_t step = edge ? kEdgeKeys : kCpuTileKeys;
    for (int64_t key = tile.begin; key < tile.end; key += step) {
      add_to_grad_k_and_v(tile.intersect({key, key + step}));
    }
  }

  // Keeps largest_key_ up to date, and returns true only if the tile's keys are all finite.
  bool measure_keys() {
    const Span keys = scores_.tile_keys();
    const Tile tile = scores_.key_tile();
    Real sizes[kCpuTileKeys];
    sum_magnitudes(keys.size(), features_, sizes,
                   [&](int64_t index) { return tile.row<Real>(keys.begin + index); });
    Vector<Real> largest = splat(largest_key_);
    for (int64_t index = 0; index < keys.size(); index += kLanes<Real>) {
      largest = at_least(largest, load(sizes + index));  // which passes over NaN
    }
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
      largest_key_ = larger<Real>(largest_key_, largest[lane]);
    }
    return all_finite(sizes, 1, keys.size(), 0);
  }

  template <Gaps kGaps>
  void add_to_grad_q(int64_t first_row, Span seen) const {
    add_weighted_keys<kGaps>(scores_.key_tile(), scores_.gradients(first_row, seen), features_,
                             grad_q_);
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
    if (sums_.grad_v.data != nullptr) {
      grad_out_.combine_into(sums_.grad_v, scores_.weights(rows.begin, keys), rows.end);
    }
    if (sums_.grad_k.data != nullptr) {
      queries_.combine_into(sums_.grad_k, scores_.gradients(rows.begin, keys), rows.end);
    }
  }

  // For keys that a panel skipped.
  void mark_gaps(int64_t first_row, Span keys) const {
    if (keys.empty()) return;
    const auto gap = [](int64_t /*key*/, Vector<Real> /*old*/) { return -Vector<Real>{}; };
    for (int64_t vector = 0; vector < kProductVectors; ++vector) {
      scores_.weights(first_row, keys).beside(vector).transform(keys, gap);
      scores_.gradients(first_row, keys).beside(vector).transform(keys, gap);
    }
  }

  void flush_grad_q() const {
    block_.unpack_panels(grad_q_, features_, [&](int64_t row, int64_t feature, Vector<Real> x) {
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
  ScoreGradients<Real> scores_;
  RowMatrix<Real> queries_;
  RowMatrix<Real> grad_out_;
  Real* grad_q_;                                    // as panels
  Span seen_[kCpuMaxBlockRows / kPanelRows<Real>];  // of the tile, by each panel
};

}  // namespace attentile::cpu::ATTENTILE_ISA
