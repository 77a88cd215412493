// The second kernel of decoding, which joins the results of the tasks that blocks shared.
#pragma once

#include "attention/decode/chunks.cuh"
#include "attention/decode/exact.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::decode {
namespace {  // each family compiles its own

// The blocks that went on with a task share out its joining. Threads that would be idle form teams,
// so that the loads of many parts are in flight at once.
class JoinShare {
 public:
  static constexpr int kBatch = 2;

  ATTENTILE_DEVICE JoinShare(const Parameters& call, const Runs& runs, const FirstTask& first)
      : blocks{runs.owner_of(first.first_unit),
               runs.owner_of(first.first_unit + first.cost.units() - 1) + 1},
        row_pieces_(call.tiles.columns / Partial::kWidth) {
    const int share = ceil_div(first.task.rows * row_pieces_, blocks.size() - 1);
    pieces_.begin = (blockIdx.x - blocks.begin - 1) * share;
    pieces_.end = smaller(pieces_.begin + share, first.task.rows * row_pieces_);
    const int largest =
        call.chunks.present() ? smaller(1 << first.cost.levels, kWarpThreads) : kWarpThreads;
    while (team < largest && team * kBatch < blocks.size() && 2 * team * share <= threads()) {
      team *= 2;
    }
  }

  static ATTENTILE_DEVICE int threads() { return blockDim.x; }
  ATTENTILE_DEVICE int warp_pieces() const { return kWarpThreads / team; }
  ATTENTILE_DEVICE int member() const { return lane_index() / warp_pieces(); }

  // Calls visit(writer, row, column) in the whole warp. Each piece has one writer.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_piece(Visit visit) const {
#pragma unroll 1
    for (int first = pieces_.begin + own_warp() * warp_pieces(); first < pieces_.end;
         first += threads() / team) {
      const int piece = first + lane_index() % warp_pieces();
      visit(piece < pieces_.end && member() == 0, smaller(piece, pieces_.end - 1) / row_pieces_,
            piece % row_pieces_ * Partial::kWidth);
    }
  }

  // This member's part of a piece, for a task without chunks.
  ATTENTILE_DEVICE Partial sum_of_blocks(const Parameters& call, int row, int column) const {
    Partial total;
#pragma unroll 1
    for (int block = blocks.begin + member() * kBatch; block < blocks.end; block += team * kBatch) {
      total.absorb<kBatch>(blocks.end - block, [&](int part) {
        const int slot = slot_of_share(block + part == blocks.begin);
        return Partial::read(partial_row(call, call.tiles, block + part, slot, row),
                             call.tiles.columns, column);
      });
    }
    return total;
  }

  Range<int> blocks;
  int team = 1;

 private:
  int row_pieces_;
  Range<int> pieces_;
};

template <typename = MaySpill>
__device__ __attribute__((noinline)) void redo_joined(const Parameters& call) {
  const Schedule schedule(call, call.tiles);
  const FirstTask first = schedule.first_task();
  JoinShare(call, schedule.runs(), first).for_each_piece([&](bool writer, int row, int column) {
    redo_pieces(call, first.task, writer, row, column);
  });
}

// The grid is the first kernel's, and blocks find their shares while that still runs. For two of
// them to fit beside it they must keep to 64 registers, so the exact route spills.
template <typename Result, typename = MaySpill>
__global__ void __launch_bounds__(DecodeTiles::kMaxJoinThreads, 2)
    join_shares(const __grid_constant__ Parameters call) {
  let_next_kernel_start();
  // What follows in the stream relies on this kernel's ending after the first.
  if (blockIdx.x == 0) return wait_for_earlier_kernels();
  const Schedule schedule(call, call.tiles);
  if (schedule.done()) return;
  const FirstTask first = schedule.first_task();
  if (!first.began_earlier) return;
  const JoinShare share(call, schedule.runs(), first);

  bool finite = true;
  if (call.chunks.present()) [[unlikely]] {
    if (!has_scattered_chunks(schedule.runs(), first)) return;
    const ScatteredNode own(call, schedule.runs(), first,
                            {first.cost.levels - (__ffs(share.team) - 1), share.member()});
    share.for_each_piece([&](bool writer, int row, int column) {
      wait_for_earlier_kernels();
      Partial total = own.sum(row, column);
      total.add_up_as_tree(share.warp_pieces());
      if (writer) finite &= total.write_results<Result>(call, first.task, row, column);
    });
  } else {
    share.for_each_piece([&](bool writer, int row, int column) {
      wait_for_earlier_kernels();
      Partial total = share.sum_of_blocks(call, row, column);
      total.add_up(share.warp_pieces());
      if (writer) finite &= total.write_results<Result>(call, first.task, row, column);
    });
  }
  if (!__all_sync(kWholeWarp, finite)) [[unlikely]]
    redo_joined(call);
}

}  // namespace
}  // namespace attentile::cuda::decode
