// Row offsets, and the moves of entries between dense and sparse matrices.
#include "csr/gpu/launches.hpp"
#include "csr/gpu/threads.cuh"

namespace attentile::cuda::csr_kernels {
namespace {

struct FaultSearch {
  Sparse matrix;
  int64_t columns;  // how many to check, at most
  Tally* tally;
};

__global__ void __launch_bounds__(kThreads)
    search_faults(const __grid_constant__ FaultSearch task) {
  const Sparse& matrix = task.matrix;
  bool sound = matrix.row_offsets.integer(0) == 0;
  for_each_thread_task(matrix.rows(), [&](int64_t row) { sound &= matrix.holds(matrix.row(row)); });
  for_each_thread_task(smaller(matrix.entries(), task.columns), [&](int64_t entry) {
    sound &= is_below(matrix.columns.integer(entry), matrix.width);
  });
  if (!sound) task.tally->faults = 1;
}

// Each block takes `span` neighbouring elements.
struct Scan {
  Array counts;
  int64_t count;
  int64_t span;
  int64_t* sums;
  const Tally* tally;

  ATTENTILE_DEVICE int64_t at(int64_t index) const {
    return index < count ? counts.at<int64_t>(index) : 0;
  }
};

__global__ void __launch_bounds__(kThreads) sum_spans(const __grid_constant__ Scan scan) {
  int64_t sum = 0;
  if (scan.tally != nullptr && scan.tally->faults != 0) return;
  for (int64_t index = threadIdx.x; index < scan.span; index += kThreads) {
    sum += scan.at(blockIdx.x * scan.span + index);
  }
  sum = block_prefix<kWarps>(sum).total;
  if (threadIdx.x == 0) scan.sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads) scan_spans(const __grid_constant__ Scan scan) {
  const bool spoiled = scan.tally != nullptr && scan.tally->faults != 0;
  int64_t total = 0;
  for (unsigned block = threadIdx.x; block < blockIdx.x && !spoiled; block += kThreads) {
    total += scan.sums[block];
  }
  total = block_prefix<kWarps>(total).total;
  for (int64_t first = 0; first < scan.span; first += kThreads) {
    const int64_t index = blockIdx.x * scan.span + first + threadIdx.x;
    const Prefix<int64_t> prefix = block_prefix<kWarps>(spoiled ? 0 : scan.at(index));
    if (index <= scan.count) scan.counts.at<int64_t>(index) = spoiled ? -1 : total + prefix.before;
    total += prefix.total;
  }
}

// Neighbouring elements of a dense row, in a warp's registers.
template <int kLoads>
class RowPiece {
 public:
  ATTENTILE_DEVICE RowPiece(const Array& elements, int64_t first, int64_t width) : first_(first) {
    with_number_type(elements.type, [&]<typename Element>() {
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        values_[load] = column_of(load) < width ? float(elements.at<Element>(column_of(load))) : 0;
      }
    });
  }

  // Of those that are not zero.
  ATTENTILE_DEVICE int count() const {
    int own = 0;
#pragma unroll
    for (const float value : values_) own += int{value != 0};
    return __reduce_add_sync(kWholeWarp, own);
  }

  ATTENTILE_DEVICE void store(const Sparse& out, Range room) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const unsigned kept = __ballot_sync(kWholeWarp, values_[load] != 0);
      const int64_t entry = room.begin + lanes_before(kept);
      if (values_[load] != 0 && entry < room.end) {
        set_entry(out, entry, static_cast<int>(column_of(load)), values_[load]);
      }
      room.begin += __popc(kept);
    }
  }

 private:
  ATTENTILE_DEVICE int64_t column_of(int load) const {
    return first_ + load * kWarpThreads + lane_index();
  }

  int64_t first_;
  float values_[kLoads];
};

// A warp takes a row.
__global__ void __launch_bounds__(kThreads) compress(const __grid_constant__ Compress step) {
  constexpr int kLoads = 8;
  const Sparse& out = step.out;
  for_each_warp_task(out.rows(), [&](int64_t row) {
    const Array elements = step.x.row(step.items.at(row / out.height).x, row % out.height);
    const Range room = step.counts ? Range{} : out.row(row);
    if (!out.holds(room)) return;
    int64_t found = 0;
    for (int64_t first = 0; first < out.width; first += kLoads * kWarpThreads) {
      const RowPiece<kLoads> piece(elements, first, out.width);
      if (!step.counts) piece.store(out, {room.begin + found, room.end});
      found += piece.count();
    }
    __syncwarp();
    finish_row(out, row, found, step.counts, lane_index(), kWarpThreads);
  });
}

// A block takes a row, for rows that are too long and too few for the kernel above.
__global__ void __launch_bounds__(kThreads)
    compress_long_rows(const __grid_constant__ Compress step) {
  constexpr int kLoads = 16;
  const Sparse& out = step.out;
  const int64_t row = blockIdx.x;
  const Array elements = step.x.row(step.items.at(row / out.height).x, row % out.height);
  const Range room = step.counts ? Range{} : out.row(row);
  if (!out.holds(room)) return;
  int64_t found = 0;
  for (int64_t base = 0; base < out.width; base += kLoads * kThreads) {
    const RowPiece<kLoads> piece(elements, base + warp_index() * kLoads * kWarpThreads, out.width);
    const int own = piece.count();
    const Prefix<int> warps = block_prefix<kWarps>(lane_index() == 0 ? own : 0);
    if (!step.counts) piece.store(out, {room.begin + found + warp_uniform(warps.before), room.end});
    found += warps.total;
  }
  __syncthreads();
  finish_row(out, row, found, step.counts, threadIdx.x, kThreads);
}

constexpr int kExpandColumns = 1024;

// A warp builds a piece of a row in shared memory, so that the result is written once.
__global__ void __launch_bounds__(kThreads) expand(const __grid_constant__ Expand step) {
  __shared__ float pieces[kWarps][kExpandColumns];
  float* const sums = pieces[warp_index()];
  const Sparse& x = step.x;
  const int64_t pieces_of_row = ceil_div<int64_t>(x.width, kExpandColumns);
  for_each_warp_task(x.rows() * pieces_of_row, [&](int64_t task) {
    const int64_t row = task / pieces_of_row;
    const int64_t first = task % pieces_of_row * kExpandColumns;
    const auto count = static_cast<int>(smaller<int64_t>(x.width - first, kExpandColumns));
    for (int index = lane_index(); index < count; index += kWarpThreads) sums[index] = 0;
    __syncwarp();

    const Range entries = x.row(row);
    const bool readable = x.holds(entries);
    bool sound = readable;
    for (int64_t base = entries.begin; readable && base < entries.end; base += kWarpThreads) {
      const int64_t entry = base + lane_index();
      const int64_t column = entry < entries.end ? x.columns.integer(entry) : kNoColumn;
      const bool wanted = entry < entries.end && column >= first && column < first + count;
      sound &= entry >= entries.end || is_below(column, x.width);
      if (!__any_sync(kWholeWarp, wanted)) continue;
      const float value = wanted ? value_at(x.values, entry) : 0;
      add_in_turns(static_cast<int>(column), wanted, [&] { sums[column - first] += value; });
    }
    sound = __all_sync(kWholeWarp, sound);
    const Array out = step.out.row(step.items.at(row / x.height).out, row % x.height);
    for (int index = lane_index(); index < count; index += kWarpThreads) {
      set_value(out, first + index, sound ? sums[index] : kNan);
    }
  });
}

ATTENTILE_DEVICE float value_in(const Sample& step, const Place& place) {
  if (place.state != Place::State::stored) return place.state == Place::State::slack ? 0 : kNan;
  const Sparse& x = step.sorted;
  if (!x.values.present()) {
    return value_at(step.dense.row(step.items.at(place.item).x, place.row), place.column);
  }
  const Range entries = x.row(place.item * x.height + place.row);
  if (!x.holds(entries)) return kNan;
  const int64_t found = x.find(entries, place.column);
  return found < 0 ? 0 : value_at(x.values, found);
}

__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ Sample step) {
  for_each_thread_task(step.out.capacity, [&](int64_t entry) {
    const Place place = step.out.place_of(entry).transposed(step.transpose);
    set_value(step.out.values, entry, value_in(step, place));
  });
}

}  // namespace

void clear_tally(Tally* tally, void* stream) {
  check(cudaMemsetAsync(tally, 0, sizeof(Tally), static_cast<cudaStream_t>(stream)),
        "clearing counters");
}

void find_faults(const Sparse& matrix, bool with_columns, Tally* tally, void* stream) {
  const FaultSearch task{matrix, with_columns ? matrix.capacity : 0, tally};
  launch_for<search_faults, 8 * kThreads>(larger(matrix.rows() + 1, task.columns), stream, task);
}

void scan_offsets(const Array& counts, int64_t count, int64_t* sums, const Tally* tally,
                  void* stream) {
  const int64_t least_span = larger<int64_t>(ceil_div<int64_t>(count + 1, kScanBlocks), 1024);
  const Scan scan{counts, count, round_up<int64_t>(least_span, kThreads), sums, tally};
  const int64_t blocks = ceil_div(count + 1, scan.span);
  if (blocks > 1) launch_kernel<sum_spans>(blocks - 1, kThreads, stream, scan);
  launch_kernel<scan_spans>(blocks, kThreads, stream, scan);
}

int64_t wait_for_total(const int64_t* last_offset, void* stream) {
  constexpr const char* kDoing = "reading the number of entries";
  auto* const own = static_cast<cudaStream_t>(stream);
  int64_t total = 0;
  check(cudaMemcpyAsync(&total, last_offset, sizeof total, cudaMemcpyDeviceToHost, own), kDoing);
  check(cudaStreamSynchronize(own), kDoing);
  return total;
}

void launch(const Compress& step, const Card& card) {
  if (step.out.width > 2048 && step.out.rows() <= 16 * card.multiprocessors) {
    launch_for<compress_long_rows, 1>(step.out.rows(), card.stream, step);
  } else {
    launch_for<compress, kWarps>(step.out.rows(), card.stream, step);
  }
  if (!step.counts) return;
  scan_offsets(step.out.row_offsets, step.out.rows(), GpuCompressScratch(step).scan_sums, nullptr,
               card.stream);
}

void launch(const Expand& step, const Card& card) {
  const int64_t pieces = step.x.rows() * ceil_div<int64_t>(step.x.width, kExpandColumns);
  launch_for<expand, kWarps>(pieces, card.stream, step);
}

void launch(const Sample& step, const Card& card) {
  launch_for<sample, kThreads>(step.out.capacity, card.stream, step);
}

}  // namespace attentile::cuda::csr_kernels
