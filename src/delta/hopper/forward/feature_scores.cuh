// A chunk's scores under a decay for each feature: for j <= i, the sum over the features of
// x_i k_j times the decays of tokens j + 1 to i, where x is q or k.
//
// The pairs are split by level as in backward/block_decays.cuh. Each warp owns a block of 16
// tokens, and takes the features 16 at a time. The products are in TF32, which is accurate enough
// for the forward pass and needs no conversion.
#pragma once

#include "base/cuda/tile/numbers.cuh"
#include "delta/hopper/forward/weights.cuh"

namespace attentile::cuda::delta_kernels::forward {

using Block = Accumulator<kBlockSide>;

// The tensor cores cut the low bits off TF32 numbers. This factor undoes that on average, and is
// too small to change a number that has no such bits.
inline constexpr float kNudge = 1 + 0.72F / 2048;

// What the warps tell each other. Steps take turns with two of these, which saves a barrier.
struct FeatureExchange {
  float4 keys[kGroupWarps - 1][kThreadRows][kWarpThreads];  // decayed to their block's end
  float4 totals[kGroupWarps][4];                            // a block's decays, by lane % 4
};

// 16 features of a warp's tokens, times kNudge and the decays within a run of tokens. The runs grow
// from one token to the whole chunk.
struct DecayedBlock {
  Block queries_in;  // the decays from the run's start, up to and with their own
  Block keys_in;     // likewise
  Block keys_out;    // the decays after their own, to the run's end
};

// Reads the decays of this thread's two tokens, a step ahead of their use.
template <typename Element>
class FeatureDecays {
 public:
  ATTENTILE_DEVICE FeatureDecays(const Call& call, const RowSpan& rows, Place place)
      : wide_(call.feature_log_decay.type == ElementType::float32),
        features_(call.key_features - place.first_column()) {
    const Rows& logs = call.feature_log_decay;
    const int bytes = wide_ ? sizeof(float) : sizeof(Element);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      present_[r] = place.row(r) < rows.count;
      const int64_t row = logs.offset(rows.item, rows.head, rows.first + place.row(r));
      const std::byte* const first = static_cast<const std::byte*>(logs.data) + row * bytes;
      const int line = place.lane % 4 * 128;
      prefetch_line(first + line, present_[r] && line < call.key_features * bytes);
      // Eight bytes hold this lane's pair, and in 16 bits its neighbour's too.
      next_[r] = reinterpret_cast<const uint2*>(first) + place.lane % 4 / (wide_ ? 1 : 2);
    }
    start_reading();
  }

  // Returns the next 16 features' decays, given the log2 decays that all features share.
  ATTENTILE_DEVICE Block take(const RowNumbers& of_head) {
    Block block;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [first, second] = pairs_[i];
      const float2 logs = wide_ ? float2{__uint_as_float(first), __uint_as_float(second)}
                                : unpack_pair<Element>(lane_index() % 2 == 0 ? first : second);
      largest_ = fmaxf(largest_, fmaxf(logs.x, logs.y));
      block.values[2 * i] = fast_exp2(fmaf(logs.x, kLog2E, of_head[i % 2]));
      block.values[2 * i + 1] = fast_exp2(fmaf(logs.y, kLog2E, of_head[i % 2]));
    }
    start_reading();
    return block;
  }

  // A NaN needs no check, since it reaches the state.
  ATTENTILE_DEVICE bool valid() const { return largest_ <= 0; }

 private:
  ATTENTILE_DEVICE void start_reading() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool present = present_[i % 2] && i / 2 * 8 < features_;
      pairs_[i] = present ? __ldg(next_[i % 2]) : uint2{};
      next_[i % 2] += wide_ ? 4 : 2;
    }
    features_ -= kBlockSide;
  }

  bool wide_;
  bool present_[kThreadRows];
  int features_;
  const uint2* next_[kThreadRows];
  uint2 pairs_[4];
  float largest_ = 0;
};

// Each product has 8 tokens' queries above the same tokens' keys, so its first two values are
// scores of queries, and the others of keys.
class FeatureScores {
 public:
  // Adds the pairs within the warp's block, which becomes one run. Returns its decays.
  ATTENTILE_DEVICE float4 add_own(DecayedBlock& block, const Block& q, const Block& k, Block total,
                                  Place place) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      diagonal_[i / 2 % 2] += q.values[i] * k.values[i];
      block.keys_out.values[i] = k.values[i] * kNudge;
      block.keys_in.values[i] = block.keys_out.values[i] * total.values[i];
      block.queries_in.values[i] = q.values[i] * kNudge * total.values[i];
    }
#pragma unroll
    for (int level = 0; level < 3; ++level) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        add(within_[level][r], block, r, row_of(block.keys_out, r));
      const bool later = (place.lane & 4 << level) != 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float other = __shfl_xor_sync(kWholeWarp, total.values[i], 4 << level);
        join(block, i, later, other);
        total.values[i] *= other;
      }
    }
    add(across_, block, 1, row_of(block.keys_out, 0));
#pragma unroll
    for (int i = 0; i < 8; ++i) join(block, i, i / 2 % 2 == 1, total.values[i ^ 2]);
    return times(row_of(total, 0), row_of(total, 1));
  }

  static ATTENTILE_DEVICE void share(FeatureExchange& exchange, const DecayedBlock& block,
                                     float4 total, Place place) {
    if (place.warp < kGroupWarps - 1) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        exchange.keys[place.warp][r][place.lane] = row_of(block.keys_out, r);
    }
    if (place.lane < 4) exchange.totals[place.warp][place.lane] = total;
  }

  // Adds the pairs with earlier blocks, and makes the chunk one run. Warp 0 gets its decays.
  ATTENTILE_DEVICE void add_others(DecayedBlock& block, float4& total,
                                   const FeatureExchange& exchange, Place place) {
#pragma unroll
    for (int other = kGroupWarps - 1; other >= 0; --other) {
      if (other == place.warp) continue;
      const float4 four = exchange.totals[other][place.lane % 4];
      const float between[] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
      if (other < kGroupWarps - 1 && other < place.warp) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float4 keys = exchange.keys[other][half][place.lane];
#pragma unroll
          for (int r = 0; r < kThreadRows; ++r) add(earlier_[other][half][r], block, r, keys);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) join(block, i, true, between[i]);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) join(block, i, false, between[i]);
        total = times(total, four);
      }
    }
  }

  // Of the queries if `x` is 0, and of the keys if it is 1. Entries above the diagonal mean
  // nothing, and nor does the keys' diagonal.
  ATTENTILE_DEVICE Square scores(int x, Place place) const {
    const RowNumbers diagonal = {row_total(diagonal_[0]), row_total(diagonal_[1])};
    Square square;
    square.for_each([&](float& value, int r, int column) {
      const int i = 2 * x + column % 2;
      const int block = column / kBlockSide;
      const int half = column / 8 % 2;
      const int bits = place.lane / 4 ^ (place.first_column() + column % 2);
      float own = bits == 1 ? within_[0][r][i] : diagonal[r];
      own = bits >= 2 ? within_[1][r][i] : own;
      own = bits >= 4 ? within_[2][r][i] : own;
      own = r != half ? across_[i] : own;
      value = block < kGroupWarps - 1 && block < place.warp ? earlier_[block % 3][half][r][i] : own;
    });
    return square;
  }

 private:
  static ATTENTILE_DEVICE float4 row_of(const Block& block, int r) {
    return {block.at(r, 0), block.at(r, 1), block.at(r, 8), block.at(r, 9)};
  }

  static ATTENTILE_DEVICE float4 times(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
  }

  // Joins a value's run with the run beside it, whose decays are `other`.
  static ATTENTILE_DEVICE void join(DecayedBlock& block, int i, bool later, float other) {
    if (later) block.queries_in.values[i] *= other;
    if (later) block.keys_in.values[i] *= other;
    if (!later) block.keys_out.values[i] *= other;
  }

  // sums += the scores of this thread's r-th row of tokens with 8 earlier keys.
  static ATTENTILE_DEVICE void add(float* sums, const DecayedBlock& block, int r, float4 keys) {
    const float pairs[2][2] = {{keys.x, keys.y}, {keys.z, keys.w}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t a[4];
      uint32_t b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[2 * i] = __float_as_uint(block.queries_in.at(r, 8 * half + i));
        a[2 * i + 1] = __float_as_uint(block.keys_in.at(r, 8 * half + i));
        b[i] = __float_as_uint(pairs[half][i]);
      }
      multiply_add_tf32(sums, a, b);
    }
  }

  RowNumbers diagonal_ = {};
  float within_[3][kThreadRows][4] = {};  // by level
  float across_[4] = {};                  // the block's later half with its earlier half
  float earlier_[kGroupWarps - 1][2][kThreadRows][4] = {};  // by block and half of it
};

}  // namespace attentile::cuda::delta_kernels::forward
