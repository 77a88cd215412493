// Sorts each window's entries by their blocks of keys, and cuts them into tasks. The order among
// the entries of one block differs from run to run.
#include "attention/gpu/alarm.cuh"
#include "attention/sparse/hopper/gathered/windows.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda::listed::gathered {
namespace {

constexpr int kSortWarps = 32;
constexpr int kSortThreads = kSortWarps * kWarpThreads;

struct SortParameters {
  WindowInputs inputs;
  Divisor task_entries;
};

// For the whole block. Calls visit(entry, block of keys) for each entry that names one.
template <typename Visit>
ATTENTILE_DEVICE void for_each_entry(const WindowInputs& inputs, Visit visit) {
  constexpr int kBatch = 8;  // entries whose loads are in flight together
  const Lists& lists = inputs.lists;
  const auto [matrix, first_list] = inputs.window_at(blockIdx.x);
  const int count =
      smaller(inputs.window_lists.value(), lists.query_blocks - first_list) * lists.entries;
  const int64_t origin = lists.list_of(matrix.item, inputs.first_head(matrix), first_list);
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kSortThreads) {
    int blocks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto [list, entry] =
          inputs.list_entries.divide(smaller(first + i * kSortThreads, count - 1));
      blocks[i] = lists.block_at(origin + list * lists.strides.row, entry);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (blocks[i] == Lists::kPastTheEnd) raise_alarm(inputs.alarm);
      if (blocks[i] >= 0 && first + i * kSortThreads < count)
        visit(first + i * kSortThreads, blocks[i]);
    }
  }
  __syncthreads();
}

// A block for each window.
__global__ void __launch_bounds__(kSortThreads)
    sparse_key_major_sort(const __grid_constant__ SortParameters parameters) {
  let_next_kernel_start();
  const WindowInputs& inputs = parameters.inputs;
  const int key_blocks = inputs.lists.key_blocks;
  int* const counts = &dynamic_shared_memory<int>();
  for (int block = threadIdx.x; block < key_blocks; block += kSortThreads) counts[block] = 0;
  __syncthreads();
  for_each_entry(inputs, [&](int, int block) { atomicAdd(counts + block, 1); });

  KeyMajorTask* const tasks = inputs.tasks + int64_t{blockIdx.x} * inputs.window_tasks.value();
  int placed_entries = 0;
  int placed_tasks = 0;
#pragma unroll 1
  for (int first = 0; first < key_blocks; first += kSortThreads) {
    const int block = first + threadIdx.x;
    int left = block < key_blocks ? counts[block] : 0;
    int pieces =
        parameters.task_entries.divide(left + parameters.task_entries.value() - 1).quotient;
    const Prefix<int> entries = block_prefix<kSortWarps>(left);
    const Prefix<int> numbers = block_prefix<kSortWarps>(pieces);
    int entry = placed_entries + entries.before;
    if (block < key_blocks) counts[block] = entry;
#pragma unroll 1
    for (KeyMajorTask* task = tasks + placed_tasks + numbers.before; pieces > 0; --pieces) {
      const int taken = left / pieces;
      *task++ = {block, entry, taken};
      entry += taken;
      left -= taken;
    }
    placed_entries += entries.total;
    placed_tasks += numbers.total;
  }
  for (int task = placed_tasks + threadIdx.x; task < inputs.window_tasks.value();
       task += kSortThreads) {
    tasks[task] = {};
  }
  __syncthreads();

  int* const sorted = inputs.sorted_entries + int64_t{blockIdx.x} * inputs.window_entries;
  for_each_entry(inputs,
                 [&](int entry, int block) { sorted[atomicAdd(counts + block, 1)] = entry; });
}

}  // namespace
}  // namespace attentile::cuda::listed::gathered

namespace attentile::cuda::listed {

void launch_key_major_sort(const Arguments& args, const KeyMajorSparsePlan& plan) {
  using namespace gathered;
  launch_kernel<sparse_key_major_sort>(
      {.blocks = plan.windows,
       .threads = kSortThreads,
       .shared_bytes = args.lists.key_blocks * sizeof(int),
       .shared_limit = KeyMajorSparsePlan::kMostKeyBlocks * sizeof(int)},
      args.dense.stream, SortParameters{{args, plan}, Divisor(plan.task_entries)});
}

}  // namespace attentile::cuda::listed
