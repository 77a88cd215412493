// Reads a dense mask or bias once, and leaves what the attention kernels need in order to skip it:
// each row's bounding range, flags for each cell, and a mask's bits.
#include "attention/gpu/passes.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda {
namespace {

// A block takes a strip of 64 rows, a chunk of keys at a time.
constexpr int kWarps = 16;
constexpr int kWarpRows = Scan::kCell / kWarps;
constexpr int kLaneKeys = 16;
constexpr int kChunkKeys = kLaneKeys * kWarpThreads;
constexpr int kChunkCells = kChunkKeys / Scan::kCell;
constexpr int kCellLanes = Scan::kCell / kLaneKeys;

struct ScanParameters {
  Numbers source;
  bool vectors;  // rows are contiguous and aligned
  int heads, rows, columns, cell_rows, cell_columns;
  int keys;  // more than `columns` if the source broadcasts over keys
  uint8_t* cells;
  Range<int>* bounding_ranges;
  uint16_t* bits;
};

// A bit for each of a lane's keys.
struct Reading {
  uint32_t visible = 0;
  uint32_t matters = 0;  // false in a mask, or other than zero in a bias
};

template <typename T>
ATTENTILE_DEVICE void note(Reading& reading, int index, T element) {
  const auto value = static_cast<float>(element);
  constexpr bool kIsMask = sizeof(T) == 1;
  reading.visible |= uint32_t{value != (kIsMask ? 0 : -kInfinity)} << index;
  reading.matters |= uint32_t{kIsMask ? value == 0 : value != 0} << index;
}

template <typename T>
ATTENTILE_DEVICE Reading read_vectors(const uint4 (&vectors)[sizeof(T)]) {
  Reading reading;
  if constexpr (sizeof(T) == 1) {
    const uint32_t words[] = {vectors[0].x, vectors[0].y, vectors[0].z, vectors[0].w};
#pragma unroll
    for (int i = 0; i < kLaneKeys / 4; ++i) {
      // The top bit of each byte that is not zero; the product gathers the four in the top nibble.
      const uint32_t set = (words[i] | ((words[i] & 0x7f7f7f7fU) + 0x7f7f7f7fU)) & 0x80808080U;
      reading.visible |= set * 0x00204081U >> 28 << 4 * i;
    }
    reading.matters = reading.visible ^ 0xffffU;
  } else {
    T elements[kLaneKeys];
    memcpy(elements, vectors, sizeof(elements));
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) note(reading, i, elements[i]);
  }
  return reading;
}

// Reads `count` keys of several rows. Rows past the last repeat it.
template <typename T, int kRows>
ATTENTILE_DEVICE void read_rows(Reading (&readings)[kRows], const ScanParameters& parameters,
                                const T* matrix, int first_row, int key, int count) {
  const auto first = [&](int r) {
    return matrix +
           parameters.source.offset(0, 0, smaller(first_row + r, parameters.rows - 1), key);
  };
  if (parameters.vectors && count == kLaneKeys) {
    // No branch lies between these loads, so that all are in flight at once.
    uint4 vectors[kRows][sizeof(T)];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < sizeof(T); ++i)
        vectors[r][i] = __ldg(reinterpret_cast<const uint4*>(first(r)) + i);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) readings[r] = read_vectors<T>(vectors[r]);
    return;
  }
#pragma unroll
  for (Reading& reading : readings) reading = {};
#pragma unroll 2
  for (int i = 0; i < count; ++i) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) note(readings[r], i, first(r)[i * parameters.source.column]);
  }
}

// Two bits of CellFlags for each cell of a chunk, over the whole warp.
ATTENTILE_DEVICE uint32_t chunk_flags(Reading reading) {
  const uint32_t own =
      (reading.visible != 0 ? Scan::kVisible : 0) | (reading.matters != 0 ? Scan::kMatters : 0);
  return __reduce_or_sync(kWholeWarp, own << lane_index() / kCellLanes * 2);
}

// One lane's view of one row.
struct RowSummary {
  Range<int> bounds;
  int visible = 0;

  ATTENTILE_DEVICE void add(int first_key, uint32_t bits) {
    if (bits == 0) return;
    bounds = {visible == 0 ? first_key + __ffs(bits) - 1 : bounds.begin,
              first_key + 32 - __clz(bits)};
    visible += __popc(bits);
  }
};

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 2)
    attention_scan(const __grid_constant__ ScanParameters parameters) {
  constexpr bool kIsMask = sizeof(T) == 1;
  __shared__ uint32_t warp_flags[2][kWarps];
  const int warp = threadIdx.x / kWarpThreads;
  const int matrix = blockIdx.x / parameters.cell_rows;
  const int strip_row = blockIdx.x % parameters.cell_rows * Scan::kCell;
  const int first_row = strip_row + warp * kWarpRows;
  const int64_t first_result_row = int64_t{matrix} * parameters.rows + first_row;
  uint8_t* const cells = parameters.cells + int64_t{blockIdx.x} * parameters.cell_columns;
  const T* const source =
      static_cast<const T*>(parameters.source.data) +
      parameters.source.offset(matrix / parameters.heads, matrix % parameters.heads, 0);

  RowSummary rows[kWarpRows];
  bool only_hides = true;  // nothing visible is changed
  for (int chunk = 0; chunk * kChunkKeys < parameters.columns; ++chunk) {
    const int key = chunk * kChunkKeys + lane_index() * kLaneKeys;
    const int count = clamped(parameters.columns - key, 0, kLaneKeys);
    Reading all;
    bool settled = false;
    if constexpr (!kIsMask) {
      // A true bias gives itself away in one row, and then the other 63 need not be read. One
      // element of each still is, so that a row of padding keeps its empty bounding range.
      const int row = smaller(first_row + lane_index() % kWarpRows, parameters.rows - 1);
      const float probe = source[parameters.source.offset(0, 0, row, chunk * kChunkKeys)];
      Reading sample[1];
      read_rows(sample, parameters, source, strip_row, key, count);
      all = sample[0];
      settled = __all_sync(kWholeWarp, probe != -kInfinity && __popc(all.visible) == count &&
                                           (all.matters != 0 || count == 0));
    }
    if (settled) {
      only_hides = false;
#pragma unroll
      for (RowSummary& row : rows) row.add(key, all.visible);
    } else {
      constexpr int kBatch = kWarpRows / sizeof(T);
      Reading readings[kBatch];
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        if (first_row + r >= parameters.rows) break;
        if (r % kBatch == 0) read_rows(readings, parameters, source, first_row + r, key, count);
        const Reading reading = readings[r % kBatch];
        rows[r].add(key, reading.visible);
        all = {all.visible | reading.visible, all.matters | reading.matters};
        only_hides &= (reading.visible & reading.matters) == 0;
        if (kIsMask && key < parameters.cell_columns * Scan::kCell) {
          parameters.bits[(first_result_row + r) * parameters.cell_columns * kCellLanes +
                          key / kLaneKeys] = reading.visible;
        }
      }
    }
    const uint32_t flags = chunk_flags(all);
    if (lane_index() == 0) warp_flags[chunk % 2][warp] = flags;
    __syncthreads();
    const int cell = chunk * kChunkCells + threadIdx.x;
    if (threadIdx.x < kChunkCells && cell < parameters.cell_columns) {
      uint32_t merged = 0;
#pragma unroll
      for (const uint32_t part : warp_flags[chunk % 2]) merged |= part;
      cells[cell] = merged >> threadIdx.x * 2 & 3;
    }
  }

#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    Range<int> bounds = warp_bounding_range(rows[r].bounds);
    only_hides &= __reduce_add_sync(kWholeWarp, rows[r].visible) == bounds.size();
    if (bounds.end == parameters.columns) bounds.end = parameters.keys;
    if (lane_index() == 0 && first_row + r < parameters.rows)
      parameters.bounding_ranges[first_result_row + r] = bounds;
  }
  // Causal, window, padding and document masks leave each row one run, which its bounding range
  // describes.
  if (__syncthreads_and(only_hides) != 0) {
    for (int cell = threadIdx.x; cell < parameters.cell_columns; cell += blockDim.x)
      cells[cell] &= Scan::kVisible;
  }
}

template <typename T>
void launch_scan(const LaunchArguments& args, const ScanPlan& scan, void* data,
                 const Layout& layout) {
  const Numbers source = args.numbers(data, layout);
  const int64_t strides = source.strides.batch | source.strides.head | source.strides.row;
  const ScanParameters parameters{source,
                                  source.column == 1 && strides % Vector<T>::kWidth == 0 &&
                                      reinterpret_cast<uintptr_t>(data) % sizeof(Vector<T>) == 0,
                                  static_cast<int>(scan.heads),
                                  static_cast<int>(scan.rows),
                                  static_cast<int>(scan.columns),
                                  static_cast<int>(scan.cell_rows()),
                                  static_cast<int>(scan.cell_columns()),
                                  static_cast<int>(args.problem.keys),
                                  args.scratch<uint8_t>(scan.cells_offset),
                                  args.scratch<Range<int>>(scan.bounding_ranges_offset),
                                  args.scratch<uint16_t>(scan.bits_offset.value_or(0))};
  launch_kernel<attention_scan<T>>(scan.items * scan.heads * scan.cell_rows(),
                                   kWarps * kWarpThreads, args.stream, parameters);
}

}  // namespace

void launch_scans(const LaunchArguments& args) {
  const AttentionOperands<Layout>& layouts = args.problem.layouts;
  if (args.plan.mask_scan)
    launch_scan<uint8_t>(args, *args.plan.mask_scan, args.data.mask, layouts.mask);
  if (args.plan.bias_scan) {
    with_any_element(layouts.bias.type, [&]<typename Element>() {
      launch_scan<Element>(args, *args.plan.bias_scan, args.data.bias, layouts.bias);
    });
  }
}

}  // namespace attentile::cuda
