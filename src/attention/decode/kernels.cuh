// The two kernels of decoding: one attends to a share of the keys in each block, and one joins the
// tasks that blocks shared, unless those were a cluster. See docs/internals/decode.md.
#pragma once

#include "attention/decode/exact.cuh"
#include "attention/decode/partial.cuh"
#include "attention/decode/schedule.cuh"
#include "attention/decode/warp_rows.cuh"
#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/ptx/cluster.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::decode {
namespace {  // each family compiles its own

// The pieces of a task that one thread joins. A piece is the columns of one Partial.
class Pieces {
 public:
  ATTENTILE_DEVICE static Pieces in_block(const DecodeTiles& tiles) {
    return {tiles, threadIdx.x, kThreads};
  }

  // The blocks take turns at eight pieces.
  ATTENTILE_DEVICE static Pieces in_cluster(const Parameters& call, const DecodeTiles& tiles,
                                            const Segment& segment) {
    constexpr unsigned kRun = 8;
    const unsigned first = (threadIdx.x / kRun * call.cluster + segment.units.begin) * kRun;
    return {tiles, first + threadIdx.x % kRun, static_cast<unsigned>(kThreads * call.cluster)};
  }

  ATTENTILE_DEVICE int row() const { return piece_ / row_pieces_; }
  ATTENTILE_DEVICE int column() const { return piece_ % row_pieces_ * Partial::kWidth; }
  ATTENTILE_DEVICE bool within(const Task& task) const { return piece_ < task.rows * row_pieces_; }
  ATTENTILE_DEVICE void advance() { piece_ += step_; }

 private:
  ATTENTILE_DEVICE Pieces(const DecodeTiles& tiles, unsigned first, unsigned step)
      : row_pieces_(tiles.columns / Partial::kWidth), piece_(first), step_(step) {}

  unsigned row_pieces_;
  unsigned piece_;
  unsigned step_;
};

// One block's pass over its part of one task.
template <typename Tier>
class SegmentPass {
  using Element = Tier::Element;

 public:
  ATTENTILE_DEVICE SegmentPass(const Parameters& call, const DecodeTiles& tiles,
                               const Segment& segment)
      : call_(call), tiles_(tiles), segment_(segment), task_(segment.task) {}

  // The first copies start before anything else is set up. Returns false if a result that this
  // thread wrote may not be finite.
  ATTENTILE_DEVICE bool run() {
    if (call_.cluster > 0 && call_.cache.paged()) prefetch_pages();
    const Range<int> keys = segment_.keys_among(keys_of_task(), tiles_);
    KeyLoader<Tier> loader(call_, tiles_, task_, keys);
#pragma unroll 1
    for (int stage = 0; stage < tiles_.stages; ++stage) {
      loader.start_tile(stage_data(stage));
      if (stage == 0 && !keys.empty()) load_queries();
      commit_copies();
    }
    WarpRows<Tier> rows(call_, tiles_, task_, segment_.sequence, warp_first_row());
    let_next_kernel_start();  // any sooner, and it would slow the start of the copies
    attend(rows, loader, keys);
    const bool spoiled = __syncthreads_or(segment_.sequence.spoiled() || loader.missed_a_page());
    rows.store(shared_partial(own_warp() * DecodeTiles::kWarpRows), spoiled);
    __syncthreads();
    join_warps();
    call_.cluster > 1 ? join_cluster() : __syncthreads();
    return finite_;
  }

 private:
  ATTENTILE_DEVICE int tile_rows() const { return tiles_.row_warps * DecodeTiles::kWarpRows; }
  // Shifting by this divides by the row warps, of which there are 1, 2 or 4.
  ATTENTILE_DEVICE int row_shift() const { return tiles_.row_warps >> 1; }
  ATTENTILE_DEVICE int warp_first_row() const {
    return own_warp() * DecodeTiles::kWarpRows & (tile_rows() - 1);
  }

  static ATTENTILE_DEVICE char* queries() { return &dynamic_shared_memory<char>(); }
  ATTENTILE_DEVICE char* stage_data(int stage) const {
    return queries() + tiles_.query_bytes() + stage * tiles_.stage_bytes();
  }
  ATTENTILE_DEVICE float* shared_partial(int row) const {
    return &dynamic_shared_memory<float>() + row * tiles_.partial_pitch();
  }

  // The page table then travels with the length, and not after it.
  ATTENTILE_DEVICE void prefetch_pages() const {
    constexpr int kSectorPages = 8;
    const CacheIndex& cache = call_.cache;
    const int page = threadIdx.x * kSectorPages;
    prefetch_line(
        cache.page_table + task_.item * cache.table_item_stride + page * cache.table_page_stride,
        page * cache.page_size < cache.capacity);
  }

  ATTENTILE_DEVICE Range<int> keys_of_task() const {
    const Sequence& sequence = segment_.sequence;
    if (call_.key_ranges.present()) [[unlikely]] {
      return warp_bounding_range(
          task_.keys_of(call_, sequence, lane_index())
              .bounding_range(task_.keys_of(call_, sequence, lane_index() + kWarpThreads)));
    }
    return sequence.band_of(task_.place(call_, 0).query, task_.place(call_, task_.rows - 1).query);
  }

  ATTENTILE_DEVICE void load_queries() const {
    const SharedRows target{queries(), tiles_.key_pitch, tile_rows()};
    const int row = own_warp() * target.of_each_warp() + lane_index();
    const auto [head, query] = task_.place(call_, row);
    const char* const address = call_.q.data + call_.q.strides.offset(task_.item, head, query);
    load_rows<Tier, 1>(target, row < task_.rows ? address : nullptr, 0, call_.q, call_.q.features,
                       copy_vector);
  }

  ATTENTILE_DEVICE void attend(WarpRows<Tier>& rows, KeyLoader<Tier>& loader, Range<int> keys) {
    // If each warp uses just the keys that it loads, it waits for the others only for the queries.
    const bool shares_keys = tiles_.row_warps > 1 || tiles_.keys < DecodeTiles::kMaxKeys;
    int stage = 0;
#pragma unroll 1
    for (int first_key = keys.begin; first_key < keys.end; first_key += tiles_.keys) {
      wait_for_oldest_stage();
      shares_keys || first_key == keys.begin ? __syncthreads() : __syncwarp();
      attend_tile(rows, first_key, stage_data(stage));
      shares_keys ? __syncthreads() : __syncwarp();
      loader.start_tile(stage_data(stage));
      commit_copies();
      stage = stage + 1 == tiles_.stages ? 0 : stage + 1;
    }
  }

  ATTENTILE_DEVICE void wait_for_oldest_stage() const {
    if (tiles_.stages == 3) return wait_for_copies<2>();
    if (tiles_.stages == 2) return wait_for_copies<1>();
    wait_for_copies<0>();
  }

  ATTENTILE_DEVICE void attend_tile(WarpRows<Tier>& rows, int first_key, const char* keys) const {
    const char* const values = keys + tiles_.keys * tiles_.key_pitch;
#pragma unroll 1
    for (int key = (own_warp() >> row_shift()) * DecodeTiles::kWarpKeys; key < tiles_.keys;
         key += DecodeTiles::kMaxKeys >> row_shift()) {
      rows.attend(first_key + key, queries() + warp_first_row() * tiles_.key_pitch,
                  keys + key * tiles_.key_pitch, values + key * tiles_.value_pitch);
    }
  }

  // In a cluster, a block's results replace its first warps'. Their totals go beside the warps',
  // which other threads still read.
  ATTENTILE_DEVICE int block_totals() const { return tiles_.columns + 2; }

  ATTENTILE_DEVICE void join_warps() {
#pragma unroll 1
    for (Pieces piece = Pieces::in_block(tiles_); piece.within(task_); piece.advance()) {
      const int row = piece.row();
      const int column = piece.column();
      Partial total;
      total.absorb<DecodeTiles::kWarps>(DecodeTiles::kWarps >> row_shift(), [&](int part) {
        return Partial::read(shared_partial(row + part * tile_rows()), tiles_.columns, column);
      });
      if (call_.cluster > 1) {
        total.write(shared_partial(row), block_totals(), column);
      } else if (!segment_.whole()) {
        total.write(partial_row(call_, tiles_, blockIdx.x, segment_.units.begin == 0, row),
                    tiles_.columns, column);
      } else {
        finite_ &= total.write_results<Element>(call_, task_, row, column);
      }
    }
  }

  ATTENTILE_DEVICE void join_cluster() {
    share_in_cluster();
#pragma unroll 1
    for (Pieces piece = Pieces::in_cluster(call_, tiles_, segment_); piece.within(task_);
         piece.advance()) {
      const int row = piece.row();
      const int column = piece.column();
      Partial total;
      total.absorb<DecodeTiles::kMaxCluster>(call_.cluster, [&](int block) {
        return Partial::read(in_block(shared_partial(row), block), block_totals(), column);
      });
      finite_ &= total.write_results<Element>(call_, task_, row, column);
    }
    wait_for_cluster();
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  const Segment& segment_;
  const Task& task_;
  bool finite_ = true;
};

// For a whole warp, after all its passes, so that this takes none of their registers.
__device__ __attribute__((noinline)) void redo_shares(const Parameters& call) {
  for (Schedule schedule(call, call.tiles); !schedule.done();) {
    const Segment segment = schedule.next();
    if (call.cluster <= 1 && !segment.whole()) continue;
#pragma unroll 1
    for (Pieces piece = call.cluster > 1 ? Pieces::in_cluster(call, call.tiles, segment)
                                         : Pieces::in_block(call.tiles);
         __any_sync(kWholeWarp, piece.within(segment.task)); piece.advance()) {
      redo_pieces(call, segment.task, piece.within(segment.task), piece.row(), piece.column());
    }
  }
}

// float32 has no register to spare, so another compiler may spill a few.
template <typename Tier, typename = SpillPolicy<std::is_same_v<typename Tier::Element, float>>>
__global__ void __launch_bounds__(kThreads, 2)
    attend_shares(const __grid_constant__ Parameters call) {
  const DecodeTiles tiles = Tier::tiles_of(call);
  wait_for_earlier_kernels();
  bool finite = true;
  for (Schedule schedule(call, tiles); !schedule.done();) {
    finite &= SegmentPass<Tier>(call, tiles, schedule.next()).run();
  }
  if (!__all_sync(kWholeWarp, finite)) [[unlikely]]
    redo_shares(call);
}

// The blocks that went on with a task share out its joining. Threads that would be idle form teams,
// so that the loads of many parts are in flight at once.
class JoinShare {
 public:
  static constexpr int kBatch = 2;

  ATTENTILE_DEVICE JoinShare(const Parameters& call, const Schedule& schedule,
                             const Segment& segment)
      : blocks(schedule.blocks_of(segment)), row_pieces_(call.tiles.columns / Partial::kWidth) {
    const int share = ceil_div(segment.task.rows * row_pieces_, blocks.size() - 1);
    pieces_.begin = (blockIdx.x - blocks.begin - 1) * share;
    pieces_.end = smaller(pieces_.begin + share, segment.task.rows * row_pieces_);
    while (team < kWarpThreads && team * kBatch < blocks.size() && 2 * team * share <= kThreads) {
      team *= 2;
    }
  }

  ATTENTILE_DEVICE int warp_pieces() const { return kWarpThreads / team; }
  ATTENTILE_DEVICE int member() const { return lane_index() / warp_pieces(); }

  // Calls visit(writer, row, column) in the whole warp. Each piece has one writer.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_piece(Visit visit) const {
#pragma unroll 1
    for (int first = pieces_.begin + own_warp() * warp_pieces(); first < pieces_.end;
         first += kThreads / team) {
      const int piece = first + lane_index() % warp_pieces();
      visit(piece < pieces_.end && member() == 0, smaller(piece, pieces_.end - 1) / row_pieces_,
            piece % row_pieces_ * Partial::kWidth);
    }
  }

  Range<int> blocks;
  int team = 1;

 private:
  int row_pieces_;
  Range<int> pieces_;
};

template <typename = MaySpill>
__device__ __attribute__((noinline)) void redo_joined(const Parameters& call) {
  Schedule schedule(call, call.tiles);
  const Segment segment = schedule.next();
  JoinShare(call, schedule, segment).for_each_piece([&](bool writer, int row, int column) {
    redo_pieces(call, segment.task, writer, row, column);
  });
}

// The grid is the first kernel's, and blocks find their shares while that still runs. For two of
// them to fit beside it they must keep to 64 registers, so the exact route spills.
template <typename Element, typename = MaySpill>
__global__ void __launch_bounds__(kThreads, 8)
    join_shares(const __grid_constant__ Parameters call) {
  // What follows in the stream relies on this kernel's ending after the first.
  if (blockIdx.x == 0) return wait_for_earlier_kernels();
  const DecodeTiles& tiles = call.tiles;
  Schedule schedule(call, tiles);
  if (schedule.done()) return;
  const Segment segment = schedule.next();
  if (segment.units.begin == 0) return;
  const JoinShare share(call, schedule, segment);
  const Range<int> blocks = share.blocks;

  bool finite = true;
  share.for_each_piece([&](bool writer, int row, int column) {
    constexpr int kBatch = JoinShare::kBatch;
    Partial total;
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int block = blocks.begin + share.member() * kBatch; block < blocks.end;
         block += share.team * kBatch) {
      total.absorb<kBatch>(blocks.end - block, [&](int part) {
        return Partial::read(
            partial_row(call, tiles, block + part, block + part == blocks.begin, row),
            tiles.columns, column);
      });
    }
    total.add_up(share.warp_pieces());
    if (writer) finite &= total.write_results<Element>(call, segment.task, row, column);
  });
  if (!__all_sync(kWholeWarp, finite)) [[unlikely]]
    redo_joined(call);
}

template <typename Tier>
void launch_tier(const Parameters& parameters, const GpuDecodePlan& plan, void* stream) {
  launch_kernel<attend_shares<Tier>>(
      {.blocks = plan.blocks,
       .threads = kThreads,
       .shared_bytes = static_cast<size_t>(plan.tiles.shared_bytes()),
       .shared_limit = static_cast<size_t>(plan.shared_limit),
       .cluster = larger(plan.cluster, 1),
       .early = plan.hopper},
      stream, parameters);
  if (plan.cluster > 0) return;
  launch_kernel<join_shares<typename Tier::Element>>(
      {.blocks = plan.blocks, .threads = kThreads, .early = plan.hopper}, stream, parameters);
}

}  // namespace
}  // namespace attentile::cuda::decode
