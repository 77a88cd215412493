// A chunk's scores under a decay for each feature: for j <= i, the sum over the features of
// x_i k_j times the decays of tokens j + 1 to i, where x is q or k.
//
// Each warp of a warpgroup owns a block of 16 tokens, and takes the features 16 at a time.
// block_decays.cuh explains the pairs within a block. A pair of two blocks is split at the end of
// the earlier one.
#pragma once

#include "base/cuda/tile/numbers.cuh"
#include "delta/gpu/call.hpp"
#include "delta/hopper/backward/block_decays.cuh"

namespace attentile::cuda::delta_kernels::backward {

// What the warps tell each other. Steps take turns with two of these, which saves a barrier.
struct FeatureScratch {
  struct Turn {
    uint4 keys[kGroupWarps - 1][2][kWarpThreads];  // decayed to their block's end, by half
    float4 totals[kGroupWarps][4];                 // a block's decays, by lane % 4
  } turns[2];
};

// 16 features of a warp's tokens.
struct DecayedBlock {
  Block queries_in;  // times the decays from the chunk's start, up to and with their own
  Block keys_in;     // likewise
  Block keys_out;    // times the decays after their own, to the chunk's end
  Block total;       // the whole chunk's decays, which are the same in every row
};

// Entries above the diagonal are finite but meaningless, and so is the diagonal of `keys`.
struct FeatureScores {
  Accumulator<64> queries;
  Accumulator<64> keys;
  bool invalid = false;  // this thread read a log decay that is above 0 or NaN
};

// Reads the decays of this thread's two rows, a step ahead of their use.
template <typename Element>
class RowDecays {
 public:
  ATTENTILE_DEVICE RowDecays(const Call& call, const RowSpan& rows)
      : logs_(call.feature_log_decay), features_(call.key_features) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int token = rows.first + thread_row(r);
      present_[r] = thread_row(r) < rows.count;
      offsets_[r] = logs_.offset(rows.item, rows.head, token);
      const Numbers& of_head = call.log_decay;
      head_logs_[r] = present_[r] && of_head.present()
                          ? read_number(of_head, of_head.offset(rows.item, rows.head, token))
                          : 0;
    }
  }

  ATTENTILE_DEVICE void start_reading(int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int feature = step * 16 + i / 2 * 8 + thread_first_column();
      const int64_t offset = offsets_[i % 2] + feature;
      const bool present = present_[i % 2] && feature < features_;
      pairs_[i] = {};
      if (present && is_wide()) pairs_[i] = *static_cast<const uint2*>(at<float>(offset));
      if (present && !is_wide()) pairs_[i].x = *static_cast<const uint32_t*>(at<Element>(offset));
    }
  }

  ATTENTILE_DEVICE Block decays(bool& invalid) const {
    Block block;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 logs = is_wide()
                              ? float2{__uint_as_float(pairs_[i].x), __uint_as_float(pairs_[i].y)}
                              : unpack_pair<Element>(pairs_[i].x);
      const float of_head = head_logs_[i % 2];
      invalid |= !(logs.x <= 0 && logs.y <= 0 && of_head <= 0);
      block.values[2 * i] = fast_exp2((logs.x + of_head) * kLog2E);
      block.values[2 * i + 1] = fast_exp2((logs.y + of_head) * kLog2E);
    }
    return block;
  }

 private:
  ATTENTILE_DEVICE bool is_wide() const { return logs_.type == ElementType::float32; }
  template <typename Number>
  ATTENTILE_DEVICE const void* at(int64_t offset) const {
    return static_cast<const Number*>(logs_.data) + offset;
  }

  const Rows& logs_;
  int features_;
  bool present_[kThreadRows];
  int64_t offsets_[kThreadRows];
  float head_logs_[kThreadRows];
  uint2 pairs_[4];
};

// The scores of pairs within the warp's own block. Each product has a run of 8 queries above the
// same 8 keys, so its first two values are the queries' scores, and the others the keys'.
class OwnBlockScores {
 public:
  // Leaves `decays` with one run of the whole block.
  ATTENTILE_DEVICE void add(const Block& q, const Block& k, BlockDecays<true>& decays) {
#pragma unroll
    for (int i = 0; i < 8; ++i) diagonal_[i / 2 % 2] += q.values[i] * k.values[i];
    for_each_level([&]<int kLevel>() {
      Block scaled;
#pragma unroll
      for (int i = 0; i < 8; ++i) scaled.values[i] = k.values[i] * decays.factor<kLevel>(i);
      const SplitBlock queries(q * decays.from_start);
      const SplitBlock keys(scaled);
      if constexpr (kLevel == 3) {
        add_row_products(across_, queries.quarters[1], keys.quarters[1], keys.quarters[0]);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          add_row_products(within_[kLevel][half], queries.quarters[half], keys.quarters[half],
                           keys.quarters[half]);
        }
      }
      decays.join<kLevel>();
    });
  }

  // Of the queries if `x` is 0, and of the keys if it is 1.
  ATTENTILE_DEVICE Block scores(int x) const {
    const float diagonal[] = {row_total(diagonal_[0]), row_total(diagonal_[1])};
    Block block;
    block.for_each([&](float& value, int r, int column) {
      const int i = 2 * x + column % 2;
      const int bits = lane_index() / 4 ^ (thread_first_column() + column % 2);
      value = r != column / 8 ? across_[i]
              : bits >= 4     ? within_[2][r][i]
              : bits >= 2     ? within_[1][r][i]
              : bits == 1     ? within_[0][r][i]
                              : diagonal[r];
    });
    return block;
  }

 private:
  float diagonal_[kThreadRows] = {};
  float within_[3][2][4] = {};  // by level and half of the block
  float across_[4] = {};
};

// For a warpgroup, which meet() is a barrier of. `q` and `k` are the addresses of SharedTiles of 64
// rows, of which those past rows.count may hold anything, and `rows` names a value head. After each
// step it calls use(step, DecayedBlock), which may overwrite that block of the tiles.
template <typename Element, typename Meet, typename Use>
ATTENTILE_DEVICE FeatureScores feature_scores(const Call& call, const RowSpan& rows, uint32_t q,
                                              uint32_t k, int steps, FeatureScratch& scratch,
                                              Meet meet, Use use) {
  const int warp = warp_index() % kGroupWarps;
  const int lane = lane_index();
  const bool present[] = {thread_row(0) < rows.count, thread_row(1) < rows.count};
  const auto load = [&](uint32_t tile, int step) {
    uint32_t words[4];
    load_matrices(words, tile + swizzled_offset(64, warp * 16 + lane % 16, 2 * step + lane / 16));
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = present[i % 2] ? words[i] : 0;
    return unpack_block<Element>(words);
  };

  FeatureScores result;
  result.queries.clear();
  result.keys.clear();
  OwnBlockScores own;
  RowDecays<Element> reader(call, rows);
  reader.start_reading(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    BlockDecays<true> decays(reader.decays(result.invalid));
    reader.start_reading(step + 1);
    const Block queries = load(q, step);
    const Block keys = load(k, step);
    own.add(queries, keys, decays);
    DecayedBlock block{queries * decays.from_start, keys * decays.from_start, keys * decays.to_end,
                       decays.total};

    FeatureScratch::Turn& turn = scratch.turns[step % 2];
    if (warp < kGroupWarps - 1) {
      const SplitBlock split(block.keys_out);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto& [left, right] = split.quarters[half];
        turn.keys[warp][half][lane] = {left.high, right.high, left.low, right.low};
      }
    }
    const float* const total = decays.total.values;
    if (lane < 4) turn.totals[warp][lane] = {total[0], total[1], total[4], total[5]};
    meet();

#pragma unroll
    for (int other = kGroupWarps - 1; other >= 0; --other) {
      if (other == warp) continue;
      const float4 four = turn.totals[other][lane % 4];
      const Block between{{four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w}};
      block.total = block.total * between;
      if (other == kGroupWarps - 1 || other > warp) {
        block.keys_out = block.keys_out * between;
        continue;
      }
      SplitBlock earlier;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 words = turn.keys[other][half][lane];
        earlier.quarters[half][0] = {words.x, words.z};
        earlier.quarters[half][1] = {words.y, words.w};
      }
      add_row_products(result.queries.values + 8 * other, SplitBlock(block.queries_in), earlier);
      add_row_products(result.keys.values + 8 * other, SplitBlock(block.keys_in), earlier);
      block.queries_in = block.queries_in * between;
      block.keys_in = block.keys_in * between;
    }
    use(step, block);
  }

  const Block own_queries = own.scores(0);
  const Block own_keys = own.scores(1);
#pragma unroll
  for (int i = 0; i < Accumulator<64>::kValues; ++i) {
    if (i / 8 != warp) continue;
    result.queries.values[i] = own_queries.values[i % 8];
    result.keys.values[i] = own_keys.values[i % 8];
  }
  return result;
}

}  // namespace attentile::cuda::delta_kernels::backward
