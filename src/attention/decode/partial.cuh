// Results over some of the keys: how they merge, and how they become the outputs.
#pragma once

#include "attention/decode/task.cuh"
#include "attention/gpu/modifiers.cuh"

namespace attentile::cuda::decode {

// Four columns of one row. Weights are relative to the reference. One that saw no key holds zeros.
struct Partial {
  static constexpr int kWidth = 4;

  float reference = -kInfinity;
  float sum = 0;
  float weighted[kWidth] = {};

  // A row in memory is its columns, and at `totals` the reference and the sum.
  static ATTENTILE_DEVICE Partial read(const float* row, int totals, int column) {
    const float2 both = *reinterpret_cast<const float2*>(row + totals);
    const float4 values = *reinterpret_cast<const float4*>(row + column);
    return {both.x, both.y, {values.x, values.y, values.z, values.w}};
  }

  ATTENTILE_DEVICE void write(float* row, int totals, int column) const {
    if (column == 0) *reinterpret_cast<float2*>(row + totals) = {reference, sum};
    *reinterpret_cast<float4*>(row + column) = {weighted[0], weighted[1], weighted[2], weighted[3]};
  }

  // Adds part(0), part(1) and so on, of which there are at most kMost. Their loads are all in
  // flight at once.
  template <int kMost, typename Part>
  ATTENTILE_DEVICE void absorb(int count, Part part) {
    Partial parts[kMost];
    float largest = reference;
#pragma unroll
    for (int i = 0; i < kMost; ++i) parts[i] = part(i < count ? i : 0);
#pragma unroll
    for (const Partial& each : parts) largest = fmaxf(largest, each.reference);
    move_to(largest);
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const float factor = i < count ? parts[i].factor_for(largest) : 0;
      sum = fmaf(parts[i].sum, factor, sum);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        weighted[j] = fmaf(parts[i].weighted[j], factor, weighted[j]);
      }
    }
  }

  // For the whole warp. Lanes that are a multiple of `step`, a power of two, apart add up what they
  // hold.
  ATTENTILE_DEVICE void add_up(int step) {
    float largest = reference;
#pragma unroll 1
    for (int bit = step; bit < kWarpThreads; bit *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, bit));
    }
    move_to(largest);
#pragma unroll 1
    for (int bit = step; bit < kWarpThreads; bit *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, bit);
#pragma unroll
      for (float& value : weighted) value += __shfl_xor_sync(kWholeWarp, value, bit);
    }
  }

  ATTENTILE_DEVICE float factor_for(float larger_reference) const {
    return reference == -kInfinity ? 0 : fast_exp2((reference - larger_reference) * kLog2E);
  }

  ATTENTILE_DEVICE void move_to(float larger_reference) {
    const float factor = factor_for(larger_reference);
    reference = larger_reference;
    sum *= factor;
#pragma unroll
    for (float& value : weighted) value *= factor;
  }

  // Returns false if any of them may not be finite.
  template <typename Element>
  ATTENTILE_DEVICE bool write_results(const Parameters& call, const Task& task, int row,
                                      int column) const {
    const auto [head, query] = task.place(call, row);
    float total = sum;
    if (sum == 0 && !call.hides_within_ranges()) [[unlikely]]
      total = checked_sum(sum, task.keys_of(call, Sequence(call, task.item), row));
    const RowResult result = finish_row(call.modifiers, task.item, head, reference, total);
    struct alignas(kWidth * sizeof(Element)) Elements {
      Element values[kWidth];
    } rounded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) rounded.values[i] = Element(weighted[i] * result.factor);
    column += task.first_column;
    auto* const out =
        static_cast<Element*>(call.out.data) + call.out.offset(task.item, head, query);
    if (call.out_in_vectors) [[likely]] {
      if (column < call.v.features) *reinterpret_cast<Elements*>(out + column) = rounded;
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (column + i < call.v.features) out[(column + i) * call.out.column] = rounded.values[i];
      }
    }

    if (column == 0 && (call.statistics.lse.present() || call.statistics.row_stats.present()))
      call.statistics.write(task.item, head, query, result.reference, result.log_sum());
    return isfinite((weighted[0] + weighted[1]) + (weighted[2] + weighted[3]) + result.sum);
  }
};

// A block's results for the task that it began, or else for the one that it went on with.
ATTENTILE_DEVICE float* partial_row(const Parameters& call, const DecodeTiles& tiles, int block,
                                    bool began, int row) {
  return call.partials + ((2 * block + (began ? 1 : 0)) * tiles.rows + row) * tiles.partial_pitch();
}

}  // namespace attentile::cuda::decode
