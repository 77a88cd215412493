// Where the forward kernel's results go, and how they get there.
#pragma once

#include <cstdint>

#include "attention/gpu/global_rows.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/runtime/tensor_map.hpp"

namespace attentile::cuda::hopper {

struct ForwardResults : RowStatistics {
  CUtensorMap out_map;
  ResultRows out;

  explicit ForwardResults(const LaunchArguments& args)
      : RowStatistics(args.statistics()), out(args.out()) {
    out_map = encode_tensor_map(
        out.data, RowMap(args.items(), args.query_heads(), args.problem.queries, out.columns,
                         out.strides, size_of(args.problem.type()), hopper_tiles::kGroupRows));
  }

  // The four threads that share a pair of rows take one number each, and two of them an LSE.
  ATTENTILE_DEVICE void store_statistics(const RowSpan& rows, RowResult first,
                                         RowResult second) const {
    const int r = fresh_thread_index() % 2;
    const int row = thread_row(r);
    const int column = fresh_thread_index() / 2 % 2;
    const float reference = r == 0 ? first.reference : second.reference;
    const float log_sum = __logf(r == 0 ? first.sum : second.sum);
    if (row < rows.count && column == 0 && lse.present())
      lse.at(rows.item, rows.head, rows.first + row) = reference + log_sum;
    if (row < rows.count && row_stats.present()) {
      row_stats.at(rows.item, rows.head, rows.first + row, column) =
          column == 0 ? reference : log_sum;
    }
  }
};

// The row warp of a kernel with two slots for each warpgroup's queries. While one is in use, it
// stores the results that the group has left in the other, and then fills that with the next
// queries.
template <typename Shared>
ATTENTILE_DEVICE void exchange_rows(Shared& shared, const CUtensorMap& query_map,
                                    const ForwardResults& results) {
  for (uint32_t round = 0;; ++round) {
    const auto& work = shared.works[shared.work_ring.wait(round)];
    const bool more = work.steps > 0;
#pragma unroll 1
    for (int group = 0; more && lane_index() == 0 && group < Shared::kGroups; ++group) {
      auto& tile = shared.query_tile(round, group);
      tile.load(query_map, work.tokens_of(group),
                shared.row_rings[group].expect(round, sizeof(tile)));
    }
    __syncwarp();
    if (round == 0 && !more) return;
    if (round == 0) continue;
#pragma unroll 1
    for (int group = 0; group < Shared::kGroups; ++group) {
      shared.row_rings[group].acquire(round + 1);
      const RowSpan rows = shared.works[shared.work_ring.slot(round - 1)].tokens_of(group);
      const auto& tile = shared.result_tile(round - 1, group);
      // The rows after a tile that is not full belong to other work.
      if (rows.count < hopper_tiles::kGroupRows) {
        store_rows(results.out, rows, tile);
      } else if (lane_index() == 0) {
        tile.start_store(results.out_map, rows);
      }
    }
    wait_for_bulk_reads();
    __syncwarp();
    if (!more) return;
    shared.work_ring.release(round - 1);
  }
}

}  // namespace attentile::cuda::hopper
