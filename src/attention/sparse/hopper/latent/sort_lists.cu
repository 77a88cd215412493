// Writes the keys that each list of a chunk sees into the workspace, in roughly ascending order and
// with the void entries last. See docs/internals/latent.md.
#include "attention/gpu/alarm.cuh"
#include "attention/sparse/hopper/latent/key_list.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kBuckets = kThreads;  // equal ranges of keys, within which the order is arbitrary

// A counting sort, with a block for each list.
__global__ void __launch_bounds__(kThreads)
    attention_listed_latent_sort(const __grid_constant__ ListSorting job) {
  __shared__ int places[kBuckets];
  const int thread = threadIdx.x;
  places[thread] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const KeyList list(job.keys, job.keys.owner(job.lists.begin + blockIdx.x));
  const int positions = job.keys.lists.positions();
  const auto for_each_key = [&](auto visit) {
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int first = thread; first < positions; first += kInFlight * kThreads) {
      KeyList::Entry entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        entries[i] = list.entry_at(first + i * kThreads, positions);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int key = list.unless_hidden(list.key_of(entries[i], first + i * kThreads));
        if (key == listed::Lists::kPastTheEnd) raise_alarm(job.alarm);
        if (key >= 0)
          visit(key, atomicAdd(&places[key / ceil_div<unsigned>(job.key_count, kBuckets)], 1));
      }
    }
  };
  for_each_key([](int, int) {});
  __syncthreads();
  const Prefix<int> counts = block_prefix<kWarps>(places[thread]);
  places[thread] = counts.before;
  __syncthreads();
  int32_t* const sorted = job.sorted + int64_t{blockIdx.x} * positions;
  for_each_key([&](int key, int place) { sorted[place] = key; });
  for (int place = counts.total + thread; place < positions; place += kThreads)
    sorted[place] = listed::Lists::kVoid;
}

}  // namespace

void launch_sorting(const ListSorting& job, void* stream) {
  launch_kernel<attention_listed_latent_sort>(
      {.blocks = job.lists.size(), .threads = kThreads, .early = true}, stream, job);
}

}  // namespace attentile::cuda::hopper::latent
