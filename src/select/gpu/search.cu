// Finds the best keys of each row of a slab, or of each part of such a row.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "select/gpu/launches.hpp"
#include "select/gpu/radix_select.cuh"

namespace attentile::cuda::select_kernels {
namespace {

using Step = Search::Step;
constexpr int kThreads = RadixSelect::kThreads;

// What one block searches, and where the result goes. All three steps share one copy of the search.
struct Job {
  const uint32_t* ranks;
  Range<int> range;
  const int* keys;  // null if the ranks belong to the slab's keys
  int* best_keys;
  int64_t best_key_step;
  uint32_t* best_ranks;  // null if the keys are the result
};

struct Shared {
  RadixSelect::Shared search;
  Job job;  // waits here, since the search needs every register
};

__global__ void __launch_bounds__(kThreads, selection::kResidentSearches)
    select_search(const __grid_constant__ Search search) {
  const SlabProblem& problem = search.problem;
  const selection::Slab& slab = search.slab;
  const int top_k = static_cast<int>(problem.top_k);
  // The last rows come first: they were written last, and under `causal` they are the longest.
  const int row = slab.rows() - 1 - blockIdx.x / search.blocks_of_row();
  const int item = row / slab.queries;
  const int query = row % slab.queries;
  const Range<int> visible = problem.visible(item, query);
  Job job{search.ranks + int64_t{row} * search.rank_pitch,
          visible,
          nullptr,
          static_cast<int*>(problem.indices.data) + problem.offset(problem.indices, item, query),
          problem.indices.layout.column,
          nullptr};
  if (!problem.needs_scores(visible.size())) {
    for (int place = threadIdx.x; search.step != Step::parts && place < top_k; place += kThreads) {
      job.best_keys[place * job.best_key_step] =
          place < visible.size() ? visible.begin + place : -1;
    }
    return;
  }

  const int pitch = search.candidate_pitch;
  const int64_t candidates = int64_t{row} * search.parts * pitch;
  if (search.step == Step::join) {
    job.ranks = search.candidate_ranks + candidates;
    job.keys = search.candidate_keys + candidates;
    job.range = {visible.begin / search.part_keys * pitch,
                 ceil_div(visible.end, search.part_keys) * pitch};
  } else if (search.step == Step::parts) {
    const int first = blockIdx.x % search.blocks_of_row() * search.part_keys;
    job.range = Range<int>{visible.begin - slab.first_key, visible.end - slab.first_key}.intersect(
        {first, first + search.part_keys});
    if (job.range.empty()) return;
    const int64_t own = candidates + (slab.first_key + first) / search.part_keys * pitch;
    job.best_keys = search.candidate_keys + own;
    job.best_key_step = 1;
    job.best_ranks = search.candidate_ranks + own;
    for (int place = smaller(top_k, job.range.size()) + threadIdx.x; place < pitch;
         place += kThreads)
      job.best_ranks[place] = 0;
  }
  const int wanted = smaller(top_k, job.range.size());
  Shared& shared = dynamic_shared_memory<Shared>();
  if (threadIdx.x == 0) shared.job = job;
  RadixSelect best(shared.search);
  best.run(job.ranks, job.range, wanted);
  job = shared.job;
#pragma unroll 4
  for (int place = threadIdx.x; place < wanted; place += kThreads) {
    const int index = best.index(place);
    job.best_keys[place * job.best_key_step] =
        job.keys != nullptr ? __ldg(job.keys + index) : slab.first_key + index;
    if (job.best_ranks != nullptr) job.best_ranks[place] = best.rank(place);
  }
}

}  // namespace

void launch_search(const Search& search, void* stream) {
  launch_kernel<select_search, sizeof(Shared)>(search.slab.rows() * search.blocks_of_row(),
                                               kThreads, stream, search);
}

}  // namespace attentile::cuda::select_kernels
