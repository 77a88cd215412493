// One block's pass over its part of one task, from the first copy to the results.
#pragma once

#include "attention/decode/chunks.cuh"
#include "attention/decode/warp_rows.cuh"
#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/ptx/cluster.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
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
    const unsigned first = (threadIdx.x / kRun * call.cluster + segment.parts.begin) * kRun;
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

template <typename Tier>
class SegmentPass {
  using Element = Tier::Element;

 public:
  ATTENTILE_DEVICE SegmentPass(const Parameters& call, const DecodeTiles& tiles,
                               const Segment& segment)
      : call_(call),
        tiles_(tiles),
        segment_(segment),
        task_(segment.task),
        row_shift_(DecodeTiles::row_shift_for(task_.rows)),
        stages_(call.tiles.stages[row_shift_]) {}

  // The first copies start before anything else is set up. Returns false if a result that this
  // thread wrote may not be finite.
  ATTENTILE_DEVICE bool run() {
    if (call_.cluster > 0 && call_.cache.paged()) prefetch_pages();
    const Range<int> keys = segment_.keys_among(keys_of_task(), tiles_);
    KeyLoader<Tier> loader(call_, tiles_, task_, keys);
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      loader.start_tile(stage_data(stage));
      if (stage == 0 && !keys.empty()) load_queries();
      commit_copies();
    }
    const ProductScales<Tier> scales(call_, task_);
    WarpRows<Tier> rows(call_, tiles_, task_, segment_.sequence, warp_first_row(),
                        warp_first_column(), scales.logit_scale);
    const bool bad_inputs =
        segment_.sequence.spoiled() || (Tier::kFloat8 && has_bad_scale(call_, task_.first_head));
    let_next_kernel_start();  // any sooner, and it would slow the start of the copies
    if (Tier::kFloat8 && !Tier::kFloat32 && !keys.empty()) {
      wait_for_oldest_stage();
      __syncthreads();
      adapt_queries(queries(), tiles_.query_bytes(row_shift_), call_.out.type, scales.query_gain);
    }
    attend(rows, loader, keys);
    const bool spoiled = __syncthreads_or(bad_inputs || loader.missed_a_page());
    rows.store(shared_partial((own_warp() >> key_shift()) * tile_rows() + warp_first_row()),
               spoiled);
    __syncthreads();
    join_warps();
    call_.cluster > 1 ? join_cluster() : __syncthreads();
    return finite_;
  }

 private:
  ATTENTILE_DEVICE int tile_rows() const { return DecodeTiles::kWarpRows << row_shift_; }
  // The base-2 logarithm of the warps that take the same keys.
  ATTENTILE_DEVICE int key_shift() const { return row_shift_ + tiles_.column_shift; }
  ATTENTILE_DEVICE int warp_first_column() const {
    return (own_warp() >> row_shift_ & ((1 << tiles_.column_shift) - 1)) * tiles_.warp_columns;
  }
  ATTENTILE_DEVICE int warp_first_row() const {
    return own_warp() * DecodeTiles::kWarpRows & (tile_rows() - 1);
  }

  static ATTENTILE_DEVICE char* queries() { return &dynamic_shared_memory<char>(); }
  ATTENTILE_DEVICE char* stage_data(int stage) const {
    return queries() + tiles_.query_bytes(row_shift_) + stage * tiles_.stage_bytes();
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
    const SharedRows target{queries(), tiles_.query_pitch, tile_rows()};
    const int row = own_warp() * target.of_each_warp() + lane_index();
    const auto [head, query] = task_.place(call_, row);
    const char* const address = call_.q.data + call_.q.strides.offset(task_.item, head, query);
    load_rows<Tier, Element, 1>(target, row < task_.rows ? address : nullptr, 0, call_.q,
                                call_.q.features, copy_vector);
  }

  ATTENTILE_DEVICE void attend(WarpRows<Tier>& rows, KeyLoader<Tier>& loader, Range<int> keys) {
    // If each warp uses just the keys that it loads, it waits for the others only for the queries.
    const bool shares_keys = key_shift() > 0 || tiles_.keys < DecodeTiles::kMaxKeys;
    int stage = 0;
#pragma unroll 1
    for (int first_key = keys.begin; first_key < keys.end; first_key += tiles_.keys) {
      wait_for_oldest_stage();
      shares_keys || first_key == keys.begin ? __syncthreads() : __syncwarp();
      attend_tile(rows, first_key, stage_data(stage));
      shares_keys ? __syncthreads() : __syncwarp();
      loader.start_tile(stage_data(stage));
      commit_copies();
      stage = stage + 1 == stages_ ? 0 : stage + 1;
    }
  }

  template <int kStages = Tier::kMostStages>
  ATTENTILE_DEVICE void wait_for_oldest_stage() const {
    if constexpr (kStages > 1) {
      if (stages_ < kStages) return wait_for_oldest_stage<kStages - 1>();
    }
    wait_for_copies<kStages - 1>();
  }

  ATTENTILE_DEVICE void attend_tile(WarpRows<Tier>& rows, int first_key, const char* keys) const {
    const bool apart = tiles_.value_pitch != 0;
    const char* const values = apart ? keys + tiles_.keys * tiles_.key_pitch : keys;
    const int value_pitch = apart ? tiles_.value_pitch : tiles_.key_pitch;
#pragma unroll 1
    for (int key = (own_warp() >> key_shift()) * DecodeTiles::kWarpKeys; key < tiles_.keys;
         key += DecodeTiles::kMaxKeys >> key_shift()) {
      rows.attend(first_key + key, queries() + warp_first_row() * tiles_.query_pitch,
                  keys + key * tiles_.key_pitch, values + key * value_pitch);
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
      total.absorb<DecodeTiles::kWarps>(DecodeTiles::kWarps >> key_shift(), [&](int part) {
        return Partial::read(shared_partial(row + part * tile_rows()), tiles_.columns, column);
      });
      if (call_.cluster > 1) {
        total.write(shared_partial(row), block_totals(), column);
        continue;
      }
      if (call_.chunks.present()) {
        add_chunk(call_, tiles_, segment_, row, column, total);
      } else if (!segment_.completes_task()) {
        const int slot = slot_of_share(segment_.parts.begin == 0);
        total.write(partial_row(call_, tiles_, blockIdx.x, slot, row), tiles_.columns, column);
      }
      if (segment_.completes_task()) finite_ &= total.write_results(call_, task_, row, column);
    }
  }

  ATTENTILE_DEVICE void join_cluster() {
    share_in_cluster();
#pragma unroll 1
    for (Pieces piece = Pieces::in_cluster(call_, tiles_, segment_); piece.within(task_);
         piece.advance()) {
      const int row = piece.row();
      const int column = piece.column();
      const Partial total =
          sum_of_chunks<DecodeTiles::kMaxCluster>(0, call_.cluster, [&](int block) {
            return Partial::read(in_block(shared_partial(row), block), block_totals(), column);
          });
      finite_ &= total.write_results(call_, task_, row, column);
    }
    wait_for_cluster();
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  const Segment& segment_;
  const Task& task_;
  int row_shift_;
  int stages_;
  bool finite_ = true;
};

}  // namespace
}  // namespace attentile::cuda::decode
