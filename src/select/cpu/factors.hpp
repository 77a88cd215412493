// The product of a block's heads, one to a row, with a tile of keys, one to a lane. The factors are
// held either widened or as pairs of bfloat16.
#pragma once

#include <cstdint>

#include "base/cpu/simd/product.hpp"
#include "base/cpu/simd/run.hpp"
#include "select/cpu/candidates.hpp"
#include "select/cpu/kernels.hpp"

#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
#define ATTENTILE_SELECTS_WITH_PAIRS
#include "base/cpu/simd/pair_product.hpp"
#endif

namespace attentile::cpu::ATTENTILE_ISA::select_kernels {

// The end of a product: it adds up each query's heads, after their ReLU and times their weights.
template <typename Real, int kVectors>
class SumOfHeads {
 public:
  SumOfHeads(const Real* weights, int64_t heads, Real* scores)
      : weights_(weights), heads_(heads), last_row_(heads - 1), scores_(scores) {}

  ATTENTILE_INLINE void operator()(int64_t row, int vector, Vector<Real> product) const {
    sums_[vector] =
        multiply_add(splat(weights_[row]), at_least(product, Vector<Real>{}), sums_[vector]);
    if (vector < kVectors - 1 || row != last_row_) return;
    ATTENTILE_UNROLL
    for (int each = 0; each < kVectors; ++each) {
      store(scores_ + each * kLanes<Real>, sums_[each]);
      sums_[each] = Vector<Real>{};
    }
    scores_ += kTileKeys<Real>;
    last_row_ += heads_;
  }

 private:
  const Real* weights_;
  int64_t heads_;
  mutable int64_t last_row_;
  mutable Real* scores_;
  mutable Vector<Real> sums_[kVectors] = {};
};

// Asks for the keys of the next tile while those of this one are transposed, one line for each
// column. The hardware does not foresee reads that cross the rows.
template <typename Real>
class NextKeys {
 public:
  NextKeys(const selection::Problem& problem, const Run* keys, int64_t column_bytes)
      : row_bytes_(problem.k.layout.row * size_of(problem.type())),
        column_bytes_(column_bytes),
        first_(keys->data + kTileKeys<Real> * row_bytes_) {}

  ATTENTILE_INLINE void ask(int64_t column) const {
    const int64_t row = column & (kLanes<Real> - 1);
    prefetch<1>(first_ + row * row_bytes_ + (column - row) * column_bytes_);
  }

 private:
  int64_t row_bytes_;
  int64_t column_bytes_;
  const std::byte* first_;
};

template <typename RealType>
class WideFactors {
 public:
  using Real = RealType;

  WideFactors(const SelectCall& call, std::byte* scratch)
      : call_(call),
        rows_(array_at<Real>(scratch)),
        keys_(array_at<Real>(scratch + call.plan.keys_offset)) {}

  // `line` is padded with zeros.
  void set_row(int64_t row, const Real* line, Real factor) {
    for (int64_t at = 0; at < call_.plan.depth; at += kLanes<Real>) {
      store(rows_ + row * call_.plan.pitch + at, load(line + at) * factor);
    }
  }

  // One vector of the tile's keys, from `first` on.
  void set_keys(int64_t first, Run* keys) {
    const NextKeys<Real> next(call_.problem, keys, size_of(keys->type));
    for_each_column<Real>(keys, call_.problem.features,
                          [next, target = keys_ + first](int64_t feature, Vector<Real> column) {
                            next.ask(feature);
                            store(target + feature * kTileKeys<Real>, column);
                          });
  }

  // The rows are those of whole queries. `weights` and `scores` start at the first of them.
  void score(Range<int64_t> rows, const Real* weights, Real* scores) const {
    const int64_t pitch = call_.plan.pitch;
    for (int64_t key = 0; key < kTileKeys<Real>; key += kProductVectors * kLanes<Real>) {
      multiply(rows_ + rows.begin * pitch, pitch, keys_ + key, rows.size(), call_.plan.depth,
               weights, call_.problem.heads, scores + key);
    }
  }

 private:
  [[gnu::noinline]] static void multiply(const Real* left, int64_t pitch, const Real* keys,
                                         int64_t rows, int64_t depth, const Real* weights,
                                         int64_t heads, Real* scores) {
    multiply_rows_from<kProductRows, kProductVectors, Gaps::none>(
        LeftFactor<Real>{left, pitch, 1}, RightFactor<Real>{keys, kTileKeys<Real>}, 0, rows, depth,
        SumOfHeads<Real, kProductVectors>(weights, heads, scores));
  }

  const SelectCall& call_;
  Real* rows_;
  Real* keys_;  // [feature][key]
};

#ifdef ATTENTILE_SELECTS_WITH_PAIRS
// While it lives, it holds the thread's AMX registers if the call uses them.
class PairFactors {
 public:
  using Real = float;

  PairFactors(const SelectCall& call, std::byte* scratch)
      : call_(call),
        amx_(call.plan.instruction_set == InstructionSet::amx),
        rows_(array_at<uint32_t>(scratch)),
        keys_(array_at<uint32_t>(scratch + call.plan.keys_offset)) {
    fill_zeros(keys_, call.plan.depth * kKeys);
    if (amx_) amx::configure();
  }
  ~PairFactors() {
    if (amx_) amx::release();
  }
  PairFactors(const PairFactors&) = delete;
  PairFactors& operator=(const PairFactors&) = delete;

  void set_row(int64_t row, const float* line, float factor) {
    for (int64_t at = 0; at < call_.plan.depth; at += kLanes<float>) {
      store(rows_ + row * call_.plan.pitch + at,
            round_to_pairs(load(line + 2 * at) * factor,
                           load(line + 2 * at + kLanes<float>) * factor));
    }
  }

  void set_keys(int64_t first, Run* keys) {
    const int64_t features = call_.problem.features;
    uint32_t* const target = keys_ + first;
    // Neighbours in memory are pairs already, and are moved as if each were one float.
    if (keys[0].stride == 1 && features % 2 == 0) {
      const NextKeys<float> next(call_.problem, keys, sizeof(uint32_t));
      return for_each_column_as<float, float>(keys, features / 2,
                                              [=](int64_t pair, Vector<float> column) {
                                                next.ask(pair);
                                                store(target + pair * kKeys, bits_of(column));
                                              });
    }
    for_each_column_as<float, BFloat16>(keys, features, [=](int64_t feature, Vector<float> column) {
      uint32_t* const pairs = target + feature / 2 * kKeys;
      store(pairs, feature % 2 == 0 ? bits_of(column) >> 16 : load(pairs) | bits_of(column));
    });
  }

  [[gnu::noinline]] void score(Range<int64_t> rows, const float* weights, float* scores) const {
    const PairMatrix left{rows_ + rows.begin * call_.plan.pitch, call_.plan.pitch};
    const PairMatrix right{keys_, kKeys};
    const SumOfHeads<float, 2> sum(weights, call_.problem.heads, scores);
    if (amx_) return multiply_pairs_in_tiles<2>(left, right, rows.size(), call_.plan.depth, sum);
    alignas(kCacheLineBytes) float products[kRowsAtOnce * kKeys];
    for (int64_t first = 0; first < rows.size(); first += kRowsAtOnce) {
      const int64_t count = smaller(kRowsAtOnce, rows.size() - first);
      multiply({left.data + first * left.row_step, left.row_step}, count, products);
      for (int64_t row = 0; row < count; ++row) {
        sum(first + row, 0, load(products + row * kKeys));
        sum(first + row, 1, load(products + row * kKeys + kLanes<float>));
      }
    }
  }

 private:
  static constexpr int64_t kKeys = kTileKeys<float>;
  static constexpr int64_t kRowsAtOnce = 16;

  // With the sum over heads as its end, GCC would spill the products in the innermost loop.
  [[gnu::noinline]] void multiply(PairMatrix left, int64_t rows, float* products) const {
    multiply_pairs_in_vectors<2>(left, {keys_, kKeys}, rows, call_.plan.depth,
                                 [=](int64_t row, int vector, Vector<float> product) {
                                   store(products + row * kKeys + vector * kLanes<float>, product);
                                 });
  }

  const SelectCall& call_;
  bool amx_;
  uint32_t* rows_;
  uint32_t* keys_;  // [pair of features][key]
};
#endif

}  // namespace attentile::cpu::ATTENTILE_ISA::select_kernels
