// Joins the partial results of the tasks that blocks shared.
#pragma once

#include "attention/gpu/alarm.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/hopper/latent/task.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::hopper::latent {

inline constexpr int kWarps = 8;
inline constexpr int kHelpers = 2;  // blocks, for each of the first kernel's
inline constexpr int kColumns = LatentPlan::kValueFeatures;

// What one warp joins at a time: a row, or some of its columns. The more parts there are, the more
// lanes share them out and the fewer columns a warp takes, so that many loads are always in flight.
struct Strip {
  const Segment& segment;
  // The base-2 logarithm of the warps for one row, which is also that of the lanes for one column.
  int spread;
  int index;

  ATTENTILE_DEVICE int row() const { return index >> spread; }
  ATTENTILE_DEVICE Range<int> columns() const {
    const int first = (index & ((1 << spread) - 1)) * (kColumns >> spread);
    return {first, first + (kColumns >> spread)};
  }
};

// For one of `shares` blocks. The order of the sums depends only on the numbers of rows and parts.
template <typename Visit>
ATTENTILE_DEVICE void for_each_strip(const Segment& segment, int share, int shares, Visit visit) {
  const int parts = segment.parts.count;
  int spread = 0;
  while (2 << spread <= smaller(parts, kWarpThreads) &&
         segment.task.rows * (2 << spread) <= parts * kHelpers * kWarps) {
    ++spread;
  }
#pragma unroll 1
  for (int index = warp_index() * shares + share; index < segment.task.rows << spread;
       index += kWarps * shares) {
    visit(Strip{segment, spread, index});
  }
}

// The blocks that wrote a task's parts share out their joining.
template <typename Visit>
ATTENTILE_DEVICE void for_each_strip(const Report& report, Visit visit) {
#pragma unroll 1
  for (int split = 0; split < report.splits; ++split) {
    const Segment& segment = report.segments[split];
    for_each_strip(segment, segment.parts.own * kHelpers + blockIdx.x % kHelpers,
                   segment.parts.count * kHelpers, visit);
  }
}

// For a whole block: copies the report of the block that it helps into shared memory.
ATTENTILE_DEVICE void fetch_report(const auto& call, Report& report) {
  if (threadIdx.x < sizeof(Report) / sizeof(int)) {
    reinterpret_cast<int*>(&report)[threadIdx.x] =
        reinterpret_cast<const int*>(&report_of(call, blockIdx.x / kHelpers))[threadIdx.x];
  }
  __syncthreads();
}

template <typename Element, typename Call>
class Join {
 public:
  ATTENTILE_DEVICE Join(const Call& call, const Strip& strip)
      : call_(call),
        task_(strip.segment.task),
        parts_(strip.segment.parts),
        spread_(strip.spread),
        row_(strip.row()),
        first_column_(strip.columns().begin) {}

  // Returns false if a result that this thread wrote is not finite.
  ATTENTILE_DEVICE bool run() {
#pragma unroll 1
    for (int first = 0; first < parts_.count; first += kLaneParts << spread_)
      add_parts(first + (lane_index() >> (5 - spread_)));
#pragma unroll 1
    for (int bit = lanes(); bit < kWarpThreads; bit *= 2) {
      sum_ += __shfl_xor_sync(kWholeWarp, sum_, bit);
#pragma unroll
      for (float& value : values_) value += __shfl_xor_sync(kWholeWarp, value, bit);
    }
    return lane_index() >= lanes() || write();
  }

 private:
  static constexpr int kLaneParts = 4;  // whose loads are in flight together
  static constexpr int kVectors = kColumns / kWarpThreads / 4;

  ATTENTILE_DEVICE int lanes() const { return kWarpThreads >> spread_; }
  ATTENTILE_DEVICE int column_of(int vector) const {
    return first_column_ + 4 * (vector * lanes() + (lane_index() & (lanes() - 1)));
  }

  ATTENTILE_DEVICE float factor_of(float reference) const {
    return reference == -kInfinity ? 0 : fast_exp2((reference - reference_) * kLog2E);
  }

  // A part that saw no key holds zeros.
  ATTENTILE_DEVICE void add_parts(int first) {
    float2 totals[kLaneParts];
    float4 terms[kLaneParts][kVectors];
    const float before = reference_;
#pragma unroll
    for (int i = 0; i < kLaneParts; ++i) {
      const int part = first + (i << spread_);
      const float* const row = parts_.at(part, row_);
      const bool present = part < parts_.count;
      totals[i] =
          present ? *reinterpret_cast<const float2*>(row + kColumns) : float2{-kInfinity, 0};
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector)
        terms[i][vector] =
            present ? *reinterpret_cast<const float4*>(row + column_of(vector)) : float4{};
    }
#pragma unroll
    for (const float2& each : totals) reference_ = fmaxf(reference_, each.x);
    reference_ = warp_maximum(reference_);
    sum_ *= factor_of(before);
#pragma unroll
    for (float& value : values_) value *= factor_of(before);
#pragma unroll
    for (int i = 0; i < kLaneParts; ++i) {
      const float factor = factor_of(totals[i].x);
      sum_ = fmaf(totals[i].y, factor, sum_);
#pragma unroll
      for (int j = 0; j < 4 * kVectors; ++j)
        values_[j] = fmaf(reinterpret_cast<const float*>(terms[i])[j], factor, values_[j]);
    }
  }

  ATTENTILE_DEVICE bool write() const {
    const auto [head, query, token] = task_.place(call_, row_);
    const RowResult result = finish_row(call_.modifiers, task_.item, head, reference_,
                                        checked_sum(sum_, task_.keys_of(call_, row_)));
    if (column_of(0) == 0)
      call_.statistics.write(task_.item, head, token, result.reference, result.log_sum());
    Element* const out =
        static_cast<Element*>(call_.out.data) + call_.out.strides.offset(task_.item, head, token);
    FiniteCheck<Element> check;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const auto word = [&](int i) {
        return pack_pair<Element>(values_[4 * vector + i] * result.factor,
                                  values_[4 * vector + i + 1] * result.factor);
      };
      if (column_of(vector) >= call_.value_features) break;
      *reinterpret_cast<uint2*>(out + column_of(vector)) = {word(0), word(2)};
      check.add(word(0), word(2));
    }
    return !check.failed();
  }

  const Call& call_;
  const Task& task_;
  const Parts& parts_;
  int spread_;
  int row_;
  int first_column_;
  float reference_ = -kInfinity;
  float sum_ = 0;
  float values_[4 * kVectors] = {};
};

}  // namespace attentile::cuda::hopper::latent
