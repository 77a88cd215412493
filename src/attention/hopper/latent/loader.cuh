// The warps that fill the ring of halves. Each has its own rows of every tile, and a Source such as
// KeySource says where those lie.
#pragma once

#include "attention/hopper/latent/warp_rows.cuh"

namespace attentile::cuda::hopper::latent {

template <typename Element, typename Source>
class Loader {
 public:
  ATTENTILE_DEVICE Loader(const Parameters& call, Block& block, int warp)
      : call_(call), block_(block), rows_(warp) {}

  ATTENTILE_DEVICE void run() {
    block_.follow_work([&](Work& work, uint32_t round) {
      Source source(call_, work, rows_.own_row());
      const int slot = acquire();
      rows_.start<2>(query_address(work), call_.q.row_bytes, 0, block_.halves[slot]);
      publish_gathered((call_.float8 ? block_.narrow : block_.full)[slot]);
      call_.float8 ? load_narrow_keys(work, round, source) : load_keys(work, round, source);
    });
    wait_for_all_copies();
  }

 private:
  ATTENTILE_DEVICE int acquire() {
    const auto [slot, parity] = halves_.take();
    block_.empty[slot].wait(parity ^ 1);
    return slot;
  }

  static ATTENTILE_DEVICE void publish_gathered(Barrier& barrier) {
    extend_until_copied(barrier);
    arrive_as_warp(barrier);
  }

  ATTENTILE_DEVICE const char* query_address(const Work& work) const {
    const Task& task = work.segment.task;
    const Task::Place place = task.place(call_, rows_.own_row());
    const char* const row =
        call_.q.data + call_.q.strides.offset(task.item, place.head, place.token);
    return rows_.own_row() < task.rows ? row : nullptr;
  }

  ATTENTILE_DEVICE void start_rest_of_queries(const Work& work, uint32_t round) {
    const char* const address = query_address(work);
    block_.queries_read.wait(round % 2 ^ 1);
    rows_.start<2>(address, call_.q.row_bytes, kHalfColumns, block_.query_back, block_.query_tail);
  }

  // Gathering leaves zeros for the keys that are not wanted, where a box would bring in garbage. It
  // takes whole rows at once, which memory serves faster if they are scattered.
  ATTENTILE_DEVICE void load_keys(Work& work, uint32_t round, Source& source) {
    const int steps = warp_uniform(work.steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, source.advance()) {
      if (source.is_missing()) work.spoiled = true;
      const int tile = tiles_.take().slot;
      Tail& tail = block_.tails[tile];
      if (call_.plan.box_rows > 0 && __all_sync(kWholeWarp, source.suits_boxes())) {
        const BoxOrigin origin = source.origin();
        const int front = acquire();
        copy_boxes(block_.halves[front], origin, 0, front);
        publish_boxes(front, sizeof(Half));
        if (step == 0) start_rest_of_queries(work, round);
        const int back = acquire();
        copy_boxes(block_.halves[back], origin, kHalfColumns, back);
        copy_boxes(tail, origin, 2 * kHalfColumns, back, step);
        if (step == 0) extend_until_copied(block_.full[back]);
        publish_boxes(back, sizeof(Half) + sizeof(Tail));
      } else {
        const char* const address = source.address();
        const int front = acquire();
        if (step == 0) start_rest_of_queries(work, round);
        const int back = acquire();
        rows_.start<2>(address, call_.k.row_bytes, 0, block_.halves[front], block_.halves[back],
                       tail);
        publish_gathered(block_.full[front]);  // which is waited for first
        arrive_as_warp(block_.full[back]);
      }
    }
  }

  // The lane that has a box's first row copies it. In a cluster the blocks take turns at the
  // panels, and `turn` says which is first.
  template <typename Tile>
  ATTENTILE_DEVICE void copy_boxes(Tile& tile, BoxOrigin origin, int first_column, int slot,
                                   int turn = 0) {
    if (!rows_.has_own_row() || (rows_.own_row() & (call_.plan.box_rows - 1)) != 0) return;
    const int cluster = call_.plan.cluster;
#pragma unroll 1
    for (int panel = (turn ^ blockIdx.x) & (cluster - 1); panel < Tile::kPanels; panel += cluster) {
      origin.column = first_column + panel * kPanelColumns;
      unsigned char* const target = tile.panels[panel] + rows_.own_row() * kPanelRowBytes;
      if (cluster == 1) {
        copy_box(target, call_.key_map, origin, block_.full[slot]);
      } else {
        multicast_box(target, call_.key_map, origin, block_.full[slot], 0b11);
      }
    }
  }

  ATTENTILE_DEVICE void publish_boxes(int slot, uint32_t bytes) {
    __syncwarp();
    if (lane_index() == 0) block_.full[slot].arrive_expecting(rows_.own_row() == 0 ? bytes : 0);
  }

  // The summers widen them. Each half leaves as soon as it has a slot, to give them time for that.
  ATTENTILE_DEVICE void load_narrow_keys(Work& work, uint32_t round, Source& source) {
    const int steps = warp_uniform(work.steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, source.advance()) {
      if (source.is_missing()) work.spoiled = true;
      const char* const address = source.address();
      const int front = acquire();
      rows_.start<1>(address, call_.k.row_bytes, 0, block_.halves[front]);
      publish_gathered(block_.narrow[front]);
      if (step == 0) start_rest_of_queries(work, round);
      const int back = acquire();
      rows_.start<1>(address, call_.k.row_bytes, kHalfColumns, block_.halves[back],
                     block_.tails[tiles_.take().slot]);
      publish_gathered(block_.narrow[back]);
    }
  }

  const Parameters& call_;
  Block& block_;
  WarpRows rows_;
  Block::HalfCursor halves_;
  Block::TileCursor tiles_;
};

}  // namespace attentile::cuda::hopper::latent
