// The factors of attention's products. Each is kept in the wide type, or in pairs of bfloat16 if
// the plan says so (pairs.hpp).
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/decode.hpp"
#include "attention/cpu/pairs.hpp"
#include "attention/cpu/tile_sums.hpp"
#include "base/cpu/simd/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// Long dot products are taken in pieces of this many features, which keeps their error down.
inline constexpr int64_t kPiece = 128;

inline bool in_pairs(const AttentionCall& call) {
  return kMayPair<float> && call.plan.pairs != PairProduct::none;
}

// What the earlier sums of each strip of a panel must be multiplied by.
template <typename Real>
struct Shrinks {
  Vector<Real> of[kProductVectors];
};

// multiply_panel for the block's panel from `first_row`.
template <Gaps kGaps, typename Real, typename Finish>
void multiply_strips(const Block& block, int64_t first_row, LeftFactor<Real> left,
                     RightFactor<Real> right, int64_t rows, int64_t depth, const Finish& finish) {
  if constexpr (kMayTakeOneStrip<Real>) {
    if (block.strips_from<Real>(first_row) == 1) {
      return multiply_panel<kGaps, 1>(left, right, rows, depth, finish);
    }
  }
  multiply_panel<kGaps>(left, right, rows, depth, finish);
}

// The products that a tile is read for.
enum class TileUse { dots, weighted_sums, both };

// One tile of k or v at a time.
template <typename Real>
class TileFactor {
 public:
  static TileFactor of_keys(const Block& block, int64_t worker, TileUse use) {
    return {block, block.key_reader<Real>(worker), worker, use};
  }
  static TileFactor of_values(const Block& block, int64_t worker, TileUse use) {
    return {block, block.value_reader<Real>(worker), worker, use};
  }

  const Block& block() const { return block_; }
  const TileReader<Real>& reader() const { return reader_; }
  Tile wide() const { return wide_; }
  const PairTile& pairs() const { return pairs_; }

  void read(Span keys) {
    keys_ = keys;
    if constexpr (kMayPair<Real>) {
      if (paired_) return pairs_.read(reader_, keys);
    }
    if (!in_place_) wide_ = reader_.copy(keys);
  }

  // For decoding's dot products with some keys of the tile.
  void list(Span keys, RowList& rows) const {
    in_place_ ? reader_.list(keys, rows) : rows.assign(wide_, keys);
  }

  // Returns a bound on each key's sum of magnitudes, which passes over NaN.
  Real measure() {
    if constexpr (kMayPair<Real>) {
      if (paired_) return pairs_.largest_size();
    }
    Real sizes[kCpuTileKeys];
    sum_magnitudes(keys_.size(), reader_.features(), sizes,
                   [&](int64_t index) { return wide_.row<Real>(keys_.begin + index); });
    finite_ = all_finite(sizes, 1, keys_.size(), 0);
    return largest_of(sizes, keys_.size());
  }

  // For a panel: sums = sums * shrinks + the tile's rows, each times its weight.
  template <Gaps kGaps>
  void add_weighted(Strip<Real> weights, const Shrinks<Real>& shrinks, Real* panels) const {
    Real* const sums = panels + weights.first_row * reader_.features();
    if constexpr (kMayPair<Real>) {
      if (paired_)
        return pairs_.add_weighted(weights, block_.strips_from<Real>(weights.first_row), shrinks.of,
                                   sums, nullptr);
    }
    multiply_weights<kGaps>(weights, [=](int64_t feature, int vector, Vector<Real> sum) {
      Real* const target = sums + feature * kPanelRows<Real> + vector * kLanes<Real>;
      store(target, multiply_add(load(target), shrinks.of[vector], sum));
    });
  }

  // The same without shrinking, for a tile that has been measured. If the weights get rounded,
  // what that adds to each row's sum of them is added to `roundings`, unless it is null.
  void add_weighted(Strip<Real> weights, Real* panels, Real* roundings) const {
    Real* const sums = panels + weights.first_row * reader_.features();
    if constexpr (kMayPair<Real>) {
      if (paired_)
        return pairs_.add_weighted(weights, block_.strips_from<Real>(weights.first_row), nullptr,
                                   sums, roundings);
    }
    if (block_.call().plan.decode) {
      const auto add = finite_ ? add_product<Gaps::none, kProductVectors, Real, RightFactor<Real>>
                               : add_product<Gaps::left, kProductVectors, Real, RightFactor<Real>>;
      return add({weights.data, 1, weights.pitch},
                 {wide_.row<Real>(weights.keys.begin), wide_.pitch}, block_.rows(),
                 weights.keys.size(), reader_.features(), {sums, reader_.pitch()});
    }
    const AddTo<Real> finish{sums, kPanelRows<Real>};
    finite_ ? multiply_weights<Gaps::none>(weights, finish)
            : multiply_weights<Gaps::right>(weights, finish);
  }

 private:
  TileFactor(const Block& block, const TileReader<Real>& reader, int64_t worker, TileUse use)
      : block_(block),
        reader_(reader),
        paired_(in_pairs(block.call())),
        in_place_(block.call().plan.decode && use == TileUse::dots && reader.reads_in_place()) {
    if constexpr (kMayPair<Real>) {
      if (!paired_) return;
      const AttentionCall& call = block.call();
      Pair* const along = static_cast<Pair*>(static_cast<void*>(reader.buffer()));
      Pair* const across = scratch_at<Pair>(call, worker, call.plan.scratch.paired_keys);
      pairs_.use(call.plan.pairs, use == TileUse::weighted_sums ? nullptr : along,
                 use == TileUse::dots ? nullptr : across, reader.pitch());
    }
  }

  template <Gaps kGaps, typename Finish>
  void multiply_weights(Strip<Real> weights, const Finish& finish) const {
    multiply_strips<kGaps>(block_, weights.first_row,
                           LeftFactor<Real>{wide_.row<Real>(weights.keys.begin), 1, wide_.pitch},
                           RightFactor<Real>{weights.data, weights.pitch}, reader_.features(),
                           weights.keys.size(), finish);
  }

  const Block& block_;
  TileReader<Real> reader_;
  bool paired_;
  bool in_place_;
  bool finite_ = false;
  Span keys_;
  Tile wide_{};
  PairTile pairs_;
};

// A block's rows of q or grad_out, for dot products with tiles.
template <typename Real>
class PanelFactor {
 public:
  // `factor` is a power of two, or zero.
  void read(const Block& block, const TensorRows& tensor, int64_t features, Real factor,
            Real* buffer) {
    if constexpr (kMayPair<Real>) {
      paired_ = in_pairs(block.call());
      if (paired_) {
        return pairs_.read(block, tensor, features, factor,
                           static_cast<Pair*>(static_cast<void*>(buffer)));
      }
    }
    if (block.call().plan.decode)
      return rows_.read(block, tensor, features, buffer, [=](int64_t /*row*/) { return factor; });
    features_ = features;
    panels_ = buffer;
    block.pack_panels(tensor, features, factor, buffer);
  }

  // target[key][row] = factor * tile[key] . rows[row]
  void dot(const TileFactor<Real>& tile, Real factor, Strip<Real> target) const {
    if constexpr (kMayPair<Real>) {
      if (paired_)
        return pairs_.dot(tile.pairs(), factor, target,
                          tile.block().template strips_from<Real>(target.first_row));
    }
    if (tile.block().call().plan.decode) {
      RowList list;
      tile.list(target.keys, list);
      return rows_.dot(list, list, &factor, target);
    }
    const Tile keys = tile.wide();
    const Real* const panel = panels_ + target.first_row * features_;
    const auto multiply_piece = [&](int64_t first, auto finish) {
      multiply_strips<Gaps::none>(
          tile.block(), target.first_row,
          LeftFactor<Real>{keys.row<Real>(target.keys.begin) + first, keys.pitch, 1},
          RightFactor<Real>{panel + first * kPanelRows<Real>, kPanelRows<Real>}, target.keys.size(),
          smaller(kPiece, features_ - first), finish);
    };
    Real* const data = target.data;
    const int64_t pitch = target.pitch;
    multiply_piece(0, [=](int64_t key, int vector, Vector<Real> sum) {
      store(data + key * pitch + vector * kLanes<Real>, sum * factor);
    });
    for (int64_t first = kPiece; first < features_; first += kPiece) {
      multiply_piece(first, [=](int64_t key, int vector, Vector<Real> sum) {
        AddTo<Real>{data, pitch}(key, vector, sum * factor);
      });
    }
  }

 private:
  bool paired_ = false;
  int64_t features_ = 0;
  const Real* panels_ = nullptr;
  PairPanels pairs_;
  DecodeFactor<Real> rows_;
};

// A block's rows of q or grad_out, which the gradients of k or v are combinations of. It does
// nothing if that gradient is not wanted.
template <typename Real>
class RowFactor {
 public:
  // `kept` is where pairs keep their factors.
  RowFactor(AddTo<Real> sums, int64_t features, const KeySlots& slots, Real* buffer, Pair* kept)
      : sums_(sums, features, slots), features_(features), data_(buffer), kept_(kept) {}

  // `factor` is a power of two.
  void read(const Block& block, const TensorRows& tensor, Real factor) {
    if (!sums_.wanted()) return;
    if constexpr (kMayPair<Real>) {
      paired_ = in_pairs(block.call());
      if (paired_) {
        return pairs_.read(block, tensor, features_, factor,
                           static_cast<Pair*>(static_cast<void*>(data_)), sums_.pitch(), kept_);
      }
    }
    for (int64_t row = 0; row < block.rows(); ++row) {
      Real* const target = data_ + row * sums_.pitch();
      read_run(block.row_of(tensor, row), features_, target);
      if (factor != 1) scale_row(target, features_, factor);
    }
    finite_ = all_finite(data_, block.rows(), features_, sums_.pitch());
  }

  void start_tile(Span keys, const int64_t* listed) { sums_.locate(keys, listed); }

  // Takes each panel of factors as soon as it is computed. Wide ones stay where they are.
  void keep([[maybe_unused]] Strip<Real> factors) const {
    if constexpr (kMayPair<Real>) {
      if (paired_) pairs_.keep(factors, sums_.from(factors.keys.begin));
    }
  }

  // In place of that, for keys that a panel skipped.
  void keep_gaps(Strip<Real> factors) const {
    if (!sums_.wanted()) return;
    if constexpr (kMayPair<Real>) {
      if (paired_) return pairs_.keep_zeros(factors.first_row, factors.keys);
    }
    const auto gap = [](int64_t /*key*/, Vector<Real> /*old*/) { return -Vector<Real>{}; };
    for (int64_t vector = 0; vector < kProductVectors; ++vector) {
      factors.beside(vector).transform(factors.keys, gap);
    }
  }

  // sums[key] += the rows from that of `factors` up to `end_row`, each times its factor.
  void combine(Strip<Real> factors, int64_t end_row) const {
    if (!sums_.wanted()) return;
    const AddToRows<Real> target = sums_.from(factors.keys.begin);
    if constexpr (kMayPair<Real>) {
      if (paired_) return pairs_.combine_into(target, factors.keys, {factors.first_row, end_row});
    }
    finite_ ? multiply<Gaps::none>(factors, end_row, target)
            : multiply<Gaps::left>(factors, end_row, target);
  }

 private:
  template <Gaps kGaps>
  void multiply(Strip<Real> factors, int64_t end_row, AddToRows<Real> target) const {
    const LeftFactor<Real> left{factors.data, factors.pitch, 1};
    const RightFactor<Real> right{data_ + factors.first_row * sums_.pitch(), sums_.pitch()};
    for (int64_t column = 0; column < features_;) {
      const bool whole = features_ - column > (kProductVectors - 1) * kLanes<Real>;
      const auto product =
          whole ? multiply_panel<kGaps, kProductVectors, Real, RightFactor<Real>, AddToRows<Real>>
                : multiply_panel<kGaps, 1, Real, RightFactor<Real>, AddToRows<Real>>;
      product(left, right.from_column(column), factors.keys.size(), end_row - factors.first_row,
              target.from_column(column));
      column += (whole ? kProductVectors : 1) * kLanes<Real>;
    }
  }

  TileSums<Real> sums_;  // at the pitch of the buffer
  int64_t features_;
  Real* data_;
  Pair* kept_;
  bool paired_ = false;
  bool finite_ = true;
  PairRows pairs_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
