// CSR x CSR for a whole batch. Each row gets the accumulator that suits its number of products, and
// the choice is made on the device, so the host never waits for it.
#include "base/cuda/tile/warp_roles.cuh"
#include "csr/gpu/block_accumulator.cuh"
#include "csr/gpu/launches.hpp"
#include "csr/gpu/warp_accumulators.cuh"

namespace attentile::cuda::csr_kernels {
namespace {

// The rows that wait for one kind of accumulator. The heavy ones come first, so that no worker is
// still at one when the rest of the card has finished. The others keep roughly their order, which
// keeps one item's operands in the L2 cache.
class RowQueue {
 public:
  enum Kind { long_list, dense, bitmap };

  ATTENTILE_DEVICE RowQueue(const ProductTask& task, Kind kind)
      : counts_(task.scratch.tally->queues[kind]),
        rows_(task.scratch.queued_rows + kind * task.step.out.rows()),
        last_(task.step.out.rows() - 1) {}

  ATTENTILE_DEVICE void push(int64_t row, bool heavy) const {
    rows_[heavy ? atomicAdd(&counts_.heavy, 1ULL) : last_ - atomicAdd(&counts_.light, 1ULL)] = row;
  }

  // Each block starts at the place of its own number. Past the end the row is -1.
  ATTENTILE_DEVICE int64_t claim_place() const {
    return gridDim.x + atomicAdd(&counts_.claimed, 1ULL);
  }

  ATTENTILE_DEVICE int64_t row_at(int64_t place) const {
    const auto past_heavy = place - static_cast<int64_t>(counts_.heavy);
    if (past_heavy >= static_cast<int64_t>(counts_.light)) return -1;
    return rows_[past_heavy < 0 ? place : last_ - past_heavy];
  }

 private:
  Tally::Queue& counts_;
  int64_t* rows_;
  int64_t last_;
};

// The products of a row that is sorted. Long lists leave room for few warps, so they come apart.
constexpr int kShortList = kMostKeysInRegisters;
constexpr int kLongList = 2048;

// Sorting costs a product about as much as reading 8 cells of a dense row.
ATTENTILE_HOST_DEVICE bool sorts(const ProductTask& task, int64_t products) {
  return products <= 64 || task.dense_warps == 0 || products * 8 < task.step.out.width;
}

ATTENTILE_DEVICE void enqueue(const ProductTask& task, int64_t row, int64_t entries,
                              int64_t products) {
  if (products <= kLongList && entries <= kLongList && sorts(task, products)) {
    return RowQueue(task, RowQueue::long_list).push(row, false);
  }
  const auto all = static_cast<int64_t>(task.scratch.tally->products);
  // A warp takes no more than its share. And a float32 sum of very many terms would lose too much.
  const int64_t share = all / larger(task.dense_warps, 1);
  if (task.dense_warps > 0 && products <= clamped<int64_t>(share, 1 << 14, 1 << 30) &&
      entries <= 4096) {
    RowQueue(task, RowQueue::dense).push(row, products > share / 4);
  } else {
    RowQueue(task, RowQueue::bitmap).push(row, products > all / task.scratch.blocks / 4);
  }
}

constexpr int kRowLanes = 8;
constexpr int kCountedRows = kThreads / kRowLanes;

// Of every `threads`th entry of the row.
ATTENTILE_DEVICE int64_t count_products(const RowProducts& products, int thread, int threads) {
  constexpr int kLoads = 4;
  int64_t count = 0;
  for (int64_t first = products.entries().begin + thread; first < products.entries().end;
       first += kLoads * threads) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int64_t entry = first + load * threads;
      const int64_t size = products.row_of_y(smaller(entry, products.entries().end - 1)).size();
      count += entry < products.entries().end ? size : 0;
    }
  }
  return count;
}

// Counts each row's products, and copies y if the accumulators cannot read it as it is. A few lanes
// take a row, or the whole block if it is long.
__global__ void __launch_bounds__(kThreads) prepare(const __grid_constant__ ProductTask task) {
  constexpr int64_t kLongRow = 512;
  __shared__ bool is_long[kCountedRows];
  const GpuProductScratch& scratch = task.scratch;
  const PackedOperand& packed = scratch.packed;
  const Sparse& y = task.step.y;
  if (scratch.tally->faults != 0) return;
  if (packed.copies_columns || packed.copies_values) {
    for_each_thread_task(y.entries(), [&](int64_t entry) {
      if (packed.copies_columns) packed.columns[entry] = static_cast<int>(y.columns.integer(entry));
      if (packed.copies_values)
        static_cast<float*>(packed.values)[entry] = value_at(y.values, entry);
    });
  }
  const int64_t rows = task.step.out.rows();
  int64_t total = 0;
  for (int64_t first = int64_t{blockIdx.x} * kCountedRows; first < rows;
       first += int64_t{gridDim.x} * kCountedRows) {
    const int64_t row = first + threadIdx.x / kRowLanes;
    const int thread = threadIdx.x % kRowLanes;
    const RowProducts own(task, smaller(row, rows - 1));
    const bool own_is_long = row < rows && own.entries().size() > kLongRow;
    const int64_t part = row < rows && !own_is_long ? count_products(own, thread, kRowLanes) : 0;
    const int64_t count = warp_total(part, kRowLanes);
    total += part;
    if (thread == 0) is_long[threadIdx.x / kRowLanes] = own_is_long;
    if (thread == 0 && row < rows) scratch.row_products[row] = count;
    __syncthreads();
    for_each_lane_with(is_long[lane_index()], [&](int lane) {
      const int64_t long_row = first + lane;
      const int64_t long_part = count_products({task, long_row}, threadIdx.x, kThreads);
      const int64_t long_count = block_prefix<kWarps>(long_part).total;
      total += long_part;
      if (threadIdx.x == 0) scratch.row_products[long_row] = long_count;
    });
    __syncthreads();
  }
  total = block_prefix<kWarps>(total).total;
  if (threadIdx.x == 0) atomicAdd(&scratch.tally->products, static_cast<Tally::Count>(total));
}

constexpr int kSortWarps = 4;

// Does the rows with short lists, and queues the others for the kernels below.
template <typename Key, bool kValues>
__global__ void __launch_bounds__(kSortWarps* kWarpThreads, sizeof(Key) == 4 ? 8 : 4)
    sort_rows(const __grid_constant__ ProductTask task) {
  __shared__ SortedRow<Key, kShortList, kValues> accumulators[kSortWarps];
  const Sparse& out = task.step.out;
  if (task.scratch.tally->faults != 0) return spoil_entries(out);
  for_each_warp_task(out.rows(), [&](int64_t row) {
    const int64_t count = task.scratch.row_products[row];
    const Range room = kValues ? out.row(row) : Range{};
    const RowProducts products = RowProducts(task, row).for_whole_warp();
    if (__any_sync(kWholeWarp, count <= kShortList && sorts(task, count))) {
      const int found = accumulators[warp_index()].add_up(products, out, room);
      __syncwarp();
      finish_row(out, row, found, !kValues, lane_index(), kWarpThreads);
    } else if (lane_index() == 0) {
      enqueue(task, row, products.entries().size(), count);
    }
  });
}

// How many blocks of one warp a multiprocessor of a Hopper card holds.
constexpr int resident_warps(int shared_bytes, bool values) {
  return smaller(228 * 1024 / (shared_bytes + 1024), values ? 16 : 24);
}

// A block is one warp, so that as many fit as shared memory allows.
template <typename Accumulator, RowQueue::Kind kKind, bool kValues>
__global__ void __launch_bounds__(kWarpThreads, resident_warps(0, kValues))
    add_warp_rows(const __grid_constant__ ProductTask task) {
  auto& accumulator = dynamic_shared_memory<Accumulator>();
  const RowQueue queue(task, kKind);
  const Sparse& out = task.step.out;
  int64_t row = __shfl_sync(kWholeWarp, queue.row_at(blockIdx.x), 0);
  if (row >= 0) accumulator.clear(out.width);
  while (row >= 0) {
    const int64_t next = lane_index() == 0 ? queue.claim_place() : 0;
    const int found = accumulator.add_up(RowProducts(task, row).for_whole_warp(), out,
                                         kValues ? out.row(row) : Range{});
    __syncwarp();
    finish_row(out, row, found, !kValues, lane_index(), kWarpThreads);
    row = __shfl_sync(kWholeWarp, queue.row_at(next), 0);
  }
}

template <bool kValues>
__global__ void __launch_bounds__(BitmapRow<kValues>::kThreads, 2)
    add_bitmap_rows(const __grid_constant__ ProductTask task) {
  __shared__ int64_t next_row;
  auto& accumulator = dynamic_shared_memory<BitmapRow<kValues>>();
  const RowQueue queue(task, RowQueue::bitmap);
  const Sparse& out = task.step.out;
  for (int64_t row = queue.row_at(blockIdx.x); row >= 0; row = next_row) {
    const int64_t found = accumulator.add_up(task, row, kValues ? out.row(row) : Range{});
    finish_row(out, row, found, !kValues, threadIdx.x, BitmapRow<kValues>::kThreads);
    if (threadIdx.x == 0) next_row = queue.row_at(queue.claim_place());
    __syncthreads();
  }
}

template <typename Accumulator, RowQueue::Kind kKind, bool kValues>
void launch_warp_rows(const ProductTask& task, int shared_bytes, void* stream) {
  const int64_t resident = resident_warps(shared_bytes, kValues) * task.multiprocessors;
  launch_kernel<add_warp_rows<Accumulator, kKind, kValues>>(
      {smaller(task.step.out.rows(), resident), kWarpThreads, static_cast<size_t>(shared_bytes),
       sizeof(Accumulator)},
      stream, task);
}

template <typename Key, bool kValues>
void launch_lists(const ProductTask& task, void* stream) {
  using LongList = SortedRow<Key, kLongList, kValues>;
  launch_for<sort_rows<Key, kValues>, kSortWarps, kSortWarps * kWarpThreads>(task.step.out.rows(),
                                                                             stream, task);
  if (sorts(task, kShortList + 1)) {
    launch_warp_rows<LongList, RowQueue::long_list, kValues>(task, sizeof(LongList), stream);
  }
}

template <bool kValues>
void launch_accumulators(const ProductTask& task, void* stream) {
  using Bitmap = BitmapRow<kValues>;
  static_assert(sizeof(Bitmap) + 1024 <= 99 * 1024, "the smallest card's shared memory");
  const Sparse& out = task.step.out;
  const PackedOperand& packed = task.scratch.packed;
  const int64_t copied = packed.copies_columns || packed.copies_values ? task.step.y.capacity : 0;
  launch_for<prepare, kCountedRows>(larger(out.rows(), copied / kThreads), stream, task);
  if (kValues && out.width * kLongList > int64_t{1} << 32) {
    launch_lists<uint64_t, true>(task, stream);
  } else {
    launch_lists<uint32_t, kValues>(task, stream);
  }
  if (task.dense_warps > 0) {
    using Row = DenseRow<kValues>;
    launch_warp_rows<Row, RowQueue::dense, kValues>(task, Row::bytes_for(out.width), stream);
  }
  launch_kernel<add_bitmap_rows<kValues>, sizeof(Bitmap)>(task.scratch.blocks, Bitmap::kThreads,
                                                          stream, task);
}

}  // namespace

void launch(const SparseProduct& step, const Card& card) {
  const int64_t width = step.out.width;
  const int dense_rows =
      width <= kMostDenseColumns ? resident_warps(DenseRow<true>::bytes_for(width), true) : 0;
  const ProductTask task{
      step, {step, card.multiprocessors}, card.multiprocessors, dense_rows * card.multiprocessors};
  Tally* const tally = task.scratch.tally;
  clear_tally(tally, card.stream);
  find_faults(step.x, true, tally, card.stream);
  find_faults(step.y, true, tally, card.stream);
  if (step.counts) {
    if (step.out.rows() > 0) launch_accumulators<false>(task, card.stream);
    scan_offsets(step.out.row_offsets, step.out.rows(), task.scratch.scan_sums, tally, card.stream);
  } else if (step.out.rows() > 0) {
    find_faults(step.out, false, tally, card.stream);
    launch_accumulators<true>(task, card.stream);
  }
}

}  // namespace attentile::cuda::csr_kernels
