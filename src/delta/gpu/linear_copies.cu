// A warp takes a few neighbouring rows of one head.
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/feature_maps.cuh"
#include "base/cuda/tile/float_vectors.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "delta/gpu/linear_copies.hpp"

namespace attentile::cuda::delta_kernels {
namespace {

constexpr int kRowLanes = 4;
constexpr int kWarpRows = kWarpThreads / kRowLanes;
constexpr int kWidth = 8;  // the columns that a lane takes at once

// The rest of one row of a tensor.
struct Row {
  Numbers numbers;

  ATTENTILE_DEVICE Row(const Tensor& tensor, int64_t item_offset, int64_t head, int64_t row) {
    const Layout& layout = tensor.layout;
    if (tensor.data == nullptr) return;
    const int64_t offset = item_offset + head * layout.head + row * layout.row;
    numbers = {static_cast<char*>(tensor.data) + offset * size_of(layout.type),
               {},
               layout.column,
               layout.type};
  }

  ATTENTILE_DEVICE float first() const { return numbers.present() ? read_number(numbers, 0) : 0; }

  // Zeros from column `columns` on.
  ATTENTILE_DEVICE void read(int column, int columns, float (&values)[kWidth]) const {
    with_number_type(numbers.type, [&]<typename Element>() {
      load_strided(static_cast<const Element*>(numbers.data) + column * numbers.column,
                   numbers.column, numbers.present() ? columns - column : 0, values);
    });
  }

  ATTENTILE_DEVICE void write(int column, int columns, const float (&values)[kWidth]) const {
    with_number_type(numbers.type, [&]<typename Element>() {
      store_strided(static_cast<Element*>(numbers.data) + column * numbers.column, numbers.column,
                    columns - column, values);
    });
  }
};

__device__ __attribute__((noinline)) int64_t offset_of(const Tensor& tensor,
                                                       const BatchShape& batch, int64_t item) {
  return batch.axes == 1 ? item * tensor.layout.batch[0] : tensor.layout.batch_offset(batch, item);
}

// Calls visit(item, head, row) in whole warps, so the row may lie past the last.
template <typename Visit>
ATTENTILE_DEVICE void for_each_row(int64_t items, int64_t heads, int64_t rows, Visit visit) {
  const int64_t runs = ceil_div<int64_t>(rows, kWarpRows);
  for_each_warp_task(items * runs * heads, [&](int64_t task) {
    const int64_t run = task / heads;
    const int64_t item = run / runs;
    visit(item, task - run * heads, (run - item * runs) * kWarpRows + lane_index() / kRowLanes);
  });
}

// 1 for a row that counts, 0 for one past its length, and NaN if the length is out of range.
ATTENTILE_DEVICE float share_of(const LinearCopy& copy, int64_t item_offset, int64_t row) {
  if (copy.key_lengths.data == nullptr) return 1;
  const int64_t length = copy.key_lengths.layout.type == ElementType::int64
                             ? static_cast<const int64_t*>(copy.key_lengths.data)[item_offset]
                             : static_cast<const int32_t*>(copy.key_lengths.data)[item_offset];
  return length < 0 || length > copy.rows ? NAN : row < length ? 1 : 0;
}

// A row that sees nothing stays zero, and a denominator that has overflowed gives NaN.
ATTENTILE_DEVICE float reciprocal_or_zero(float denominator) {
  return denominator == 0 ? 0 : 1 / denominator + 0 * denominator;
}

ATTENTILE_DEVICE int first_column() { return lane_index() % kRowLanes * kWidth; }

__global__ void __launch_bounds__(kLoopThreads)
    copy_in_kernel(const __grid_constant__ LinearCopy copy) {
  for_each_row(
      copy.batch.count(), copy.heads, copy.rows, [&](int64_t item, int64_t head, int64_t at) {
        const int64_t row = smaller(at, copy.rows - 1);
        const int own_head = static_cast<int>(head) / copy.group;
        const auto row_of = [&](const Tensor& tensor, int64_t in_head) {
          return Row(tensor, offset_of(tensor, copy.batch, item), in_head, row);
        };
        const Row source = row_of(copy.caller, own_head);
        float factor = share_of(copy, offset_of(copy.key_lengths, copy.batch, item), row);
        if (copy.first_only && own_head * copy.group != head) factor = 0;
        float extra = copy.extra;
        if (copy.sums.data != nullptr) extra = row_of(copy.sums, own_head).first();
        if (copy.divides) {
          const Row out = row_of(copy.out, head);
#pragma unroll 1
          for (int column = lane_index() % kRowLanes; column < copy.columns; column += kRowLanes) {
            extra -= read_number(out.numbers, column * out.numbers.column) *
                     read_number(source.numbers, column * source.numbers.column);
          }
          extra = warp_total(extra, kRowLanes);
          factor = reciprocal_or_zero(row_of(copy.denominators, head).first());
        }
        // The stand-in's padding is filled too.
        const Row target = row_of(copy.stand_in, head);
        const int pitch = static_cast<int>(copy.stand_in.layout.row);
#pragma unroll 1
        for (int column = first_column(); at == row && column < pitch;
             column += kRowLanes * kWidth) {
          float values[kWidth];
          source.read(column, copy.columns, values);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            const float rest = column + i == copy.columns && copy.has_extra ? extra : 0;
            const float value = column + i < copy.columns ? mapped(copy.map, values[i]) : rest;
            values[i] = factor == 0 ? 0 : value * factor;
          }
          target.write(column, pitch, values);
        }
      });
}

struct CopyOut {
  LinearCopy copy;
  BatchShape kept;    // the batch axes that the caller's tensor has; size 1 on the others
  BatchShape summed;  // the other way round
};

__global__ void __launch_bounds__(kLoopThreads, 2)
    copy_out_kernel(const __grid_constant__ CopyOut parameters) {
  const LinearCopy& copy = parameters.copy;
  const auto run = [&](int64_t item, int64_t head, int64_t row) {
    if (row >= copy.rows) return;
    const auto kept = [&](const Tensor& tensor) {
      return offset_of(tensor, parameters.kept, item);
    };
    const int64_t first_part = kept(copy.stand_in);
    const int64_t first_length = kept(copy.key_lengths);
    const Row target(copy.caller, kept(copy.caller), head, row);
    const Row input(copy.mapped_input, kept(copy.mapped_input), head, row);
    float factor = 1;
    if (copy.divides) {
      const Row sums(copy.stand_in, first_part, head, row);
      const float denominator = read_number(sums.numbers, copy.columns) + copy.eps;
      const Row saved(copy.denominators, kept(copy.denominators), head, row);
      if (saved.numbers.present()) write_number(saved.numbers, 0, denominator);
      factor = reciprocal_or_zero(denominator);
    }
    const int64_t items = parameters.summed.count();
#pragma unroll 1
    for (int column = first_column(); column < copy.columns; column += kRowLanes * kWidth) {
      float sums[kWidth] = {};
      float values[kWidth];
#pragma unroll 1
      for (int64_t other = 0; other < items; ++other) {
        const auto summed = [&](const Tensor& tensor) {
          return other == 0 ? 0 : offset_of(tensor, parameters.summed, other);
        };
        if (share_of(copy, first_length + summed(copy.key_lengths), row) == 0) continue;
        const int64_t part = first_part + summed(copy.stand_in);
#pragma unroll 1
        for (int member = 0; member < (copy.first_only ? 1 : copy.group); ++member) {
          Row(copy.stand_in, part, head * copy.group + member, row)
              .read(column, copy.columns, values);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) sums[i] += values[i] * factor;
        }
      }
      if (copy.map != FeatureMap::none) {
        input.read(column, copy.columns, values);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i] = times_slope(copy.map, sums[i], values[i]);
      }
      target.write(column, copy.columns, sums);
    }
  };
  for_each_row(parameters.kept.count(), copy.heads / copy.group, copy.rows, run);
}

int64_t warps_for(const BatchShape& batch, int64_t heads, int64_t rows) {
  return batch.count() * heads * ceil_div<int64_t>(rows, kWarpRows);
}

}  // namespace

void launch_copy_in(const LinearCopy& copy, void* stream) {
  launch_for<copy_in_kernel, kLoopThreads / kWarpThreads>(
      warps_for(copy.batch, copy.heads, copy.rows), stream, copy);
}

void launch_copy_out(const LinearCopy& copy, void* stream) {
  CopyOut parameters{copy, copy.batch, copy.batch};
  for (int axis = 0; axis < copy.batch.axes; ++axis) {
    const bool broadcasts = copy.is_gradient && copy.caller.layout.batch[axis] == 0;
    (broadcasts ? parameters.kept : parameters.summed).sizes[axis] = 1;
  }
  launch_for<copy_out_kernel, kLoopThreads / kWarpThreads>(
      warps_for(parameters.kept, copy.heads / copy.group, copy.rows), stream, parameters);
}

}  // namespace attentile::cuda::delta_kernels
