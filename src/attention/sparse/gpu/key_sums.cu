// The sums of dK and dV: adding a wave's terms to them, and rounding them.
#include "attention/sparse/gpu/float_rows.cuh"
#include "attention/sparse/gpu/key_terms.hpp"
#include "attention/sparse/gpu/passes.hpp"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::listed {
namespace {

constexpr int kLoopWarps = kLoopThreads / kWarpThreads;
constexpr int kWarpColumns = kWarpThreads * kQuad;

template <typename Sum>
struct alignas(16) SumQuad {
  Sum x, y, z, w;
};

struct Rounding {
  GlobalRows sums;
  ResultRows gradient;
  int64_t matrices;
  int heads;
  int keys;
  Divisor row_quads;
  float factor;

  static constexpr int kWarpKeys = 16;
  ATTENTILE_HOST_DEVICE int64_t runs() const { return ceil_div(keys, int{kWarpKeys}); }
};

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    sparse_round_sums(const __grid_constant__ Rounding job) {
  for_each_warp_task(job.matrices * job.runs(), [&](int64_t task) {
    const auto matrix = static_cast<int>(task / job.runs());
    const auto first = static_cast<int>(task % job.runs() * Rounding::kWarpKeys);
    const int item = matrix / job.heads;
    const int head = matrix % job.heads;
    using Quad = SumQuad<KeySum<Element>>;
    const auto* const sums =
        reinterpret_cast<const Quad*>(job.sums.row<KeySum<Element>>(item, head, first));
    const int quads = smaller(job.keys - first, int{Rounding::kWarpKeys}) * job.row_quads.value();
    constexpr int kBatch = 4;  // whose loads are in flight together
    for (int own = lane_index(); own < quads; own += kBatch * kWarpThreads) {
      Quad some[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) some[i] = sums[smaller(own + i * kWarpThreads, quads - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (own + i * kWarpThreads >= quads) break;
        const auto [row, quad] = job.row_quads.divide(own + i * kWarpThreads);
        store_quad(job.gradient.row<Element>(item, head, first + row) + quad * kQuad,
                   make_float4(some[i].x, some[i].y, some[i].z, some[i].w), job.factor,
                   job.gradient.alarm);
      }
    }
  });
}

// For the sums of one tensor. A matrix is one head of one item.
struct TermSums {
  KeyTerms terms;
  Lists lists;
  InverseLists inverse;
  GlobalRows sums;
  int first_column;  // in a row of terms
  int heads;
  int groups_served;  // by each of those
  int group_heads;
  Range<int> matrices;  // that the wave adds to
  int keys;
  int warp_keys;  // more than one where most keys have no term

  ATTENTILE_HOST_DEVICE int64_t runs() const { return ceil_div(keys, warp_keys); }
};

// The first place of a run whose block of queries is at least `least`.
ATTENTILE_DEVICE int64_t first_from(const InverseLists& inverse, Range<int64_t> run, int least) {
  while (!run.empty()) {
    const int64_t middle = run.begin + run.size() / 2;
    if (inverse.query_blocks[middle] < least) {
      run.begin = middle + 1;
    } else {
      run.end = middle;
    }
  }
  return run.begin;
}

// For a warp. `first_list` is that of the group's first block of queries.
template <typename Sum>
ATTENTILE_DEVICE void add_terms(const TermSums& job, Sum* sums, Range<int64_t> places,
                                int first_list, int key_in_block) {
  constexpr int kMostQuads = ceil_div(576, kWarpColumns);
  const int columns_left = job.sums.columns - lane_index() * kQuad;
  const auto for_each_quad = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kMostQuads; ++i) {
      if (i * kWarpColumns < columns_left) visit(i, i * kWarpThreads + lane_index());
    }
  };
  SumQuad<Sum> totals[kMostQuads];
  for_each_quad([&](int i, int quad) { totals[i] = reinterpret_cast<SumQuad<Sum>*>(sums)[quad]; });
#pragma unroll 2
  for (int64_t place = places.begin; place < places.end; ++place) {
    const int position = job.inverse.entries[place] * job.lists.block_keys.value() + key_in_block;
    const auto* const terms = reinterpret_cast<const float4*>(
        job.terms.row(first_list + job.inverse.query_blocks[place], position) + job.first_column);
    for_each_quad([&](int i, int quad) {
      const float4 term = terms[quad];
      SumQuad<Sum>& total = totals[i];
      total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
    });
  }
  for_each_quad([&](int i, int quad) { reinterpret_cast<SumQuad<Sum>*>(sums)[quad] = totals[i]; });
}

// A lane finds the wave's terms of one key, and then the warp adds them in the order of the lists.
// Those of a key that one list names twice are equal, so their order does not matter.
template <typename Sum>
__global__ void __launch_bounds__(kLoopThreads, 2)
    sparse_add_terms(const __grid_constant__ TermSums job) {
  const int query_blocks = job.lists.query_blocks;
  const Range<int> wave = job.terms.lists;
  for_each_warp_task(job.matrices.size() * job.runs(), [&](int64_t task) {
    const int matrix = job.matrices.begin + static_cast<int>(task / job.runs());
    const int item = matrix / job.heads;
    const auto first_key = static_cast<int>(task % job.runs() * job.warp_keys);
    const bool has_key = lane_index() < smaller(job.warp_keys, job.keys - first_key);
    const Range<int> groups =
        Range<int>{matrix * job.groups_served, (matrix + 1) * job.groups_served}.intersect(
            {wave.begin / query_blocks, (wave.end - 1) / query_blocks + 1});
    for (int group = groups.begin; group < groups.end; ++group) {
      const int head = (group - item * job.heads * job.groups_served) * job.group_heads;
      const int first_list = group * query_blocks;
      Range<int64_t> own;
      if (has_key) {
        own = job.inverse.runs.at(item, job.lists.heads_served.divide(head).quotient,
                                  job.lists.block_keys.divide(first_key + lane_index()).quotient);
        own.begin = first_from(job.inverse, own, wave.begin - first_list);
        own.end = first_from(job.inverse, own, wave.end - first_list);
      }
      for_each_lane_with(!own.empty(), [&](int lane) {
        const int key = first_key + lane;
        add_terms(
            job, job.sums.row<Sum>(item, matrix % job.heads, key),
            {__shfl_sync(kWholeWarp, own.begin, lane), __shfl_sync(kWholeWarp, own.end, lane)},
            first_list, job.lists.block_keys.divide(key).remainder);
      });
    }
  });
}

}  // namespace

void launch_sum_rounding(const Arguments& args) {
  const AttentionProblem& problem = args.problem.dense;
  const auto round = [&](const GlobalRows& sums, const ResultRows& gradient, int64_t heads,
                         float factor) {
    if (!sums.present()) return;
    const Rounding job{sums,
                       gradient,
                       args.dense.items() * heads,
                       static_cast<int>(heads),
                       static_cast<int>(problem.keys),
                       Divisor(sums.columns / kQuad),
                       factor};
    with_any_element(problem.type(), [&]<typename Element>() {
      launch_for<sparse_round_sums<Element>, kLoopWarps>(job.matrices * job.runs(),
                                                         args.dense.stream, job);
    });
  };
  round(args.sums.keys, args.dense.grad_k(), problem.key_heads, args.dense.modifiers().scale);
  round(args.sums.values, args.dense.grad_v(), problem.value_heads, 1);
}

void launch_term_sums(const Arguments& args, const KeyTerms& terms) {
  const AttentionProblem& problem = args.problem.dense;
  const auto add = [&](const GlobalRows& sums, int64_t first_column, int64_t heads) {
    if (!sums.present()) return;
    const auto served = static_cast<int>(problem.query_heads / args.problem.group_heads() / heads);
    const int matrix_lists = served * args.lists.query_blocks;
    const int64_t matrix_terms =
        int64_t{smaller(terms.lists.size(), matrix_lists)} * terms.positions;
    const TermSums job{
        terms,
        args.lists,
        args.inverse,
        sums,
        static_cast<int>(first_column),
        static_cast<int>(heads),
        served,
        static_cast<int>(args.problem.group_heads()),
        {terms.lists.begin / matrix_lists, (terms.lists.end - 1) / matrix_lists + 1},
        static_cast<int>(problem.keys),
        static_cast<int>(clamped<int64_t>(4 * problem.keys / matrix_terms, 1, kWarpThreads))};
    with_any_element(problem.type(), [&]<typename Element>() {
      launch_for<sparse_add_terms<KeySum<Element>>, kLoopWarps>(job.matrices.size() * job.runs(),
                                                                args.dense.stream, job);
    });
  };
  add(args.sums.keys, 0, problem.key_heads);
  add(args.sums.values, problem.key_features, problem.value_heads);
}

}  // namespace attentile::cuda::listed
