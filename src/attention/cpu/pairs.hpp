// The products of bfloat16 attention, on processors that multiply that type in pairs: two
// neighbouring terms share 32 bits, and one instruction adds both products to a float32 sum. The
// weights and their gradients are rounded to bfloat16 for this. Only the AVX-512 build defines
// these classes.
//
// The instructions read a denormal as zero, and cannot leave out a gap, where 0 * NaN would be NaN.
// So packing replaces such *irregular* elements with zeros, and flags their rows. Their terms are
// then added the slow way, which changes no bit of a result that has none.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/cpu/block.hpp"
#include "attention/cpu/tile_sums.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
template <typename Real>
inline constexpr bool kMayPair = std::is_same_v<Real, float>;
#else
template <typename Real>
inline constexpr bool kMayPair = false;
#endif

using Pair = uint32_t;  // the first term is in the low half

// A work item holds one while it multiplies. It sets up the thread's AMX registers if the call uses
// them, and then hands them back.
class AmxScope {
 public:
  explicit AmxScope(const AttentionCall& call) : used_(call.plan.pairs == PairProduct::amx) {
    if constexpr (kMayPair<float>) {
      if (used_) configure();
    }
  }
  ~AmxScope() {
    if constexpr (kMayPair<float>) {
      if (used_) release();
    }
  }
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;

 private:
  static void configure();
  static void release();

  bool used_;
};

// Rows of a bfloat16 tensor, which stand for themselves times 2^exponent.
struct SourceRows {
  const BFloat16* rows[kCpuMaxBlockRows];
  int64_t aheads[kCpuMaxBlockRows];  // from each row to one that is worth prefetching
  Span present;                      // the other rows count as zeros
  int64_t features;
  int64_t stride;
  int exponent;
};

// One packed form of SourceRows.
struct PackedPairs {
  Pair* data;
  int64_t pitch;
  bool any_irregular;
  bool irregular[kCpuMaxBlockRows];  // set only if there is any

  bool has_irregular(int64_t row) const { return any_irregular && irregular[row]; }
};

// A tile of k or v.
class PairTile {
 public:
  // `along` receives pairs of features, for dot products, and `across` pairs of keys, for weighted
  // sums. Either may be null.
  void use(PairProduct product, Pair* along, Pair* across, int64_t pitch);

  void read(const TileReader<float>& reader, Span keys);
  // Some of a block's rows, in the place of keys 0 and up.
  void read(const Block& block, const TensorRows& tensor, int64_t features, Span rows);

  // No key's magnitudes add up to more, unless it holds NaN.
  float largest_size() const;

  // For a panel's first `strips`: sums = sums * shrink + the keys, each times its weight. The sums
  // are [feature][row], and null shrinks are ones. Unless null, `roundings` receives what rounding
  // added to each row's sum of weights.
  void add_weighted(Strip<float> weights, int64_t strips, const Vector<float>* shrinks, float* sums,
                    float* roundings) const;

 private:
  friend class PairPanels;

  void pack();
  void add_irregular(Strip<float> weights, int64_t strips, float* sums) const;

  PairProduct product_;
  int64_t origin_;  // the key of row 0
  SourceRows source_;
  PackedPairs along_;
  PackedPairs across_;
};

// A block's rows of q or grad_out, as [panel][pair of features][row of the panel].
class PairPanels {
 public:
  // `factor` is a power of two.
  void read(const Block& block, const TensorRows& tensor, int64_t features, float factor,
            Pair* buffer);

  // target[key][row] = factor * tile[key] . rows[row]. Its bits depend on those two alone. It
  // covers the first `strips` from the target's first row on, within one panel.
  void dot(const PairTile& tile, float factor, Strip<float> target, int64_t strips) const;

 private:
  void redo_irregular(const PairTile& tile, float factor, Strip<float> target,
                      int64_t strips) const;

  SourceRows source_;
  PackedPairs panels_;
};

// The same rows as [pair of rows][feature], with their factors for the keys of one tile.
class PairRows {
 public:
  // `factor` is a power of two.
  void read(const Block& block, const TensorRows& tensor, int64_t features, float factor,
            Pair* buffer, int64_t pitch, Pair* factors);

  // Keeps a panel of factors. Irregular elements are added at once. In both functions `sums` start
  // at the first of the keys.
  void keep(Strip<float> factors, AddToRows<float> sums) const;
  void keep_zeros(int64_t first_row, Span keys) const;

  // sums[key] += some whole panels' rows, each times its factor.
  void combine_into(AddToRows<float> sums, Span keys, Span rows) const;

 private:
  Pair* factors_at(int64_t key, int64_t row) const;
  void add_irregular(Strip<float> factors, AddToRows<float> sums) const;

  PairProduct product_;
  SourceRows source_;
  PackedPairs across_;
  Pair* factors_;  // [key of the tile][pair of rows]
};

}  // namespace attentile::cpu::ATTENTILE_ISA
