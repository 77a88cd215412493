// The kernel that follows a prefill kernel. It merges the parts of split tiles, and if the alarm
// was raised it sends the results that are not finite along the exact route.
#pragma once

#include "attention/gpu/alarm.cuh"
#include "attention/gpu/exact/softmax.cuh"
#include "attention/gpu/prefill/work.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::prefill {
namespace {  // each family compiles its own

constexpr int kThreads = 256;  // at least the rows of a tile

// One row of a tile, as exact/softmax.cuh wants it.
class ExactQuery {
 public:
  ATTENTILE_DEVICE ExactQuery(const Call& call, const Work& work, int row)
      : call_(call), work_(work), place_(work.place(call, row)) {}

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return call_.modifiers; }
  ATTENTILE_DEVICE int64_t position() const { return work_.position + place_.query; }
  ATTENTILE_DEVICE Range<int> keys() const {
    const Range<int64_t> seen =
        call_.band.keys_of(position(), call_.list.entries[work_.listed].keys);
    return {static_cast<int>(seen.begin), static_cast<int>(seen.end)};
  }

  ATTENTILE_DEVICE exact::FeatureRow q() const {
    return row_in(call_.q, work_.query_number(call_, place_), call_.type);
  }
  ATTENTILE_DEVICE exact::FeatureRow out() const {
    return {work_.result_row<uint16_t>(call_, place_), 1, call_.out.columns, call_.type};
  }
  ATTENTILE_DEVICE exact::FeatureRow key(int j) const {
    return cached_row(call_.k, work_.key_head, j);
  }
  ATTENTILE_DEVICE exact::FeatureRow value(int j) const {
    return cached_row(call_.v, work_.value_head, j);
  }
  ATTENTILE_DEVICE float key_scale() const { return call_.scales.k.at(work_.key_head); }
  ATTENTILE_DEVICE float value_scale() const { return work_.value_scale; }

  ATTENTILE_DEVICE bool masked(int) const { return false; }
  ATTENTILE_DEVICE float bias(int) const { return 0; }
  ATTENTILE_DEVICE float dropout_gain(int) const { return 1; }
  ATTENTILE_DEVICE float sink() const { return sink_of(modifiers(), work_.item, place_.head); }
  ATTENTILE_DEVICE float slope() const {
    return modifiers().alibi_slopes.present() ? alibi_slope(modifiers(), work_.item, place_.head)
                                              : 0;
  }

  ATTENTILE_DEVICE bool wants_lse() const { return call_.lse.present(); }
  ATTENTILE_DEVICE void save_lse(float lse) const {
    if (wants_lse()) call_.lse.at(work_.item, place_.head, work_.first_token + place_.query) = lse;
  }

 private:
  static ATTENTILE_DEVICE exact::FeatureRow row_in(const NumberedRows& source, uint32_t number,
                                                   ElementType type) {
    return {const_cast<char*>(source.at(number)), 1, source.features, type};
  }

  // The sequence is not spoiled, so its pages exist.
  ATTENTILE_DEVICE exact::FeatureRow cached_row(const NumberedRows& source, int head, int j) const {
    const auto [entry, row] = call_.page_size.divide(j);
    const int outer = call_.cache.paged() ? call_.cache.page(work_.item, entry) : work_.item;
    return row_in(source, source.number(outer, head, row),
                  call_.float8 ? ElementType::float8 : call_.type);
  }

  const Call& call_;
  const Work& work_;
  Work::Place place_;
};

// The work items of a split tile take turns at finishing its rows.
ATTENTILE_DEVICE int own_row(const Work& work, int turn) { return turn * work.parts + work.part; }

// Eight columns of a row.
template <typename Element>
ATTENTILE_DEVICE void merge_parts(const Call& call, const Work& work, int row, int vector) {
  using Elements = Vector<Element>;
  const int vectors = call.out.columns / Elements::kWidth;
  const int tile_rows = call.tiling.tile_rows.value();
  const int first_slot = (work.slot - work.part) * tile_rows + row;
  const PartStatistics* const statistics = call.part_statistics + first_slot;
  const auto* const results =
      static_cast<const Elements*>(call.part_results) + first_slot * vectors + vector;

  // The sums are always a weighted mean, so finite parts give a finite result. Others have raised
  // the alarm.
  constexpr int kBatch = 4;  // parts whose loads are in flight together
  float reference = -FLT_MAX;
  float total = 0;
  float sums[Elements::kWidth] = {};
#pragma unroll 1
  for (int first = 0; first < work.parts; first += kBatch) {
    PartStatistics parts[kBatch];
    Elements values[kBatch];
    float moved = reference;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = smaller(first + i, work.parts - 1);
      parts[i] = statistics[part * tile_rows];
      values[i] = results[part * tile_rows * vectors];
      if (first + i != part) parts[i].log_sum = -kInfinity;
      if (parts[i].log_sum != -kInfinity) moved = fmaxf(moved, parts[i].reference);
    }
    const float kept = total * __expf(reference - moved);
    float weights[kBatch];
    reference = moved;
    total = kept;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      weights[i] = __expf(parts[i].reference - reference + parts[i].log_sum);
      total += weights[i];
    }
    const float factor = total == 0 ? 0 : fast_reciprocal(total);
#pragma unroll
    for (int column = 0; column < Elements::kWidth; ++column) {
      sums[column] *= kept * factor;
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        sums[column] += static_cast<float>(values[i].elements[column]) * (weights[i] * factor);
    }
  }
  Elements merged;
#pragma unroll
  for (int i = 0; i < Elements::kWidth; ++i) merged.elements[i] = Element(sums[i]);
  reinterpret_cast<Elements*>(work.result_row<Element>(call, work.place(call, row)))[vector] =
      merged;
  if (vector == 0) ExactQuery(call, work, row).save_lse(reference + __logf(total));
}

// For a whole warp.
ATTENTILE_DEVICE void redo_row(const ExactQuery& query, bool spoiled) {
  const exact::FeatureRow out = query.out();
  if (spoiled) {
    for (int i = lane_index(); i < out.size; i += kWarpThreads) out.write(i, NAN);
    return query.save_lse(NAN);
  }
  exact::Softmax softmax;
  exact::compute_row(out, [&](exact::ColumnSums& sums) {
    softmax = exact::attend(query, sums, query.wants_lse());
  });
  query.save_lse(softmax.reference + softmax.log_sum());
}

template <typename = MaySpill>
__device__ __attribute__((noinline)) void redo_rows(const Call& call, const Work& work) {
  const bool spoiled = call.list.entries[work.listed].spoiled != 0;
  const auto row_of = [&](int lane) {
    return own_row(work, lane * (kThreads / kWarpThreads) + threadIdx.x / kWarpThreads);
  };
  const ExactQuery own(call, work, row_of(lane_index()));
  const bool bad = row_of(lane_index()) < work.rows &&
                   (spoiled || (!exact::is_plainly_nan(own) && !exact::is_finite(own.out())));
  for_each_lane_with(bad, [&](int lane) { redo_row({call, work, row_of(lane)}, spoiled); });
}

template <typename = MaySpill>
__global__ void __launch_bounds__(kThreads, PrefillPlan::kFinishingBlocksPerMultiprocessor)
    finish_prefill(const __grid_constant__ Call call) {
  Work& work = dynamic_shared_memory<Work>();
  let_next_kernel_start();
  // The list is older than the kernel before this one, so it can be read while that runs.
  const ListTotals& totals = *call.list.totals;
  const int slots = totals.slots;
  if (blockIdx.x > 0 && static_cast<int>(blockIdx.x) >= totals.works) return;
  // Unless there is an alarm, only the work items that have slots need anything.
  bool alarmed = false;
  bool waited = false;
#pragma unroll 1
  for (int index = blockIdx.x; !waited || index < (alarmed ? totals.works : slots);) {
    if (threadIdx.x < kWarpThreads && (waited || index < slots))
      work.describe(call, index, alarmed ? &ListedTiles::first_work : &ListedTiles::first_slot);
    if (!waited) {
      wait_for_earlier_kernels();
      waited = true;
      alarmed = is_raised(call.out.alarm);
      if (alarmed || index >= slots) continue;
    }
    index += gridDim.x;
    __syncthreads();
    const unsigned vectors = call.out.columns / 8;
#pragma unroll 1
    for (unsigned piece = threadIdx.x; work.parts > 1 && own_row(work, piece / vectors) < work.rows;
         piece += kThreads) {
      const int row = own_row(work, piece / vectors);
      call.type == ElementType::float16 ? merge_parts<Float16>(call, work, row, piece % vectors)
                                        : merge_parts<BFloat16>(call, work, row, piece % vectors);
    }
    __syncthreads();
    if (!alarmed) continue;
    redo_rows(call, work);
    __syncthreads();
  }
}

void finish(const Call& call, const PrefillPlan& plan, void* stream) {
  launch_kernel<finish_prefill<>, sizeof(Work)>(
      {.blocks = plan.finishing_blocks, .threads = kThreads, .early = plan.hopper}, stream, call);
}

}  // namespace
}  // namespace attentile::cuda::prefill
