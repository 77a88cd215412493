// One block's pass over its part of one task, from the first copy to the results.
#pragma once

#include "attention/decode/chunks.cuh"
#include "attention/decode/pieces.cuh"
#include "attention/decode/warp_rows.cuh"
#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/ptx/cluster.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"

namespace attentile::cuda::decode {
namespace {  // each family compiles its own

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
        row_shift_(warp_uniform(DecodeTiles::row_shift_for(task_.rows))),
        stages_(call.tiles.stages[row_shift_]) {
    if (call.chunks.present() && segment.parts.size() > 1) [[unlikely]] {
      stages_ = smaller(stages_, tiles.stages_beside_partials(task_.rows));
      partials_offset_ = tiles.query_bytes(row_shift_) + stages_ * tiles.stage_bytes();
    }
    stages_ = warp_uniform(stages_);
    oldest_stage_ = stage_offset(0);
  }

  // The first copies start before anything else is set up. Returns false if a result that this
  // thread wrote may not be finite.
  ATTENTILE_DEVICE bool run() {
    if (call_.cluster > 0 && call_.cache.paged()) prefetch_pages();
    const Range<int> seen = keys_of_task();
    const Range<int> keys{first_key_of(segment_.parts.begin, seen),
                          first_key_of(segment_.parts.end, seen)};
    KeyLoader<Tier> loader(call_, tiles_, task_, keys);
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      loader.start_tile(stage_offset(stage));
      if (stage == 0 && !keys.empty()) load_queries();
      commit_copies();
    }
    const ProductScales<Tier> scales(call_, task_);
    WarpRows<Tier> rows(call_, tiles_, task_, segment_.sequence, warp_first_row(),
                        warp_first_column(), scales.logit_scale);
    const bool bad_inputs =
        segment_.sequence.spoiled() || (Tier::kFloat8 && has_bad_scale(call_, task_.first_head));
    let_next_kernel_start();  // any sooner, and it would slow the start of the copies
    if (!keys.empty()) wait_for_queries(scales.query_gain);
    int end_part = segment_.parts.end;
    Range<int> some = keys;
    if (call_.chunks.present()) [[unlikely]] {
      end_part = segment_.parts.begin + 1;
      some.end = first_key_of(end_part, seen);
    }
    while (true) {
      attend(rows, loader, some);
      const bool spoiled = __syncthreads_or(bad_inputs || loader.missed_a_page());
      rows.store(shared_partial((own_warp() >> key_shift()) * task_.rows + warp_first_row()),
                 spoiled);
      __syncthreads();
      if (!call_.chunks.present()) [[likely]] {
        join_warps();
        break;
      }
      join_warps_of_chunk(end_part - 1);
      if (warp_uniform(segment_.parts.end - end_part) == 0) break;
      rows.start_afresh();
      some = {some.end, first_key_of(++end_part, Tier::kFixed ? seen : keys_of_task())};
    }
    call_.cluster > 1 && segment_.completes() ? join_cluster() : __syncthreads();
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

  ATTENTILE_DEVICE int stage_offset(int stage) const {
    return tiles_.query_bytes(row_shift_) + stage * tiles_.stage_bytes();
  }
  ATTENTILE_DEVICE float* shared_partial(int row) const {
    return reinterpret_cast<float*>(shared_memory() + partials_offset_) +
           row * tiles_.partial_pitch();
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

  ATTENTILE_DEVICE int first_key_of(int part, Range<int> seen) const {
    return warp_uniform(segment_.first_key(part, seen, tiles_));
  }

  ATTENTILE_DEVICE void load_queries() const {
    const SharedRows target{0, tiles_.query_pitch, tile_rows()};
    const int row = target.row_to_look_up();
    const auto [head, query] = task_.place(call_, row);
    const RowAddresses addresses(call_.q.data + call_.q.strides.offset(task_.item, head, query),
                                 row < task_.rows);
    load_rows<Tier, Element, 1>(target, target.corner(), addresses, 0, call_.q, call_.q.features,
                                copy_vector);
  }

  ATTENTILE_DEVICE void wait_for_queries(float gain) const {
    wait_for_oldest_stage();
    __syncthreads();
    if constexpr (Tier::kFloat8 && !Tier::kFloat32) {
      adapt_queries(shared_memory(), tiles_.query_bytes(row_shift_), call_.out.type, gain);
      __syncthreads();
    }
  }

  ATTENTILE_DEVICE void attend(WarpRows<Tier>& rows, KeyLoader<Tier>& loader, Range<int> keys) {
    // If each warp uses just the keys that it loads, it never waits for the others.
    const bool shares_keys = key_shift() > 0 || tiles_.keys < DecodeTiles::kMaxKeys;
    const auto synchronise = [&] {
      __syncwarp();
      if (shares_keys) __syncthreads();
    };
    const int own_key = (warp_index() >> key_shift()) * DecodeTiles::kWarpKeys;
    const bool has_keys = tiles_.keys == DecodeTiles::kMaxKeys || own_key < tiles_.keys;
#pragma unroll 1
    for (int first_key = keys.begin; first_key < keys.end; first_key += tiles_.keys) {
      wait_for_oldest_stage();
      synchronise();
      if (has_keys) attend_tile(rows, first_key, own_key);
      synchronise();
      loader.start_tile(oldest_stage_);
      commit_copies();
      oldest_stage_ += tiles_.stage_bytes();
      if (oldest_stage_ == stage_offset(stages_)) oldest_stage_ = stage_offset(0);
    }
  }

  ATTENTILE_DEVICE void wait_for_oldest_stage() const {
    static_assert(DecodeTiles::kMaxStages == 3);
    wait_for_copies<2>();
    if (stages_ < 3) [[unlikely]]
      stages_ == 2 ? wait_for_copies<1>() : wait_for_copies<0>();
  }

  ATTENTILE_DEVICE void attend_tile(WarpRows<Tier>& rows, int first_key, int key) const {
    const bool apart = tiles_.value_pitch != 0;
    const int values = oldest_stage_ + (apart ? tiles_.keys * tiles_.key_pitch : 0);
    const int value_pitch = apart ? tiles_.value_pitch : tiles_.key_pitch;
#pragma unroll 1
    do {
      rows.attend(first_key + key, oldest_stage_ + key * tiles_.key_pitch,
                  values + key * value_pitch);
      key += DecodeTiles::kMaxKeys >> key_shift();
    } while (key < tiles_.keys);
  }

  // In a cluster, a block's results replace its first warps'. Their totals go beside the warps',
  // which other threads still read.
  ATTENTILE_DEVICE int block_totals() const { return tiles_.columns + 2; }

  ATTENTILE_DEVICE Partial sum_of_warps(Piece piece) const {
    Partial total;
    total.absorb<DecodeTiles::kWarps>(DecodeTiles::kWarps >> key_shift(), [&](int part) {
      return Partial::read(shared_partial(piece.row + part * task_.rows), tiles_.columns,
                           piece.column);
    });
    return total;
  }

  // The slot is for a sum that is not complete.
  ATTENTILE_DEVICE void hand_over(const Partial& total, Piece piece, bool complete, int slot) {
    const auto [row, column] = piece;
    if (!complete) {
      total.write(partial_row(call_, tiles_, blockIdx.x, slot, row), tiles_.columns, column);
    } else if (call_.cluster > 1) {
      total.write(shared_partial(row), block_totals(), column);
    } else {
      finite_ &= total.write_results<typename Tier::Result>(call_, task_, row, column);
    }
  }

  ATTENTILE_DEVICE void join_warps() {
    const int slot = slot_of_share(segment_.parts.begin == 0);
#pragma unroll 1
    for (Pieces each = Pieces::in_block(tiles_); each.within(task_); each.advance())
      hand_over(sum_of_warps(each.piece()), each.piece(), segment_.completes(), slot);
  }

  // The same for a chunk, which also joins the block's earlier ones.
  ATTENTILE_DEVICE void join_warps_of_chunk(int chunk) {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (Pieces each = Pieces::in_block(tiles_); each.within(task_);) {
      Pieces ahead = each;
      Piece pieces[kBatch];
      Partial totals[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, ahead.advance()) {
        pieces[i] = ahead.within(task_) ? ahead.piece() : each.piece();
        if (ahead.within(task_)) totals[i] = sum_of_warps(pieces[i]);
      }
      const Node node = add_chunk(call_, tiles_, segment_, chunk, pieces, totals);
#pragma unroll 1
      for (int i = 0; i < kBatch && each.within(task_); ++i, each.advance()) {
        hand_over(totals[0], each.piece(), chunk + 1 == segment_.completing_end, node.slot());
#pragma unroll
        for (int j = 1; j < kBatch; ++j) totals[j - 1] = totals[j];
      }
    }
  }

  ATTENTILE_DEVICE void join_cluster() {
    share_in_cluster();
#pragma unroll 1
    for (Pieces each = Pieces::in_cluster(call_, tiles_); each.within(task_); each.advance()) {
      const int row = each.piece().row;
      const int column = each.piece().column;
      const auto of_block = [&](int block) {
        return Partial::read(in_block(shared_partial(row), block), block_totals(), column);
      };
      Partial total;
      if (call_.chunks.present()) [[unlikely]] {
        total = sum_of_chunks<DecodeTiles::kMaxCluster>(0, call_.cluster, of_block);
      } else {
        total.absorb<DecodeTiles::kMaxCluster>(call_.cluster, of_block);
      }
      finite_ &= total.write_results<typename Tier::Result>(call_, task_, row, column);
    }
    wait_for_cluster();
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  const Segment& segment_;
  const Task& task_;
  int row_shift_;
  int stages_;
  int oldest_stage_;  // its offset
  int partials_offset_ = 0;
  bool finite_ = true;
};

}  // namespace
}  // namespace attentile::cuda::decode
