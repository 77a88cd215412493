// Results over some of the keys: how they merge, and how they become the outputs.
#pragma once

#include "attention/decode/float8.cuh"
#include "attention/decode/task.cuh"
#include "attention/gpu/modifiers.cuh"

namespace attentile::cuda::decode {

// Writes the first `count` of four results, from `offset` on.
template <typename Element>
ATTENTILE_DEVICE void store_columns(const Parameters& call, int64_t offset, int count,
                                    const float (&values)[4]) {
  struct alignas(4 * sizeof(Element)) Elements {
    Element four[4];
  };
  const Elements rounded{
      {Element(values[0]), Element(values[1]), Element(values[2]), Element(values[3])}};
  auto* const out = static_cast<Element*>(call.out.data) + offset;
  if (call.out_in_vectors) [[likely]] {
    if (count > 0) *reinterpret_cast<Elements*>(out) = rounded;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) out[i * call.out.column] = rounded.four[i];
    }
  }
}

// Where a Partial lies in a task.
struct Piece {
  int row;
  int column;
};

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

  // The bits do not depend on which of the two is added to the other, and an empty one changes none
  // but the sign of a zero.
  ATTENTILE_DEVICE void add(const Partial& other) {
    const float largest = fmaxf(reference, other.reference);
    const float own_factor = factor_for(largest);
    const float other_factor = other.factor_for(largest);
    const auto mix = [&](float own, float others) {
      return __fadd_rn(__fmul_rn(own, own_factor), __fmul_rn(others, other_factor));
    };
    reference = largest;
    sum = mix(sum, other.sum);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) weighted[j] = mix(weighted[j], other.weighted[j]);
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

  // The same, with the bits of add() along a binary tree.
  ATTENTILE_DEVICE void add_up_as_tree(int step) {
#pragma unroll 1
    for (int bit = step; bit < kWarpThreads; bit *= 2) {
      const auto of_other = [&](float own) { return __shfl_xor_sync(kWholeWarp, own, bit); };
      add({of_other(reference),
           of_other(sum),
           {of_other(weighted[0]), of_other(weighted[1]), of_other(weighted[2]),
            of_other(weighted[3])}});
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

  // Returns false if any of them may not be finite. The Element is void if the cache is float8.
  template <typename Element>
  ATTENTILE_DEVICE bool write_results(const Parameters& call, const Task& task, int row,
                                      int column) const {
    const auto [head, query] = task.place(call, row);
    float total = sum;
    if (sum == 0 && !call.hides_within_ranges()) [[unlikely]]
      total = checked_sum(sum, task.keys_of(call, Sequence(call, task.item), row));
    const RowResult result = finish_row(call.modifiers, task.item, head, reference, total);
    const float value_scale = std::is_void_v<Element> ? value_scale_of(call, head) : 1;
    float values[kWidth];
    // Adding 0 clears the sign of a zero, which depends on how many empty parts there were.
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = fmaf(weighted[i], result.factor, 0) * value_scale;
    column += task.first_column;
    const auto store = [&]<typename Result>() {
      store_columns<Result>(call, call.out.offset(task.item, head, query, column),
                            call.v.features - column, values);
    };
    if constexpr (std::is_void_v<Element>) {
      with_number_type(call.out.type, store);
    } else {
      store.template operator()<Element>();
    }

    if (column == 0 && (call.statistics.lse.present() || call.statistics.row_stats.present()))
      call.statistics.write(task.item, head, query, result.reference, result.log_sum());
    return isfinite((weighted[0] + weighted[1]) + (weighted[2] + weighted[3]) + result.sum);
  }
};

ATTENTILE_DEVICE float* partial_row(const Parameters& call, const DecodeTiles& tiles, int block,
                                    int slot, int row) {
  return call.partials + ((block * call.slots + slot) * tiles.rows + row) * tiles.partial_pitch();
}

// Without chunks, a block has a slot for the task that it began, and one for the task that it went
// on with.
ATTENTILE_DEVICE int slot_of_share(bool began) { return began ? 1 : 0; }

}  // namespace attentile::cuda::decode
