// Sends the latent kernel's results that came out not finite along the exact route.
#pragma once

#include "attention/gpu/exact/softmax.cuh"
#include "attention/hopper/latent/task.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper::latent {

// One row of a task, as exact/softmax.cuh wants it.
struct ExactQuery {
  const Parameters& call;
  const Task& task;
  int row;
  Task::Place place = task.place(call, row);

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return call.modifiers; }
  ATTENTILE_DEVICE Range<int> keys() const { return task.keys_of(call, row); }
  ATTENTILE_DEVICE int64_t position() const { return task.sequence.query_offset + place.query; }
  ATTENTILE_DEVICE float key_scale() const { return call.scales.k.at(task.group); }
  ATTENTILE_DEVICE float value_scale() const { return call.scales.v.at(task.group); }

  ATTENTILE_DEVICE exact::FeatureRow q() const {
    const int64_t bytes = call.q.strides.offset(task.item, place.head, place.token);
    return {const_cast<char*>(call.q.data) + bytes, 1, call.key_features, call.out.type};
  }
  ATTENTILE_DEVICE exact::FeatureRow key(int j) const { return cached(j, call.key_features); }
  ATTENTILE_DEVICE exact::FeatureRow value(int j) const { return cached(j, call.value_features); }
  ATTENTILE_DEVICE exact::FeatureRow out() const {
    const int64_t offset = call.out.offset(task.item, place.head, place.token);
    return {static_cast<uint16_t*>(call.out.data) + offset, 1, call.value_features, call.out.type};
  }

  ATTENTILE_DEVICE bool has_bad_statistics() const {
    const auto& [lse, row_stats] = call.statistics;
    if (row_stats.present()) return isnan(row_stats.at(task.item, place.head, place.token, 1));
    return lse.present() && isnan(lse.at(task.item, place.head, place.token));
  }

  static ATTENTILE_DEVICE bool masked(int) { return false; }
  static ATTENTILE_DEVICE float bias(int) { return 0; }
  static ATTENTILE_DEVICE float dropout_gain(int) { return 1; }
  ATTENTILE_DEVICE float sink() const { return sink_of(modifiers(), task.item, place.head); }
  ATTENTILE_DEVICE float slope() const {
    return modifiers().alibi_slopes.present() ? alibi_slope(modifiers(), task.item, place.head) : 0;
  }

 private:
  ATTENTILE_DEVICE exact::FeatureRow cached(int j, int features) const {
    const CacheSlot slot = call.cache.slot(task.item, j);
    const int64_t bytes = call.k.strides.offset(slot.outer, task.group, slot.row);
    const exact::FeatureRow found{const_cast<char*>(call.k.data) + bytes, 1, features,
                                  call.float8 ? ElementType::float8 : call.out.type};
    return found.only_if(!call.cache.paged() || call.cache.exists(slot.outer));
  }
};

// For a whole warp, which sees what was written of these columns and, with the first of them, of
// the row's statistics.
template <typename = MaySpill>
__device__ __attribute__((noinline)) void redo_columns(const Parameters& call, Task task, int row,
                                                       Range<int> columns) {
  const ExactQuery query{call, task, row};
  const bool spoiled = task.sequence.spoiled || isnan(query.key_scale() + query.value_scale());
  if (spoiled || exact::is_plainly_nan(query)) return;
  const exact::FeatureRow out = query.out();
  columns.end = smaller(columns.end, out.size);
#pragma unroll 1
  for (int first = columns.begin; first < columns.end; first += exact::ColumnSums::kWarpColumns) {
    const int own = first + lane_index() * exact::ColumnSums::kWidth;
    bool bad = false;
    for (int column = own; column < smaller(own + exact::ColumnSums::kWidth, columns.end); ++column)
      bad |= !isfinite(out[column]);
    if (!__any_sync(kWholeWarp, bad)) continue;
    const bool statistics = first == 0 && __any_sync(kWholeWarp, query.has_bad_statistics());
    exact::ColumnSums sums(own, columns.end);
    const exact::Softmax softmax = exact::attend(query, sums, statistics);
    sums.repair(out);
    if (statistics && lane_index() == 0) {
      call.statistics.write(task.item, query.place.head, query.place.token, softmax.reference,
                            softmax.log_sum());
    }
  }
}

}  // namespace attentile::cuda::hopper::latent
