// Sorts a whole batch's entries by a stable radix sort, and adds neighbours that share a place. The
// time does not depend on how the entries are spread over the rows.
#include <bit>

#include "csr/gpu/launches.hpp"
#include "csr/gpu/threads.cuh"

namespace attentile::cuda::csr_kernels {
namespace {

constexpr int kDigits = 1 << kRadixBits;
static_assert(kDigits == kThreads, "a thread looks after one digit");
constexpr int kThreadKeys = kSortChunk / kThreads;

// For slack. It comes last in the input, and so stays behind even the keys that share all its
// digits.
constexpr uint64_t kLastKey = ~uint64_t{0};

// A key holds the result's row above its column. A pass moves the first keys and values to the
// second, and its digit offsets are [digit][chunk].
struct SortPass : GpuSortScratch {
  Sort step;
  int column_bits;
  int shift;

  ATTENTILE_DEVICE int digit_of(uint64_t key) const { return key >> shift & (kDigits - 1); }
  ATTENTILE_DEVICE uint64_t row_key(int64_t row) const {
    return static_cast<uint64_t>(row) << column_bits;
  }
  ATTENTILE_DEVICE Range chunk(int64_t index) const {
    return {index * kSortChunk, smaller(index * kSortChunk + kSortChunk, step.x.capacity)};
  }

  // Once the keys are sorted, the second ones hold the result's entry for each.
  ATTENTILE_HOST_DEVICE Array targets() const { return {keys[1], 1, ElementType::int64}; }
  ATTENTILE_DEVICE bool starts_entry(int64_t index) const {
    return keys[0][index] != kLastKey && (index == 0 || keys[0][index - 1] != keys[0][index]);
  }
};

__global__ void __launch_bounds__(kThreads) make_keys(const __grid_constant__ SortPass pass) {
  const Sort& step = pass.step;
  for_each_thread_task(step.x.capacity, [&](int64_t entry) {
    const Place place = step.x.place_of(entry).transposed(step.transpose);
    if (place.state == Place::State::bad) pass.tally->faults = 1;
    pass.keys[0][entry] =
        place.state == Place::State::stored
            ? pass.row_key(place.item * step.out.height + place.row) | place.column
            : kLastKey;
    pass.values[0][entry] = value_at(step.x.values, entry);
  });
}

__global__ void __launch_bounds__(kThreads) count_digits(const __grid_constant__ SortPass pass) {
  __shared__ int counts[kDigits];
  for (int64_t chunk = blockIdx.x; chunk < pass.chunks; chunk += gridDim.x) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    const Range range = pass.chunk(chunk);
    int digits[kThreadKeys];
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int64_t index = range.begin + i * kThreads + threadIdx.x;
      digits[i] = index < range.end ? pass.digit_of(pass.keys[0][index]) : -1;
    }
#pragma unroll
    for (const int digit : digits) {
      if (digit >= 0) atomicAdd(counts + digit, 1);
    }
    __syncthreads();
    pass.digit_offsets[threadIdx.x * pass.chunks + chunk] = counts[threadIdx.x];
  }
}

// The lanes that have the same digit. A vote for each bit is faster than match.any.
ATTENTILE_DEVICE unsigned lanes_with(int digit) {
  unsigned same = kWholeWarp;
#pragma unroll
  for (int bit = 1; bit < kDigits; bit *= 2) {
    const unsigned set = __ballot_sync(kWholeWarp, digit & bit);
    same &= digit & bit ? set : ~set;
  }
  return same;
}

// A block sorts its chunk in shared memory first, so that the keys of a digit leave side by side.
__global__ void __launch_bounds__(kThreads) move_by_digit(const __grid_constant__ SortPass pass) {
  __shared__ int cursors[kWarps][kDigits];
  __shared__ int64_t shifts[kDigits];  // from a place in the sorted chunk to one among all keys
  __shared__ uint64_t sorted_keys[kSortChunk];
  __shared__ float sorted_values[kSortChunk];
  const int warp = warp_index();
  for (int64_t chunk = blockIdx.x; chunk < pass.chunks; chunk += gridDim.x) {
    const Range range = pass.chunk(chunk);
    const int64_t digit_offset = pass.digit_offsets[threadIdx.x * pass.chunks + chunk];
    uint64_t keys[kThreadKeys];
    float values[kThreadKeys];
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int64_t index = range.begin + (warp * kThreadKeys + i) * kWarpThreads + lane_index();
      keys[i] = index < range.end ? pass.keys[0][index] : kLastKey;
      values[i] = index < range.end ? pass.values[0][index] : 0;
    }
    for (auto& own : cursors) own[threadIdx.x] = 0;
    __syncthreads();

    int ranks[kThreadKeys];  // among the warp's keys of the same digit
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int digit = pass.digit_of(keys[i]);
      const unsigned same = lanes_with(digit);
      ranks[i] = cursors[warp][digit] + lanes_before(same);
      __syncwarp();
      if (lanes_before(same) == 0) cursors[warp][digit] = ranks[i] + __popc(same);
      __syncwarp();
    }
    __syncthreads();

    int count = 0;
    for (const auto& own : cursors) count += own[threadIdx.x];
    int place = block_prefix<kWarps>(count).before;
    shifts[threadIdx.x] = digit_offset - place;
    for (auto& own : cursors) {
      const int keys_of_warp = own[threadIdx.x];
      own[threadIdx.x] = place;
      place += keys_of_warp;
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int target = cursors[warp][pass.digit_of(keys[i])] + ranks[i];
      sorted_keys[target] = keys[i];
      sorted_values[target] = values[i];
    }
    __syncthreads();
    for (int index = threadIdx.x; index < range.size(); index += kThreads) {
      const int64_t target = index + shifts[pass.digit_of(sorted_keys[index])];
      pass.keys[1][target] = sorted_keys[index];
      pass.values[1][target] = sorted_values[index];
    }
  }
}

__global__ void __launch_bounds__(kThreads) mark_entries(const __grid_constant__ SortPass pass) {
  for_each_thread_task(pass.step.x.capacity, [&](int64_t index) {
    pass.targets().at<int64_t>(index) = pass.starts_entry(index) ? 1 : 0;
  });
}

__global__ void __launch_bounds__(kThreads) write_result(const __grid_constant__ SortPass pass) {
  const Sparse& out = pass.step.out;
  const int64_t count = pass.step.x.capacity;
  for_each_thread_task(out.rows() + 1, [&](int64_t row) {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
      const int64_t middle = low + (high - low) / 2;
      if (pass.keys[0][middle] < pass.row_key(row)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    out.row_offsets.at<int64_t>(row) = pass.targets().at<int64_t>(low);
  });
  if (pass.tally->faults != 0) return spoil_entries(out);

  for_each_thread_task(count, [&](int64_t index) {
    if (!pass.starts_entry(index)) return;
    const uint64_t key = pass.keys[0][index];
    double sum = pass.values[0][index];
    for (int64_t next = index + 1; next < count && pass.keys[0][next] == key; ++next) {
      sum += pass.values[0][next];
    }
    set_entry(out, pass.targets().at<int64_t>(index), static_cast<int>(key & (pass.row_key(1) - 1)),
              static_cast<float>(sum));
  });
}

int bits_for(int64_t largest) {
  return 64 - std::countl_zero(static_cast<uint64_t>(larger<int64_t>(largest, 0)));
}

}  // namespace

void launch(const Sort& step, const Card& card) {
  void* const stream = card.stream;
  const int64_t count = step.x.capacity;
  const bool from_csr = !step.x.coordinates.present();
  SortPass pass{GpuSortScratch(step), step, bits_for(step.out.width - 1), 0};
  clear_tally(pass.tally, stream);
  if (from_csr) find_faults(step.x, false, pass.tally, stream);
  launch_for<make_keys, kThreads>(count, stream, pass);

  // A CSR matrix's entries are already in the order of its transpose's columns.
  if (from_csr && step.transpose) pass.shift = pass.column_bits;
  const int key_bits = pass.column_bits + bits_for(step.out.rows() - 1);
  for (; count > 0 && pass.shift < key_bits; pass.shift += kRadixBits) {
    launch_for<count_digits, 1>(pass.chunks, stream, pass);
    scan_offsets({pass.digit_offsets, 1, ElementType::int64}, pass.chunks * kDigits, pass.scan_sums,
                 nullptr, stream);
    launch_for<move_by_digit, 1>(pass.chunks, stream, pass);
    std::swap(pass.keys[0], pass.keys[1]);
    std::swap(pass.values[0], pass.values[1]);
  }
  launch_for<mark_entries, kThreads>(count, stream, pass);
  scan_offsets(pass.targets(), count, pass.scan_sums, pass.tally, stream);
  launch_for<write_result, kThreads>(larger(count, step.out.rows() + 1), stream, pass);
}

}  // namespace attentile::cuda::csr_kernels
