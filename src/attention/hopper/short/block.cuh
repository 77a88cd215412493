// What a block of the kernels for short rows works on. A block lives for only a few microseconds,
// so every instruction around its products counts.
#pragma once

#include <cstdint>

#include "attention/gpu/modifiers.cuh"
#include "attention/plans/hopper_tiles.hpp"
#include "attention/plans/short_plan.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "base/divisor.hpp"

namespace attentile::cuda::hopper::short_rows {

using enum ShortTier;

inline constexpr int kTile = kShortTile;

// A batch item, or a packed sequence. Everywhere in these kernels, queries and keys count from the
// sequence's first.
struct Sequence {
  int item;
  int first_query;  // in the tensors
  int first_key;
  int queries;
  int keys;
  Range<int> band;  // of query 0, before it is cut to the keys

  ATTENTILE_DEVICE RowSpan query_rows(int head, int first) const {
    return {item, head, first_query + first, queries - first};
  }
  ATTENTILE_DEVICE RowSpan key_rows(int head, int first) const {
    return {item, head, first_key + first, keys - first};
  }

  // The bounding range of the band over some queries.
  ATTENTILE_DEVICE Range<int> band_of(Range<int> some) const {
    return {larger(band.begin + some.begin, 0), smaller(band.end + some.end - 1, keys)};
  }
};

// A tensor whose strides fit in 32 bits, which makes an address take a third of the instructions.
template <typename T>
struct NarrowView {
  T* data = nullptr;
  uint32_t item_stride = 0;
  uint32_t head_stride = 0;
  uint32_t row_stride = 0;
  uint32_t column_stride = 0;

  NarrowView(const Strided<T>& view)  // NOLINT(google-explicit-constructor)
      : data(view.data),
        item_stride(static_cast<uint32_t>(view.strides.batch)),
        head_stride(static_cast<uint32_t>(view.strides.head)),
        row_stride(static_cast<uint32_t>(view.strides.row)),
        column_stride(static_cast<uint32_t>(view.column)) {}

  ATTENTILE_DEVICE bool present() const { return data != nullptr; }
  ATTENTILE_DEVICE T* at(const RowSpan& rows, int row, uint32_t column = 0) const {
    const auto times = [](uint32_t index, uint32_t stride) { return uint64_t{index} * stride; };
    return data + (times(rows.item, item_stride) + times(rows.head, head_stride) +
                   times(rows.first + row, row_stride) + times(column, column_stride));
  }
};

// Rows of 16-bit elements, counted in vectors.
struct VectorRows : NarrowView<uint4> {
  int vectors;

  VectorRows(const GlobalRows& rows)  // NOLINT(google-explicit-constructor)
      : NarrowView({static_cast<uint4*>(rows.data),
                    {rows.strides.batch / 8, rows.strides.head / 8, rows.strides.row / 8},
                    1}),
        vectors(rows.columns / 8) {}
};

struct Task {
  int head_group;
  int split;
  int run;
};

// A warp's queries, given as a tile of one head in which they would lie where they do in theirs.
struct Slab {
  int head;
  int first_query;
};

// A block's tiles of queries. Each head's queries take whole slabs, and then the next head's follow
// in the same tile.
struct TileCursor {
  Range<int> heads;
  Range<int> queries;
  int head = heads.begin;  // of the tile's first slab
  int first_query = queries.begin;

  ATTENTILE_DEVICE bool done() const { return head >= heads.end; }
  ATTENTILE_DEVICE TileCursor next() const { return after(kTile); }

  // Past the last head, it holds no query.
  ATTENTILE_DEVICE Slab slab(int warp, const Sequence& sequence) const {
    const TileCursor own = after(warp * kShortSlab);
    if (own.done()) return {heads.begin, sequence.queries};
    return {own.head, own.first_query - warp * kShortSlab};
  }

 private:
  ATTENTILE_DEVICE TileCursor after(int rows) const {
    TileCursor later{heads, queries, head, first_query + rows};
#pragma unroll 1
    while (later.first_query >= queries.end && !later.done()) {
      later.first_query -= (queries.end - queries.begin + kShortSlab - 1) & -kShortSlab;
      ++later.head;
    }
    return later;
  }
};

// The tensors that narrow each query's keys: key_ranges, and the scans' bounding ranges.
class KeyRanges {
 public:
  KeyRanges(const Geometry& geometry, int items) {
    add(geometry.key_ranges);
    add(geometry.mask.bounding_ranges);
    const auto& of_bias = geometry.bias.bounding_ranges;
    // A bias that sequences share marks no padding, so the keys need not wait for its ranges.
    const bool may_mark_padding = of_bias.strides.batch != 0 || items == 1;
    if (may_mark_padding) add(of_bias);
    padding_count_ = count_;
    for (int i = 0; i < count_; ++i) {
      vary_by_head_ |= tensors_[i].strides.head != 0;
      vary_by_row_ |= tensors_[i].strides.row != 0;
    }
    if (!may_mark_padding) add(of_bias);
  }

  ATTENTILE_DEVICE Range<int> narrow(Range<int> keys, int item, int head, int query) const {
    return narrow(keys, count_, item, head, query);
  }

  // For a whole warp: leaves out keys that none of the queries sees in any of the heads.
  ATTENTILE_DEVICE Range<int> without_padding(Range<int> keys, int item, Range<int> heads,
                                              Range<int> queries) const {
    if (padding_count_ == 0) return keys;
    if (!vary_by_head_) heads.end = heads.begin + 1;
    if (!vary_by_row_) queries.end = queries.begin + 1;
    Range<int> all;
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
      for (int query = queries.begin + lane_index(); query < queries.end; query += kWarpThreads)
        all = all.bounding_range(narrow(keys, padding_count_, item, head, query));
    }
    return warp_bounding_range(all);
  }

 private:
  void add(const Strided<const int32_t>& ends) {
    if (ends.present()) tensors_[count_++] = ends;
  }
  void add(const Strided<const Range<int>>& ranges) {
    const RowStrides& strides = ranges.strides;
    add({reinterpret_cast<const int32_t*>(ranges.data),
         {2 * strides.batch, 2 * strides.head, 2 * strides.row},
         1});
  }

  ATTENTILE_DEVICE Range<int> narrow(Range<int> keys, int count, int item, int head,
                                     int query) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int32_t* const ends = &tensors_[i].at(item, head, query);
      keys = keys.intersect({__ldg(ends), __ldg(ends + tensors_[i].column)});
    }
    return keys;
  }

  Strided<const int32_t> tensors_[3];
  int count_ = 0;
  int padding_count_ = 0;
  bool vary_by_head_ = false;
  bool vary_by_row_ = false;
};

struct Inputs {
  Geometry geometry;
  KeyRanges ranges;
  ScoreModifiers modifiers;
  Alarm alarm;
  VectorRows q, k, v;
  int sequences;
  ShortPlan plan;
  Divisor splits;
  Divisor head_groups;
  int group_heads;
  Divisor heads_per_key_head;
  Divisor heads_per_value_head;

  Inputs(const LaunchArguments& args, const ShortPlan& short_plan)
      : geometry(args.geometry()),
        ranges(geometry, args.items()),
        modifiers(args.modifiers()),
        alarm(args.alarm()),
        q(args.rows(args.data.q, args.problem.layouts.q, args.problem.key_features)),
        k(args.rows(args.data.k, args.problem.layouts.k, args.problem.key_features)),
        v(args.rows(args.data.v, args.problem.layouts.v, args.problem.value_features)),
        sequences(args.items()),
        plan(short_plan),
        splits(plan.splits),
        head_groups(plan.head_groups),
        group_heads(args.query_heads() / plan.head_groups),
        heads_per_key_head(static_cast<int>(args.query_heads() / args.problem.key_heads)),
        heads_per_value_head(static_cast<int>(args.query_heads() / args.problem.value_heads)) {}

  // Blocks that run at the same time take neighbouring heads, which often share lines of memory.
  ATTENTILE_DEVICE Task task() const {
    const auto [rest, split] = splits.divide(static_cast<int>(blockIdx.x));
    const auto [run, head_group] = head_groups.divide(rest);
    return {head_group, split, run};
  }

  ATTENTILE_DEVICE Sequence sequence(int item) const {
    const Range<int> queries = geometry.query_tokens(item);
    const Range<int> keys = geometry.key_tokens(item);
    Sequence own{item, queries.begin, keys.begin, queries.end - queries.begin,
                 keys.end - keys.begin};
    own.band = {-own.queries, own.keys};
    if (const Band& band = geometry.band; band.bounded()) {
      const int64_t position = geometry.offset_of(item);
      const auto near = [&](int64_t key) {
        return static_cast<int>(clamped<int64_t>(key, -own.queries, own.keys));
      };
      own.band = {near(position - band.left), near(position + band.right + 1)};
    }
    return own;
  }

  ATTENTILE_DEVICE Range<int> heads_of(const Task& own) const {
    return {own.head_group * group_heads, (own.head_group + 1) * group_heads};
  }

  ATTENTILE_DEVICE Range<int> queries_of(const Task& own, const Sequence& sequence) const {
    const int first = own.split * plan.split_tiles * kTile;
    return {first, smaller(first + plan.split_tiles * kTile, sequence.queries)};
  }

  // Within the sequence's keys, and {0, 0} if empty.
  template <ShortTier kTier>
  ATTENTILE_DEVICE Range<int> keys_of(const Sequence& sequence, int head, int query) const {
    Range<int> keys = sequence.band_of({query, query + 1});
    if constexpr (kTier >= masked)
      keys = ranges.narrow(keys, sequence.item, head, smaller(query, sequence.queries - 1));
    return keys.empty() || query >= sequence.queries ? Range<int>{} : keys;
  }

  // For a whole warp: whether the mask hides more of its queries' keys than their ranges do.
  template <ShortTier kTier>
  ATTENTILE_DEVICE bool needs_mask_bits(const Sequence& sequence, int head, int query) const {
    const auto& cells = geometry.mask.cells;
    if (kTier < masked || !cells.present()) return false;
    static_assert(Scan::kCell == kTile);
    const unsigned row = smaller(query, sequence.queries - 1);
    const int flags =
        cells.at(sequence.item, head, row / kTile, smaller(lane_index(), plan.key_tiles - 1));
    return __any_sync(kWholeWarp, flags & Scan::kMatters);
  }

  // For a whole warp: the keys that a block's queries may see. The others are never read.
  template <ShortTier kTier>
  ATTENTILE_DEVICE Range<int> keys_in_sight(const Task& own, const Sequence& sequence) const {
    const Range<int> queries = queries_of(own, sequence);
    const Range<int> keys = sequence.band_of(queries);
    if (kTier < masked) return keys;
    return ranges.without_padding(keys, sequence.item, heads_of(own), queries);
  }
};

// Calls run<Element, index in kShortKernels, tier>().
template <typename Run>
void with_short_kernel(ElementType type, const ShortPlan& plan, Run run) {
  with_kernel<kShortKernels.size() * kShortTiers>(
      type, plan.kernel * kShortTiers + static_cast<int>(plan.tier),
      [&]<typename Element, int kIndex>() {
        run.template operator()<Element, kIndex / kShortTiers, ShortTier{kIndex % kShortTiers}>();
      });
}

inline LaunchConfig launch_config(const ShortPlan& plan) {
  return {.blocks = plan.blocks(),
          .threads = plan.groups * kGroupThreads,
          .shared_bytes = static_cast<size_t>(plan.shared.bytes),
          .shared_limit = hopper_tiles::kHopperSharedBytes};
}

}  // namespace attentile::cuda::hopper::short_rows
