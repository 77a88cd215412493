// Inverts the lists by a counting sort. The lists of a matrix are cut into chunks, each with its
// own counters, and a chunk places one list at a time. So every run comes out in ascending order,
// however the blocks are scheduled.
#include "attention/gpu/alarm.cuh"
#include "attention/sparse/gpu/passes.hpp"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda::listed {
namespace {

constexpr int kMostChunkThreads = 512;

struct Inversion {
  Lists lists;
  Layout indices;
  BatchShape batch;
  int heads;
  int64_t matrices;
  int chunks;
  Alarm alarm;
  bool only_if_alarmed;

  uint32_t* counts;  // matrix, chunk, block of keys
  uint32_t* totals;  // of each matrix's entries that have a place
  Range<int64_t>* runs;
  int32_t* query_blocks;
  int32_t* entries;  // may be null

  ATTENTILE_DEVICE bool wanted() const { return !only_if_alarmed || is_raised(alarm); }
};

__global__ void __launch_bounds__(kLoopThreads)
    sparse_clear_counts(const __grid_constant__ Inversion job) {
  if (!job.wanted()) return;
  for_each_thread_task(job.matrices * job.chunks * job.lists.key_blocks, [&](int64_t index) {
    job.counts[index] = 0;
    if (index < job.matrices) job.totals[index] = 0;
  });
}

// A block for each chunk. It counts the entries, or else writes them where the counters say.
template <bool kPlaces>
__global__ void __launch_bounds__(kMostChunkThreads)
    sparse_sort_entries(const __grid_constant__ Inversion job) {
  if (!job.wanted()) return;
  const Lists& lists = job.lists;
  const int64_t matrix = blockIdx.x / job.chunks;
  const int64_t first_list = job.indices.batch_offset(job.batch, matrix / job.heads) +
                             matrix % job.heads * job.indices.head;
  uint32_t* const counts = job.counts + int64_t{blockIdx.x} * lists.key_blocks;
  const int length = ceil_div(lists.query_blocks, job.chunks);
  const int first = blockIdx.x % job.chunks * length;
  for (int list = first; list < smaller(first + length, lists.query_blocks); ++list) {
    for (int entry = threadIdx.x; entry < lists.entries; entry += blockDim.x) {
      const int block = lists.block_at(first_list + list * job.indices.row, entry);
      if (block == Lists::kPastTheEnd) raise_alarm(job.alarm);
      if (block < 0) continue;
      const uint32_t earlier = atomicAdd(counts + block, 1U);
      if constexpr (kPlaces) {
        const int64_t place = job.runs[matrix * lists.key_blocks + block].begin + earlier;
        job.query_blocks[place] = list;
        if (job.entries != nullptr) job.entries[place] = entry;
      }
    }
    if constexpr (kPlaces) __syncthreads();
  }
}

// A lane for each block of keys. Its counters become the chunks' first places in its run. Where in
// its matrix the run lies differs from call to call, which changes no result.
__global__ void __launch_bounds__(kLoopThreads)
    sparse_place_runs(const __grid_constant__ Inversion job) {
  if (!job.wanted()) return;
  constexpr int kBatch = 8;  // counters whose loads are in flight together
  const int64_t key_blocks = job.lists.key_blocks;
  const int64_t warps = ceil_div<int64_t>(key_blocks, kWarpThreads);
  for_each_warp_task(job.matrices * warps, [&](int64_t task) {
    const int64_t matrix = task / warps;
    const int64_t block = task % warps * kWarpThreads + lane_index();
    uint32_t* const counts = job.counts + matrix * job.chunks * key_blocks + block;
    const int chunks = block < key_blocks ? job.chunks : 0;
    uint32_t length = 0;
    for (int first = 0; first < chunks; first += kBatch) {
      uint32_t some[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        some[i] = first + i < chunks ? counts[(first + i) * key_blocks] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < chunks) counts[(first + i) * key_blocks] = length;
        length += some[i];
      }
    }
    const Prefix<uint32_t> prefix = warp_prefix(length);
    const uint32_t taken = lane_index() == 0 ? atomicAdd(job.totals + matrix, prefix.total) : 0;
    const int64_t begin = matrix * job.lists.query_blocks * job.lists.entries +
                          __shfl_sync(kWholeWarp, taken, 0) + prefix.before;
    if (block < key_blocks) job.runs[matrix * key_blocks + block] = {begin, begin + length};
  });
}

}  // namespace

void launch_inversion(const Arguments& whole, bool only_if_alarmed) {
  const LaunchArguments& dense = whole.dense;
  const InverseListsPlan& plan = whole.plan.inverse;
  const Inversion job{whole.lists,
                      whole.problem.lists.indices,
                      plan.batch,
                      static_cast<int>(whole.problem.lists.heads),
                      plan.matrices,
                      static_cast<int>(plan.chunks),
                      dense.alarm(),
                      only_if_alarmed,
                      dense.scratch<uint32_t>(plan.counts_offset),
                      dense.scratch<uint32_t>(plan.totals_offset),
                      dense.scratch<Range<int64_t>>(plan.runs_offset),
                      dense.scratch<int32_t>(plan.query_blocks_offset),
                      const_cast<int32_t*>(whole.inverse.entries)};
  // Small grids, so that they cost next to nothing where they end at once.
  const auto blocks_for = [&](int64_t tasks) {
    return smaller<int64_t>(ceil_div<int64_t>(tasks, kLoopThreads), 2 * dense.plan.exact_blocks);
  };
  const int64_t chunks = plan.matrices * plan.chunks;
  const int64_t runs = plan.matrices * round_up(job.lists.key_blocks, kWarpThreads);
  const int threads =
      clamped(round_up(job.lists.entries, kWarpThreads), kWarpThreads, kMostChunkThreads);
  void* const stream = dense.stream;
  launch_kernel<sparse_clear_counts>(blocks_for(chunks * job.lists.key_blocks), kLoopThreads,
                                     stream, job);
  launch_kernel<sparse_sort_entries<false>>(chunks, threads, stream, job);
  launch_kernel<sparse_place_runs>(blocks_for(runs), kLoopThreads, stream, job);
  launch_kernel<sparse_sort_entries<true>>(chunks, threads, stream, job);
}

}  // namespace attentile::cuda::listed
