// The two products for a block of a few rows. Their vectors run along the features, and they read
// k and v in place, once, in whatever type those have.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/cpu/block.hpp"
#include "base/cpu/simd/product.hpp"
#include "base/cpu/simd/shuffle.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The sums that either product keeps in registers.
inline constexpr int kDecodeSums = kVectorBytes == 64 ? 16 : 8;

// Prefetches the rows of one step in order, at the pace at which the step before is read. Left to
// itself, the processor would start afresh at each page and each head, and stall meanwhile.
struct Lookahead {
  const std::byte* const* row;
  int64_t begin;
  int64_t end;
  int64_t at = begin;

  template <int64_t kBytes>
  ATTENTILE_INLINE void advance() {
    ATTENTILE_UNROLL
    for (int64_t line = 0; line < kBytes; line += kCacheLineBytes) {
      __builtin_prefetch(*row + at + line);
    }
    at += kBytes;
    if (at < end) return;
    ++row;
    at = begin;
  }
};

// RowList::kStep keys or fewer, of one group's head.
struct DecodeStep {
  const std::byte* const* rows;
  int64_t offset;
  int64_t first_key;
  int64_t keys;
  int64_t first_row;  // of the block

  template <typename Stored>
  const Stored* row(int64_t index) const {
    return static_cast<const Stored*>(static_cast<const void*>(rows[index] + offset));
  }
};

// One product over one tile.
struct DecodePass {
  const RowList& list;
  const RowList& next;
  int64_t groups;
  int64_t group_rows;
  int64_t features;
  bool fixed_steps;  // their size decides how values are summed, which batch_invariant must not see
  bool scattered;

  static DecodePass of(const Block& block, const RowList& list, const RowList& next,
                       int64_t features) {
    const int64_t groups = block.call().plan.folded_groups;
    const GivenLists* const lists = block.call().lists;
    return {list,
            next,
            groups,
            block.rows() / groups,
            features,
            block.call().problem.batch_invariant,
            lists != nullptr && lists->shape.block_keys == 1};
  }

  // Calls visit(step, lookahead). The groups take turns, so that heads that lie side by side are
  // read together.
  template <typename Visit>
  ATTENTILE_INLINE void for_each_step(const Visit& visit) const {
    const int64_t count = list.keys.size();
    const int64_t row_bytes = features * size_of(list.type);
    // Rows that hold every head lie far apart, and many of them would contend for one cache set.
    const bool interleaved = groups > 1 && list.head_bytes < kPageBytes;
    const int64_t step = interleaved || fixed_steps ? RowList::kStep / 2 : RowList::kStep;
    for (int64_t first = 0; first < count; first += step) {
      const std::byte* const* const rows = list.rows + first;
      const int64_t keys = smaller(step, count - first);
      const std::byte* const* const following = step_at(first + step);
      const std::byte* const* const later = step_at(first + 2 * step);
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t offset = group * list.head_bytes;
        const int64_t ahead = offset + list.head_bytes;
        if (!interleaved && !scattered) touch_pages(later, offset);
        visit(DecodeStep{rows, offset, list.keys.begin + first, keys, group * group_rows},
              group + 1 < groups ? Lookahead{rows, ahead, ahead + row_bytes}
                                 : Lookahead{following, 0, row_bytes});
      }
    }
  }

 private:
  static constexpr int64_t kPageBytes = 4096;

  // The step from an index of the list on, or past its end, one of the next list.
  const std::byte* const* step_at(int64_t index) const {
    const int64_t beyond = index - round_up(list.keys.size(), RowList::kStep);
    if (beyond < 0) return list.rows + index;
    return next.rows + (beyond < next.keys.size() ? beyond : 0);
  }

  // Translating an address takes longer than the lookahead allows for, so each page of memory is
  // asked for earlier still. Where every row has a page of its own, that costs more than it saves.
  static ATTENTILE_INLINE void touch_pages(const std::byte* const* rows, int64_t offset) {
    uintptr_t previous = 0;
    for (int64_t index = 0; index < RowList::kStep; ++index) {
      const uintptr_t page = reinterpret<uintptr_t>(rows[index] + offset) / kPageBytes;
      if (page != previous) prefetch<1>(rows[index] + offset);
      previous = page;
    }
  }
};

template <typename Real>
struct DecodeQueries {
  const Real* data;  // [row][feature], padded with zeros
  int64_t pitch;
  const Real* scales;  // at the first row of each group
};

// Rows that pad a group's are written too, and then overwritten by the next group's.
template <int kRows, typename Real, typename Stored>
[[gnu::noinline]] void score_step(DecodeStep step, Lookahead ahead, int64_t features,
                                  DecodeQueries<Real> queries, Strip<Real> scores) {
  constexpr int kKeys = smaller(kDecodeSums / kRows, 4);
  constexpr int kSums = round_up<int>(kKeys * kRows, kLanes<Real>);
  const Real* const first_query = queries.data + step.first_row * queries.pitch;
  const Real scale = queries.scales[step.first_row];
  for (int64_t first = 0; first < step.keys; first += kKeys) {
    Vector<Real> sums[kSums] = {};
    for (int64_t feature = 0; feature < features; feature += kLanes<Real>) {
      ahead.advance<kKeys * kLanes<Real> * sizeof(Stored)>();
      ATTENTILE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const Vector<Real> part = load_widened<Real>(step.row<Stored>(first + key) + feature);
        ATTENTILE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          Vector<Real>& sum = sums[key * kRows + row];
          sum = multiply_add(load(first_query + row * queries.pitch + feature), part, sum);
        }
      }
    }
    Real dots[kSums];
    ATTENTILE_UNROLL
    for (int at = 0; at < kSums; at += kLanes<Real>) {
      store(dots + at, sum_each<Real>(sums + at) * scale);
    }
    ATTENTILE_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      if (first + key >= step.keys) break;
      __builtin_memcpy(scores.at(step.first_key + first + key) + step.first_row, dots + key * kRows,
                       kRows * sizeof(Real));
    }
  }
}

// Leaves the lanes past the padded rows as they were.
template <typename Real>
void decode_scores(const DecodePass& pass, DecodeQueries<Real> queries, Strip<Real> scores) {
  with_key_type<Real>(pass.list.type, [&]<typename Stored>() {
    const int64_t rows = padded_decode_rows(pass.group_rows);
    auto* score = score_step<8, Real, Stored>;
    if (rows == 4) score = score_step<4, Real, Stored>;
    if (rows == 2) score = score_step<2, Real, Stored>;
    if (rows == 1) score = score_step<1, Real, Stored>;
    pass.for_each_step([&](const DecodeStep& step, const Lookahead& ahead) {
      for (int64_t row = 0; row < rows; row += 8) {
        score(step, ahead, pass.features,
              {queries.data + row * queries.pitch, queries.pitch, queries.scales},
              {scores.data + row, scores.pitch, scores.first_row, scores.keys});
      }
    });
  });
}

// A decoding block's rows of q or grad_out, for dot products with keys or values.
template <typename Real>
class DecodeFactor {
 public:
  // factor_of(row) is a power of two, or zero.
  template <typename FactorOf>
  void read(const Block& block, const TensorRows& tensor, int64_t features, Real* buffer,
            const FactorOf& factor_of) {
    block_ = &block;
    data_ = buffer;
    features_ = features;
    const int64_t group_rows = block.rows() / block.call().plan.folded_groups;
    for (int64_t row = 0; row < block.rows() - group_rows + padded_decode_rows(group_rows); ++row) {
      read_run(block.row_of(tensor, row), features, buffer + row * pitch());
      scale_row(buffer + row * pitch(), features, factor_of(row));
    }
  }

  // target[key][row] = scales[the first row of its group] * keys[key] . rows[row]
  void dot(const RowList& keys, const RowList& next, const Real* scales, Strip<Real> target) const {
    decode_scores<Real>(DecodePass::of(*block_, keys, next, features_), {data_, pitch(), scales},
                        target);
  }

  // The rows in the place of keys 0 and up.
  Tile tile() const { return Tile::in_buffer(data_, pitch(), 0); }

 private:
  int64_t pitch() const { return round_up(features_, kLanes<Real>); }

  const Block* block_ = nullptr;
  Real* data_ = nullptr;
  int64_t features_ = 0;
};

// Adds a step's weighted values to kVectors vectors of features of kRows rows.
template <int kRows, int kVectors, Gaps kGaps, typename Stored, typename Real>
ATTENTILE_INLINE void add_some_values(const DecodeStep& step, Lookahead& ahead, int64_t feature,
                                      Strip<Real> weights, AddTo<Real> sums) {
  Vector<Real> terms[kRows][kVectors] = {};
  const Real* weight = weights.at(step.first_key) + step.first_row;
  for (int64_t key = 0; key < step.keys; ++key, weight += weights.pitch) {
    ahead.advance<kVectors * kLanes<Real> * sizeof(Stored)>();
    ATTENTILE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vector<Real> part =
          load_widened<Real>(step.row<Stored>(key) + feature + vector * kLanes<Real>);
      ATTENTILE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        terms[row][vector] = add_term<kGaps>(splat(weight[row]), part, terms[row][vector]);
      }
    }
  }
  ATTENTILE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    Real* const target = sums.data + (step.first_row + row) * sums.pitch + feature;
    ATTENTILE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      Real* const at = target + vector * kLanes<Real>;
      store(at, load(at) + terms[row][vector]);
    }
  }
}

template <int kRows, Gaps kGaps, typename Real, typename Stored>
[[gnu::noinline]] void add_step_values(DecodeStep step, Lookahead ahead, int64_t features,
                                       Strip<Real> weights, AddTo<Real> sums) {
  constexpr int kVectors = kGaps == Gaps::none ? smaller(kDecodeSums / kRows, 4) : 1;
  int64_t feature = 0;
  for (; feature + kVectors * kLanes<Real> <= features; feature += kVectors * kLanes<Real>) {
    add_some_values<kRows, kVectors, kGaps, Stored>(step, ahead, feature, weights, sums);
  }
  for (; feature < features; feature += kLanes<Real>) {
    add_some_values<kRows, 1, kGaps, Stored>(step, ahead, feature, weights, sums);
  }
}

// sums[row][feature] += the weighted values.
template <Gaps kGaps, typename Real>
void add_decode_values(const DecodePass& pass, Strip<Real> weights, AddTo<Real> sums) {
  with_key_type<Real>(pass.list.type, [&]<typename Stored>() {
    pass.for_each_step([&](DecodeStep step, const Lookahead& ahead) {
      const int64_t end = step.first_row + pass.group_rows;
      const auto add_by = [&]<int kRows>() {
        for (; step.first_row + kRows <= end; step.first_row += kRows) {
          add_step_values<kRows, kGaps, Real, Stored>(step, ahead, pass.features, weights, sums);
        }
      };
      if constexpr (kGaps == Gaps::none) {
        add_by.template operator()<4>();
        add_by.template operator()<2>();
      }
      add_by.template operator()<1>();
    });
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
