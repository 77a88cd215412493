// The warps that fill the ring of halves. Each has its own rows of every tile, and a Source such as
// KeySource says where those lie.
#pragma once

#include "attention/hopper/latent/warp_rows.cuh"

namespace attentile::cuda::hopper::latent {

template <typename Element, typename Source, typename Call>
class Loader {
 public:
  ATTENTILE_DEVICE Loader(const Call& call, Block& block, int warp)
      : call_(call), block_(block), rows_(warp) {}

  ATTENTILE_DEVICE void run() {
    block_.follow_work([&](Work& work, uint32_t round) {
      Source source(call_, work, rows_.own_row());
      const int slot = acquire();
      rows_.start(query_address(work), call_.q.row_bytes, 0, block_.halves[slot]);
      publish_gathered(slot);
      // The rest can be loaded only once the scorer is idle, which with short lists happens often.
      if constexpr (Call::kListed)
        rows_.prefetch(query_address(work), call_.q.row_bytes, 2 * kHalfColumns);
      const int steps = warp_uniform(work.steps);
      evicts_first_ = warp_uniform(work.evicts_first);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, source.advance()) {
        if (source.is_missing()) work.spoiled = true;
        const auto add_queries = [&](int with_slot) {
          if (step == 0) start_rest_of_queries(work, round, with_slot);
        };
        if constexpr (Call::kListed) {
          gather_tile(source.address(), add_queries);
          if constexpr (Call::kOwnValues) gather_values(source.value_address());
        } else if (call_.plan.box_rows > 0 && __all_sync(kWholeWarp, source.suits_boxes())) {
          copy_tile(source.origin(), step, add_queries);
        } else {
          gather_tile(source.address(), add_queries);
        }
      }
    });
    wait_for_all_copies();
  }

 private:
  ATTENTILE_DEVICE int acquire() {
    const auto [slot, parity] = halves_.take();
    block_.empty[slot].wait(parity ^ 1);
    return slot;
  }

  ATTENTILE_DEVICE Barrier& landed(int slot) {
    return (call_.float8 ? block_.narrow : block_.full)[slot];
  }

  ATTENTILE_DEVICE void publish_gathered(int slot) {
    extend_until_copied(landed(slot));
    arrive_as_warp(landed(slot));
  }

  ATTENTILE_DEVICE const char* query_address(const Work& work) const {
    const Task& task = work.segment.task;
    const Task::Place place = task.place(call_, rows_.own_row());
    const char* const row =
        call_.q.data + call_.q.strides.offset(task.item, place.head, place.token);
    return rows_.own_row() < task.rows ? row : nullptr;
  }

  ATTENTILE_DEVICE void start_rest_of_queries(const Work& work, uint32_t round, int slot) {
    const char* const address = query_address(work);
    block_.queries_read.wait(round % 2 ^ 1);
    rows_.start(address, call_.q.row_bytes, 2 * kHalfColumns, block_.query_back, block_.query_tail);
    extend_until_copied(landed(slot));
  }

  // Float8 fills half of its slots, and the summers widen it.
  ATTENTILE_DEVICE void copy_tile(const BoxOrigin& origin, int step, auto add_queries) {
    const int panels = call_.float8 ? NarrowHalf::kPanels : Half::kPanels;
    const int front = acquire();
    copy_boxes(block_.halves[front].panels[0], origin, {0, panels}, front);
    publish_boxes(front, panels);
    Tail& tail = block_.tails[tiles_.take().slot];
    const int back = acquire();
    copy_boxes(tail.panels[0], origin, {2 * panels, 2 * panels + 1}, back, step);
    copy_boxes(block_.halves[back].panels[0], origin, {panels, 2 * panels}, back);
    add_queries(back);
    publish_boxes(back, panels + 1);
  }

  // This leaves zeros for the keys that are not wanted, where a box would bring in garbage. Memory
  // serves scattered rows faster if they are asked for whole, but float8 has no time to wait.
  ATTENTILE_DEVICE void gather_tile(const char* address, auto add_queries) {
    const int bytes = call_.k.row_bytes;
    const int tile = tiles_.take().slot;
    Tail& tail = block_.tails[tile];
    const int front = acquire();
    if constexpr (Call::kListed) rows_.mark(block_.seen[tile], address != nullptr);
    if (call_.float8) {
      rows_.start(address, bytes, 0, narrow_half(front));
      publish_gathered(front);
    }
    const int back = acquire();
    if (call_.float8) {
      rows_.start(address, bytes, kHalfColumns, narrow_half(back), tail);
      extend_until_copied(landed(back));
    } else {
      rows_.start(address, bytes, 0, block_.halves[front], block_.halves[back], tail);
      publish_gathered(front);  // which is waited for first
    }
    add_queries(back);
    arrive_as_warp(landed(back));
  }

  ATTENTILE_DEVICE void gather_values(const char* address) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int slot = acquire();
      rows_.start(address, call_.keys.v.row_bytes, half * 2 * kHalfColumns, block_.halves[slot]);
      publish_gathered(slot);
    }
  }

  ATTENTILE_DEVICE NarrowHalf& narrow_half(int slot) {
    return reinterpret_cast<NarrowHalf&>(block_.halves[slot]);
  }

  // The lane that has a box's first row copies it, for some of the rows' panels. In a cluster the
  // blocks take turns at the panels, and `turn` says which is first.
  ATTENTILE_DEVICE void copy_boxes(unsigned char* first, BoxOrigin origin, Range<int> panels,
                                   int slot, int turn = 0) {
    if (!rows_.has_own_row() || (rows_.own_row() & (call_.plan.box_rows - 1)) != 0) return;
    const int cluster = call_.plan.cluster;
#pragma unroll 1
    for (int i = (turn ^ blockIdx.x) & (cluster - 1); i < panels.size(); i += cluster) {
      origin.column = (panels.begin + i) * kPanelColumns;
      unsigned char* const target = first + (i * kRows + rows_.own_row()) * kPanelRowBytes;
      if (cluster > 1) {
        multicast_box(target, call_.key_map, origin, landed(slot), 0b11);
      } else {
        copy_box(target, call_.key_map, origin, landed(slot), CachePolicy(evicts_first_));
      }
    }
  }

  ATTENTILE_DEVICE void publish_boxes(int slot, int panels) {
    __syncwarp();
    if (lane_index() == 0)
      landed(slot).arrive_expecting(rows_.own_row() == 0 ? panels * sizeof(Tail) : 0);
  }

  const Call& call_;
  Block& block_;
  WarpRows rows_;
  Block::HalfCursor halves_;
  Block::TileCursor tiles_;
  bool evicts_first_ = false;
};

}  // namespace attentile::cuda::hopper::latent
