// Sparse scores on the tensor cores. A block keeps a tile of queries while the keys pass by, and
// reduces each row of scores to words of hits. Counting and writing are the same code, so they
// agree on every score. Each GPU family compiles it with its own products.
#pragma once

#include "base/cuda/ptx/opaque.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/tile_product.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "base/small_scale.hpp"
#include "scores/gpu/features.cuh"
#include "scores/gpu/hits.cuh"

namespace attentile::cuda::scores_kernels {
namespace {

using scores::Problem;

constexpr int kWarps = kGroupWarps;
constexpr int kThreads = kGroupThreads;

// One tile of queries, and the keys that it sees.
struct Job {
  TileRows q;
  TileRows k;
  int64_t first_row;  // counted across the items
  int64_t work;       // its number
  int64_t q_offset;   // of the matrices in the caller's tensors
  int64_t k_offset;

  ATTENTILE_DEVICE TileRows keys_from(int key) const { return {k.source, key, {0, k.wanted.end}}; }
};

template <typename Element>
struct Tiles {
  static constexpr int kQueries =
      scores::gpu_tile_queries(kIsSplit<Element> ? ElementType::float32 : ElementType::float16);
  using Grid = WarpGrid<kQueries, kKeys, kWarps, kQueries / kWarps / kSlabRows>;

  OperandTile<Element, kKeys, kPanelColumns> k[2];
  SharedScores<Grid::kSlabs> scores[kWarps];
  // What would otherwise take registers all the way round the loop over keys.
  RowStates rows[kWarps];
  int visible[kThreads];  // how many keys the row that a thread owns sees
  Job job;
  alignas(1024) OperandTile<Element, kQueries, kPanelColumns> q[2];

  // With one panel of features the second of q does not exist, so that more blocks fit.
  static size_t bytes_for(int features) {
    return sizeof(Tiles) - (features <= kPanelColumns ? sizeof q[1] : 0);
  }
};

ATTENTILE_DEVICE OperandRows rows_of(const ReadyRows& ready, const MatrixItems& items, int64_t item,
                                     int columns) {
  return {ready.rows.item<uint16_t>(items, item).data, ready.rows.layout.row, columns,
          ready.magnitudes.item<float>(items, item).data};
}

// The last tiles come first, since under `causal` they are the longest.
ATTENTILE_DEVICE Job describe_job(const Search& search, int64_t work, int tile_queries) {
  const Problem& problem = search.problem;
  const auto queries = static_cast<int>(problem.queries);
  const int tiles = ceil_div(queries, tile_queries);
  const int64_t item = work / tiles;
  const int first = static_cast<int>(tiles - 1 - work % tiles) * tile_queries;
  const auto end = static_cast<int>(problem.visible(smaller(first + tile_queries, queries) - 1));
  const int features = search.padded_features;
  return {{rows_of(search.q, problem.items, item, features), first, {0, queries}},
          {rows_of(search.k, problem.key_items, problem.key_item(item), features), 0, {0, end}},
          item * queries + first,
          work,
          problem.items.offset(problem.q.layout, item),
          problem.key_items.offset(problem.k.layout, problem.key_item(item))};
}

// Of a tile's row, or of the last that it has.
ATTENTILE_DEVICE int row_in_matrix(const TileRows& rows, int row) {
  return smaller(rows.first + row, rows.wanted.end - 1);
}

ATTENTILE_DEVICE int own_query(int r) {
  return fresh_thread_index() / kWarpThreads * kSlabRows + slab_row(0, r);
}

// Calls visit(score, its place in the registers, the query's magnitude, the key's).
template <typename Visit>
ATTENTILE_DEVICE void for_each_split_score(Accumulator<kKeys>& scores, const Job& job,
                                           int first_key, Visit visit) {
  const TileRows k = job.keys_from(first_key + thread_first_column());
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    const float of_query = job.q.source.magnitudes[row_in_matrix(job.q, own_query(r))];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + i % 2;
      visit(scores.at(r, key), i / 2 * 4 + r * 2 + i % 2, of_query,
            k.source.magnitudes[row_in_matrix(k, key)]);
    }
  }
}

// In ordinary arithmetic, from the caller's tensors.
ATTENTILE_DEVICE double plain_score(const Problem& problem, const Job& job, int query, int key) {
  const auto feature = [&](const MatrixBatch& matrix, int64_t offset) {
    const Numbers numbers{.data = matrix.data, .strides = {}, .type = problem.type()};
    return double{mapped_feature(problem.feature_map, read_number(numbers, offset))};
  };
  int64_t q = job.q_offset + query * problem.q.layout.row;
  int64_t k = job.k_offset + key * problem.k.layout.row;
  double sum = 0;
#pragma unroll 1
  for (auto left = static_cast<int>(problem.features); left > 0 && sum == sum; --left) {
    sum = fma(feature(problem.q, q), feature(problem.k, k), sum);
    q += problem.q.layout.column;
    k += problem.k.layout.column;
  }
  return sum;
}

// The magnitudes meet first, since a huge one and a tiny one may cancel. A score that the faint
// features of a row may decide is computed again.
ATTENTILE_DEVICE void restore_sizes(Accumulator<kKeys>& scores, const Problem& problem,
                                    const Job& job, int first_key) {
  constexpr float kUnit = kSplitUnit * kSplitUnit;
  uint32_t signs = 0;
  for_each_split_score(scores, job, first_key, [&](float& score, int, float q, float k) {
    signs |= __float_as_uint(q) | __float_as_uint(k);
    score *= fabsf(q) * kUnit * fabsf(k);
  });
  if (signs >> 31 == 0) return;
  uint32_t doubtful = 0;
  for_each_split_score(scores, job, opaque(first_key),
                       [&](float score, int place, float q, float k) {
                         const bool clear = fabsf(score) > fabsf(q) * kFaintestScore * fabsf(k);
                         if (fminf(q, k) < 0 && !clear) doubtful |= 1U << place;
                       });
#pragma unroll 1
  for (; doubtful != 0; doubtful &= doubtful - 1) {
    const int place = __ffs(static_cast<int>(doubtful)) - 1;
    const int key = first_key + thread_first_column() + place / 4 * 8 + place % 2;
    const auto score = static_cast<float>(plain_score(
        problem, job, row_in_matrix(job.q, own_query(place / 2 % 2)), row_in_matrix(job.k, key)));
#pragma unroll
    for (int each = 0; each < Accumulator<kKeys>::kValues; ++each) {
      if (each == place) scores.values[each] = score;
    }
  }
}

// Adds the product of one panel of features, and runs `meanwhile` under it. With wgmma and 16-bit
// elements the first panel overwrites the scores, so they need no clearing.
template <typename Element, int kSlabs, int kQueries, typename Meanwhile>
ATTENTILE_DEVICE void add_panel(WarpMatrix<kSlabs, kKeys>& scores,
                                const OperandTile<Element, kQueries, kPanelColumns>& q,
                                const OperandTile<Element, kKeys, kPanelColumns>& k, int warp,
                                bool first, Meanwhile meanwhile) {
  constexpr int kSteps = kPanelColumns / 16;
  if constexpr (!kUsesWgmma) {
    meanwhile();
    add_product<Element, kPanelColumns>(scores, q.over_columns(opaque(warp) * kSlabs * kSlabRows),
                                        k.over_columns(opaque(0)));
  } else if constexpr (kIsSplit<Element>) {
    Accumulator<kKeys> term;
    start_split_product<kSteps>(term, q.over_columns(), k.over_columns(), 0);
    meanwhile();
    term.finish();
    scores.for_each([&](float& sum, int, int r, int key) { sum += term.at(r, key); });
  } else {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps * kSlabs; ++i) {
      const int step = i / kSlabs;
      const auto rows = q.over_columns(i % kSlabs * kWarps * kSlabRows);
      Wgmma<kKeys>::template from_shared<Element, false, false>(
          scores.slabs[i % kSlabs].values, rows.descriptor(0, step, 0),
          k.over_columns().descriptor(0, step, 0), step > 0 || !first);
    }
    wgmma_commit();
    meanwhile();
#pragma unroll
    for (auto& slab : scores.slabs) slab.finish();
  }
}

// With wgmma, the warps take turns at the slabs.
template <typename Grid>
ATTENTILE_DEVICE int row_in_tile(int warp, int row_in_warp) {
  if constexpr (!kUsesWgmma) return warp * Grid::kWarpRows + row_in_warp;
  return (row_in_warp / kSlabRows * kWarps + warp) * kSlabRows + row_in_warp % kSlabRows;
}

// Computes the scaled scores that are not finite again. `first_row` is the slab's, in the tile.
ATTENTILE_DEVICE void redo_overflows(Accumulator<kKeys>& scores, const Problem& problem,
                                     const Job& job, int first_row, int first_key) {
  constexpr int kValues = Accumulator<kKeys>::kValues;
  static_assert(kValues <= 32);
  uint32_t doubtful = 0;
#pragma unroll
  for (int place = 0; place < kValues; ++place) {
    if (scores.values[place] * 0 != 0) doubtful |= 1U << place;
  }
  const auto query = [&](int r) { return row_in_matrix(job.q, first_row + slab_row(0, r)); };
  // A query that starts with NaN is right as it is, so inputs that are full of NaN cost little.
#pragma unroll 1
  for (int r = 0; r < kThreadRows && doubtful != 0 && problem.features > 0; ++r) {
    const float first = read_number({.data = problem.q.data, .strides = {}, .type = problem.type()},
                                    job.q_offset + query(r) * problem.q.layout.row);
    if (first != first) doubtful &= ~(0x33333333U << 2 * r);
  }
#pragma unroll 1
  for (; doubtful != 0; doubtful &= doubtful - 1) {
    const int place = __ffs(static_cast<int>(doubtful)) - 1;
    const int key = first_key + thread_first_column() + place / 4 * 8 + place % 2;
    const double sum = plain_score(problem, job, query(place / 2 % 2), row_in_matrix(job.k, key));
    const auto score = static_cast<float>(sum * problem.scale * problem.second_scale);
#pragma unroll
    for (int each = 0; each < kValues; ++each) {
      if (each == place) scores.values[each] = score;
    }
  }
}

template <typename Element, bool kRedoesOverflows>
ATTENTILE_DEVICE void search_tile(const Search& search, Tiles<Element>& shared) {
  using Grid = typename Tiles<Element>::Grid;
  const Problem& problem = search.problem;
  const Job& job = shared.job;
  const int end = warp_uniform(job.k.wanted.end);
  const int features = search.padded_features;
  const int warp = warp_index();

  const int row_in_warp = owned_row(fresh_lane());
  const int row = row_in_tile<Grid>(warp, row_in_warp);
  const bool owns = row_in_warp < Grid::kWarpRows && job.q.first + row < job.q.wanted.end;
  shared.visible[threadIdx.x] = owns ? static_cast<int>(problem.visible(job.q.first + row)) : 0;
  RowKeeper<Element> keeper(search, owns ? job.first_row + row : -1,
                            blockIdx.x * Tiles<Element>::kQueries + row, shared.rows[warp]);

  // One or two panels of queries stay in place. More pass through the stages with the keys.
  const bool one_panel = features <= kPanelColumns;
  int free_stage = 0;
  const auto start_copies = [&](int key, int feature) {
    if (key == 0 || features > 2 * kPanelColumns) {
      shared.q[free_stage].template load<kThreads>(TileRows(job.q), feature);
    }
    shared.k[free_stage].template load<kThreads>(job.keys_from(key), feature);
  };
  if (end > 0) start_copies(0, 0);

  MatrixOf<Grid> scores;
  scores.clear();
#pragma unroll 1
  for (int first_key = 0; first_key < end; first_key += kKeys) {
    const bool last = first_key + kKeys >= end;
    if constexpr (!kUsesWgmma || kIsSplit<Element>) scores.clear();
    int feature = 0;
#pragma unroll 1
    do {
      const int stage = free_stage;
      free_stage ^= 1;
      wait_for_block_copies();
      const bool more = feature + kPanelColumns < features;
      add_panel(scores, shared.q[one_panel ? 0 : stage], shared.k[stage], warp, feature == 0, [&] {
        if (last && !more) return;
        start_copies(more ? first_key : first_key + kKeys, more ? feature + kPanelColumns : 0);
      });
      feature += kPanelColumns;
    } while (feature < features);
    if constexpr (kIsSplit<Element>) restore_sizes(scores.slabs[0], problem, job, first_key);
#pragma unroll
    for (const float scale : search.scales) {
      if (scale != 1) scores.for_each([&](float& score, int, int, int) { score *= scale; });
    }
    if constexpr (kRedoesOverflows) {
#pragma unroll
      for (int slab = 0; slab < Grid::kSlabs; ++slab) {
        redo_overflows(scores.slabs[slab], problem, job, row_in_tile<Grid>(warp, slab * kSlabRows),
                       first_key);
      }
      __syncwarp();
    }

    float cutoffs[Grid::kSlabs * kThreadRows];
#pragma unroll
    for (int i = 0; i < Grid::kSlabs * kThreadRows; ++i) {
      cutoffs[i] = __shfl_sync(kWholeWarp, keeper.cutoff, i, 4);
    }
#pragma unroll
    for (int key = 0; key < kKeys; key += kWordKeys) {
      const uint32_t own_hits = find_hits(scores, key, cutoffs);
      uint32_t hits = hits_of_owned_row(own_hits);
      const int seen = shared.visible[fresh_thread_index()] - first_key - key;
      if (seen < kWordKeys) hits &= (1U << larger(seen, 0)) - 1;
      if (problem.counts) {
        keeper.count(hits);
      } else if (__any_sync(kWholeWarp, hits != 0)) {
        auto& shared_scores = shared.scores[warp];
        share_scores(scores, key, own_hits, shared_scores);
        keeper.take(hits, first_key + key, shared_scores);
      }
    }
    keeper.make_room(last, shared.visible);
  }
  keeper.finish();
}

template <typename Element, bool kRedoesOverflows, typename = SpillPolicy<kRedoesOverflows>>
__global__ void __launch_bounds__(kThreads, scores::gpu_resident_blocks(kUsesWgmma))
    sparse_scores_search(const __grid_constant__ Search search) {
  constexpr int kQueries = Tiles<Element>::kQueries;
  auto& shared = dynamic_shared_memory<Tiles<Element>>();
#pragma unroll 1
  for (int64_t work = blockIdx.x; work < search.tiles; work = shared.job.work + gridDim.x) {
    __syncthreads();
    if (threadIdx.x == 0) shared.job = describe_job(search, work, kQueries);
    __syncthreads();
    search_tile<Element, kRedoesOverflows>(search, shared);
  }
}

void launch_search(const Search& search, int64_t blocks, void* stream) {
  const Problem& problem = search.problem;
  const bool redoes = needs_overflow_redo(problem.type(), problem.scale * problem.second_scale);
  with_any_element(problem.operand_type(), [&]<typename Element>() {
    using Shared = Tiles<Element>;
    static_assert(sizeof(Shared) <= 81 * 1024, "two blocks fit on an A100");
    with_flag(redoes, [&]<bool kRedoes>() {
      launch_kernel<sparse_scores_search<Element, kRedoes && !std::is_same_v<Element, Float16>>>(
          {blocks, kThreads, Shared::bytes_for(search.padded_features), sizeof(Shared)}, stream,
          search);
    });
  });
}

}  // namespace
}  // namespace attentile::cuda::scores_kernels
