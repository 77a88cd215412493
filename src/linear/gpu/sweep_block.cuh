// What the warpgroups of a sweep's block share.
//
// The block walks through its segment a chunk of 64 tokens at a time, and holds the transpose of
// the state, u x x, in the registers of one warpgroup, where it is the left operand of a product as
// it stands. For each chunk:
//
//   scoring group   scores = mask(x y^T)
//   state group     result^T = state x^T + u^T scores^T; state += u^T y
#pragma once

#include <cstdint>

#include "linear/gpu/chunk_weights.cuh"
#include "linear/gpu/global_panel.cuh"
#include "linear/sweep_task.hpp"

namespace attentile::cuda::linear_kernels {

ATTENTILE_DEVICE void state_group_sync() { named_barrier_sync(3, kGroupThreads); }

// A chunk's operands in shared memory. Its panels are those of x, then of y, then u.
template <int kPieces, int kPanels>
struct ChunkTiles {
  static constexpr int kCount = 2 * kPanels + 1;
  SplitPanel<kPieces> panels[kCount];

  ATTENTILE_DEVICE const SplitPanel<kPieces>& x(int panel) const { return panels[panel]; }
  ATTENTILE_DEVICE const SplitPanel<kPieces>& y(int panel) const { return panels[kPanels + panel]; }
  ATTENTILE_DEVICE const SplitPanel<kPieces>& u() const { return panels[2 * kPanels]; }
};

template <int kPanels>
struct ChunkNumbers {
  ChunkWeights weights;
  float result_factor[kSide];
  float key_sum[kPanels][kSide];
};

// With this pitch, a transposing store meets every bank once.
using ResultTile = float[kSide][kSide + 4];

// `row` is the thread's first.
ATTENTILE_DEVICE void store_transposed(Square& transposed, int row, ResultTile& tile) {
  transposed.for_each([&](float value, int r, int token) {
    tile[thread_first_column() + token][row + 8 * r] = value;
  });
}

// In shared memory, since the state group has no registers to spare for it.
template <typename Element>
struct ResultPlace {
  GlobalSlice<Element> gate;
  int64_t offset;
};

ATTENTILE_DEVICE bool is_finite(float x) { return fabsf(x) < kInfinity; }

// In shared memory: whether the block has met a number that is not finite, and must go over its
// task again.
struct NonFiniteFlag {
  bool raised;

  ATTENTILE_DEVICE void check(float value) {
    if (!is_finite(value)) raised = true;
  }

  // One instruction for two values. Products of huge ones raise it falsely, which costs time.
  ATTENTILE_DEVICE void check(const Square& square) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < Square::kValues; i += 2) {
      sums[i / 2 % 2] = fmaf(square.values[i], square.values[i + 1], sums[i / 2 % 2]);
    }
    check(sums[0] + sums[1]);
  }
};

// A warp has its scheduler nearly to itself, so each branch costs its full latency. A plain sweep,
// which has at most a ReLU and a scale on its result, therefore gets a kernel without them.
inline bool is_plain(const Sweep& sweep) {
  const bool has_elu = sweep.y.map == FeatureMap::elu_plus_one;  // if u has a map, so has the gate
  return !(has_elu || sweep.log_decay.present() || sweep.factors.present() || sweep.tracks_sum ||
           sweep.gate.map != FeatureMap::none || (sweep.reversed() && sweep.scale != 1));
}

// A task, in chunks.
template <int kPanelCount, bool kIsPlain>
struct SweepBlock : SweepTask {
  static constexpr int kPanels = kPanelCount;
  static constexpr bool kGeneral = !kIsPlain;

  const Sweep& sweep;
  int chunks;
  int first_x;
  int first_u;

  // The whole warp must call it.
  ATTENTILE_DEVICE explicit SweepBlock(const Sweep& whole, uint32_t index = blockIdx.x)
      : SweepTask(whole, index),
        sweep(whole),
        first_x(static_cast<int>(x_slice) * kPanels * kSide),
        first_u(static_cast<int>(u_slice) * kSide) {
    if (whole.packed) {
      begin = warp_uniform(whole.runs[segment].begin);
      end = warp_uniform(whole.runs[segment].end);
    }
    chunks = ceil_div(static_cast<int>(end - begin), kSide);
  }

  // Within the segment, of the n-th chunk that time reaches. After the last it is past the end.
  ATTENTILE_DEVICE int first_row(int n) const {
    return (sweep.reversed() && n < chunks ? chunks - 1 - n : n) * kSide;
  }

  // The same chunk's number in the traces.
  ATTENTILE_DEVICE int64_t chunk(int n) const { return chunk_at(first_row(n)); }
  ATTENTILE_DEVICE int64_t chunk_at(int row) const {
    if (sweep.packed) return sweep.runs[segment].first_chunk + static_cast<uint32_t>(row) / kSide;
    return static_cast<uint64_t>(begin + row) / kSide;
  }

  // The first token that has no weights. A packed sequence must not read those of the next.
  ATTENTILE_DEVICE int64_t weights_end() const { return sweep.packed ? end : visible.keys; }

  // The segment's part of an operand that has `tokens` in all.
  template <typename Element>
  ATTENTILE_DEVICE GlobalSlice<Element> slice(const MappedView& operand, int64_t tokens,
                                              int first_column, int64_t columns) const {
    return {operand.view, head_id, begin, smaller(tokens, end), first_column, columns};
  }

  ATTENTILE_DEVICE bool decays() const { return kGeneral && sweep.log_decay.present(); }
  ATTENTILE_DEVICE bool normalizes() const { return kGeneral && sweep.normalizes; }

  // Whether the normaliser's feature is in this block's products.
  ATTENTILE_DEVICE bool has_extra() const {
    return kGeneral && sweep.u_is_key_sized() && owns_sum(sweep);
  }

  // Whether it needs the sum of the keys, to write it or for its denominators.
  ATTENTILE_DEVICE bool holds_key_sum() const {
    return kGeneral && sweep.kind == SweepKind::out &&
           (owns_sum(sweep) || (sweep.emits && sweep.normalizes));
  }

  ATTENTILE_DEVICE bool has_y_factors() const {
    return kGeneral && sweep.reversed() && (sweep.factors.present() || sweep.scale != 1);
  }

  // Whether the state absorbs u times `to_state`, and not u itself.
  ATTENTILE_DEVICE bool weighs_u() const { return decays() || has_y_factors(); }

  ATTENTILE_DEVICE float fresh_state() const { return visible.spoiled ? NAN : 0; }

  // For a warpgroup, whose first thread knows the segment's decay.
  ATTENTILE_DEVICE void write_segment_decay(double log2_decay, bool resets) const {
    if (group_thread() + x_slice + u_slice != 0) return;
    *sweep.segment_decay.template find<double>(head_id, segment) =
        lasting_share(exp2(log2_decay), resets);
  }
};

// Calls run<Block>() with the kind of block that the sweep needs.
template <int kMostPanels, bool kHasPlain, typename Run>
void with_block(const Sweep& sweep, Run run) {
  const auto with_panels = [&]<int kPanels>() {
    if (is_plain(sweep)) return run.template operator()<SweepBlock<kPanels, kHasPlain>>();
    run.template operator()<SweepBlock<kPanels, false>>();
  };
  if (sweep.x_columns <= kSide) return with_panels.template operator()<1>();
  with_panels.template operator()<kMostPanels>();
}

// Where the panels of ChunkTiles come from.
template <typename Element, typename Block>
class ChunkSources {
 public:
  static constexpr int kPanels = Block::kPanels;

  ATTENTILE_DEVICE explicit ChunkSources(const Block& block)
      : block_(block),
        sweep_(block.sweep),
        x_(slice(sweep_.x, sweep_.emits ? block.x_end : 0, block.first_x, sweep_.x_columns)),
        y_(slice(sweep_.y, sweep_.absorbs ? block.y_end : 0, block.first_x, sweep_.x_columns)),
        u_(slice(sweep_.u, sweep_.absorbs ? block.y_end : 0, block.first_u, sweep_.u_columns)) {}

  ATTENTILE_DEVICE GlobalSlice<Element> operator[](int index) const {
    if (index < kPanels) return x_;
    if (index < 2 * kPanels) return y_;
    return u_;
  }

  ATTENTILE_DEVICE bool is_used(int index) const {
    return index < kPanels ? sweep_.emits : sweep_.absorbs;
  }

  ATTENTILE_DEVICE FeatureMap map(int index) const {
    return (index < kPanels ? sweep_.x : index < 2 * kPanels ? sweep_.y : sweep_.u).map;
  }

  // The panels with a feature map: those of x and y, or u, or none.
  ATTENTILE_DEVICE int first_mapped() const {
    return sweep_.y.map != FeatureMap::none ? 0 : 2 * kPanels;
  }
  ATTENTILE_DEVICE int end_of_mapped() const {
    return 2 * kPanels + (sweep_.u.map != FeatureMap::none);
  }

  // Maps and splits a panel of the n-th chunk.
  template <typename Tiles>
  ATTENTILE_DEVICE void store(const RawPanel<Element>& raw, int n, int index, Tiles& tiles) const {
    const GlobalSlice<Element> from = (*this)[index];
    raw.template store<Block::kGeneral>(tiles.panels[index], map(index),
                                        from.rows - block_.first_row(n),
                                        from.columns - index % kPanels * kSide);
  }

  ATTENTILE_DEVICE void prefetch(int n) const {
    x_.template prefetch<kPanels>(block_.first_row(n));
    y_.template prefetch<kPanels>(block_.first_row(n));
    u_.template prefetch<1>(block_.first_row(n));
  }

 private:
  ATTENTILE_DEVICE GlobalSlice<Element> slice(const MappedView& operand, int64_t tokens,
                                              int first_column, int64_t columns) const {
    return block_.template slice<Element>(operand, tokens, first_column, columns);
  }

  const Block& block_;
  const Sweep& sweep_;
  GlobalSlice<Element> x_;
  GlobalSlice<Element> y_;
  GlobalSlice<Element> u_;
};

// 64 elements of a state's sum. The four threads that share a row each hold its element.
struct SumPanel {
  float values[kThreadRows];

  ATTENTILE_DEVICE void read(const float* sum, int64_t stride, int first, int64_t size) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int index = first + thread_row(r);
      values[r] = sum != nullptr && index < size ? sum[index * stride] : 0;
    }
  }

  ATTENTILE_DEVICE void write(float* sum, int64_t stride, int first, int64_t size) const {
    if (sum == nullptr || thread_first_column() != 0) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int index = first + thread_row(r);
      if (index < size) sum[index * stride] = values[r];
    }
  }

  // `transposed` has a column for each token.
  template <int kPieces>
  ATTENTILE_DEVICE void absorb(const SplitFragments<kPieces>& transposed,
                               const ChunkWeights& weights) {
    float sums[kThreadRows] = {};
    transposed.add_times(weights.to_sum, sums);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      values[r] = weights.fading.apply(values[r], row_total(sums[r]));
    }
  }
};

}  // namespace attentile::cuda::linear_kernels
