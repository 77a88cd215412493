#include "csr/scratch.hpp"

#include <algorithm>
#include <bit>

#include "base/planning.hpp"

namespace attentile::csr {
namespace {

// Hands out the buffers of one step.
class Arena {
 public:
  Arena(std::byte* base, Scratch& owner) : buffers_{base}, owner_(owner) {}

  template <typename T>
  T* take(int64_t count, int64_t element_bytes = sizeof(T)) {
    void* const buffer = buffers_.take({count, element_bytes});
    owner_.bytes = buffers_.layout.bytes();
    return static_cast<T*>(buffer);
  }

  // Workers share no cache line.
  WorkerMemory take_for_each(int64_t workers, int64_t count, int64_t element_bytes) {
    const int64_t bytes = round_up(count * element_bytes, kWorkspaceAlignment);
    return {take<std::byte>(workers, bytes), bytes};
  }

 private:
  WorkspaceBuffers buffers_;
  Scratch& owner_;
};

int64_t wide_bytes(const Sparse& matrix) { return size_of(wide_type(matrix.values.type)); }

PackedOperand pack(const Sparse& matrix, bool with_offsets, bool with_values, Arena& arena) {
  const auto differs = [](const Array& array, ElementType type) {
    return array.type != type || array.stride != 1;
  };
  PackedOperand packed{with_offsets && differs(matrix.row_offsets, ElementType::int64),
                       differs(matrix.columns, ElementType::int32),
                       with_values && differs(matrix.values, wide_type(matrix.values.type)),
                       static_cast<int64_t*>(matrix.row_offsets.data),
                       static_cast<int32_t*>(matrix.columns.data),
                       matrix.values.data};
  if (packed.copies_offsets) packed.row_offsets = arena.take<int64_t>(matrix.rows() + 1);
  if (packed.copies_columns) packed.columns = arena.take<int32_t>(matrix.capacity);
  if (packed.copies_values)
    packed.values = arena.take<std::byte>(matrix.capacity, wide_bytes(matrix));
  return packed;
}

int64_t dense_width_within(int64_t width, int64_t entries) {
  const bool fits = width <= std::max<int64_t>(4 * entries, 1 << 16);
  return fits ? round_up(width, kMarkBlock * kMarkBlock) : 0;
}

}  // namespace

CpuExpandScratch::CpuExpandScratch(const Expand& step, int64_t workers) {
  Arena arena(step.scratch, *this);
  sums = arena.take_for_each(workers, step.x.capacity > 0 ? step.x.width : 0, wide_bytes(step.x));
}

CpuSortScratch::CpuSortScratch(const Sort& step) {
  Arena arena(step.scratch, *this);
  row_bounds = arena.take<int64_t>(step.out.rows() + 1);
  records = arena.take<std::byte>(step.x.capacity, 2 * wide_bytes(step.x));
}

CpuProductScratch::CpuProductScratch(const SparseProduct& step, int64_t workers)
    : dense_width(dense_width_within(step.y.width, step.y.capacity)),
      most_distinct(std::min(step.y.width, step.y.capacity)) {
  Arena arena(step.scratch, *this);
  x = pack(step.x, true, !step.counts, arena);
  y = pack(step.y, true, !step.counts, arena);
  const auto slots = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * most_distinct)));
  const int64_t sum_bytes = step.counts ? 0 : sizeof(double);
  ready = arena.take_for_each(workers, 1, 1);
  marks = arena.take_for_each(workers, dense_width, 1);
  block_marks = arena.take_for_each(workers, dense_width / kMarkBlock, 1);
  sums = arena.take_for_each(workers, dense_width, sum_bytes);
  keys = arena.take_for_each(workers, slots, sizeof(int32_t));
  key_sums = arena.take_for_each(workers, slots, sum_bytes);
  // Whole vectors are stored past the last entry.
  found_columns = arena.take_for_each(workers, most_distinct + kMarkBlock, sizeof(int32_t));
  found_values = arena.take_for_each(workers, most_distinct + kMarkBlock, sum_bytes);
}

CpuGradientScratch::CpuGradientScratch(const OperandGradient& step, int64_t workers)
    : dense_width(dense_width_within(step.y.width, step.y.capacity)) {
  Arena arena(step.scratch, *this);
  sums = arena.take<double>(step.out.capacity);
  ready = arena.take_for_each(workers, 1, 1);
  row = arena.take_for_each(workers, dense_width, wide_bytes(step.y));
}

GpuCompressScratch::GpuCompressScratch(const Compress& step) {
  Arena arena(step.scratch, *this);
  scan_sums = arena.take<int64_t>(step.counts ? kScanBlocks : 0);
}

GpuSortScratch::GpuSortScratch(const Sort& step)
    : chunks(ceil_div<int64_t>(step.x.capacity, kSortChunk)) {
  Arena arena(step.scratch, *this);
  tally = arena.take<Tally>(1);
  scan_sums = arena.take<int64_t>(kScanBlocks);
  digit_offsets = arena.take<int64_t>((chunks << kRadixBits) + 1);
  for (int side = 0; side < 2; ++side) {
    keys[side] = arena.take<uint64_t>(step.x.capacity + 1);
    values[side] = arena.take<float>(step.x.capacity);
  }
}

GpuProductScratch::GpuProductScratch(const SparseProduct& step, int multiprocessors)
    : blocks(std::min<int64_t>(step.out.rows(), 2 * multiprocessors)) {
  Arena arena(step.scratch, *this);
  packed = pack(step.y, false, !step.counts, arena);
  tally = arena.take<Tally>(1);
  scan_sums = arena.take<int64_t>(kScanBlocks);
  row_products = arena.take<int64_t>(step.out.rows());
  queued_rows = arena.take<int64_t>(step.out.rows(), kRowQueues * sizeof(int64_t));

  const int64_t window = std::min<int64_t>(step.out.width, kWindowColumns);
  window_words = static_cast<int>(ceil_div<int64_t>(window, 32));
  shared_slots = (kBlockAccumulatorBytes - 8 * window_words) / kSlotBytes;
  const int64_t most = std::min({window, step.y.capacity, step.out.capacity});
  const int64_t count = most <= shared_slots ? 0 : std::min(blocks * most, step.out.capacity);
  slots_of_block = count == blocks * most ? most : 0;
  totals = arena.take<unsigned long long>(count);
  peaks = arena.take<uint32_t>(count);
}

}  // namespace attentile::csr
