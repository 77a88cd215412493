// The slice of a state that a block of the token kernels holds in its registers.
#pragma once

#include "base/cuda/ptx/barrier.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "delta/gpu/call.hpp"

namespace attentile::cuda::delta_kernels {

using delta::kPatchRows;
using delta::kSliceColumns;
using delta::kTokenThreads;

// A thread has four rows of four columns in each patch, so that it moves vectors whether the rows
// or the columns of a state are contiguous.
inline constexpr int kFour = 4;
inline constexpr int kRowThreads = kSliceColumns / kFour;

struct alignas(16) Four {
  float values[kFour];

  ATTENTILE_DEVICE float& operator[](int index) { return values[index]; }
  ATTENTILE_DEVICE float operator[](int index) const { return values[index]; }
};

ATTENTILE_DEVICE int own_column(unsigned thread = threadIdx.x) {
  return thread % kRowThreads * kFour;
}

// The number in the state of one of a thread's rows.
ATTENTILE_DEVICE int own_row(int index, unsigned thread = threadIdx.x) {
  return index / kFour * kPatchRows + thread / kRowThreads * kFour + index % kFour;
}

ATTENTILE_DEVICE Four four_at(const float* first) { return *reinterpret_cast<const Four*>(first); }

// One head's state in memory, from a slice's first column on.
struct StateMatrix {
  float* data;  // null if there is none
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int columns;

  ATTENTILE_DEVICE StateMatrix(const Call& call, const States& states, int64_t state, int head,
                               int first_column)
      : data(states.matrix(state, head)),
        row_stride(states.strides.row),
        column_stride(states.column),
        rows(states.present() ? call.key_features : 0),
        columns(call.value_features - first_column) {
    if (data != nullptr) data += first_column * column_stride;
  }

  ATTENTILE_DEVICE bool has_vectors(int64_t along, int64_t across, int length) const {
    return along == 1 && (across | length | reinterpret_cast<uintptr_t>(data) / 4) % kFour == 0;
  }
};

template <int kPatches>
struct StateSlice {
  static constexpr int kRows = kPatches * kFour;

  Four rows[kRows];

  // Calls visit(rows[i], i, first[r]...), where r is that row's number in the state.
  template <typename Visit, typename... Pointers>
  ATTENTILE_DEVICE void for_each_row(Visit visit, Pointers... first) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      [&](const auto&... fours) {
#pragma unroll
        for (int i = 0; i < kFour; ++i)
          visit(rows[patch * kFour + i], patch * kFour + i, fours[i]...);
      }(four_at(first + own_row(patch * kFour))...);
    }
  }

  // Zeros outside the matrix.
  ATTENTILE_DEVICE void load(const StateMatrix& matrix) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = {};
    move<true>(matrix);
  }

  ATTENTILE_DEVICE void store(const StateMatrix& matrix) { move<false>(matrix); }

 private:
  template <bool kLoads, typename T>
  ATTENTILE_DEVICE static void transfer(T& held, float* address) {
    if constexpr (kLoads) {
      held = *reinterpret_cast<const T*>(address);
    } else {
      *reinterpret_cast<T*>(address) = held;
    }
  }

  template <bool kLoads>
  ATTENTILE_DEVICE void move(const StateMatrix& matrix) {
    const unsigned thread = fresh_thread_index();
    const int rows_left = matrix.rows - own_row(0, thread);
    const int columns_left = matrix.columns - own_column(thread);
    if (rows_left <= 0 || columns_left <= 0) return;
    float* const first = matrix.data + own_row(0, thread) * matrix.row_stride +
                         own_column(thread) * matrix.column_stride;
    const auto row_of = [](int i) { return own_row(i, 0); };

    if (matrix.has_vectors(matrix.column_stride, matrix.row_stride, matrix.columns)) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (row_of(i) < rows_left) transfer<kLoads>(rows[i], first + row_of(i) * matrix.row_stride);
      }
    } else if (matrix.has_vectors(matrix.row_stride, matrix.column_stride, matrix.rows)) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int patch = i / kFour;
        const int column = i % kFour;
        Four* const own = rows + patch * kFour;
        Four four{{own[0][column], own[1][column], own[2][column], own[3][column]}};
        if (patch * kPatchRows < rows_left && column < columns_left) {
          transfer<kLoads>(four, first + patch * kPatchRows + column * matrix.column_stride);
        }
#pragma unroll
        for (int row = 0; row < kFour; ++row) own[row][column] = four[row];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float* element = first + row_of(i) * matrix.row_stride;
#pragma unroll
        for (int column = 0; column < kFour; ++column, element += matrix.column_stride) {
          if (row_of(i) < rows_left && column < columns_left) {
            transfer<kLoads>(rows[i][column], element);
          }
        }
      }
    }
  }
};

// Adds up each column of a slice over the block.
class ColumnSums {
 public:
  struct Shared {
    Four parts[2][kGroupWarps][kRowThreads];
  };

  ATTENTILE_DEVICE explicit ColumnSums(Shared& shared) : shared_(shared) {}

  // It is also a block barrier. Taking turns between two buffers saves a second one.
  ATTENTILE_DEVICE Four operator()(Four own) {
    auto& parts = shared_.parts[turn_ ^= 1];
#pragma unroll
    for (int i = 0; i < kFour; ++i) own[i] = warp_total(own[i], kWarpThreads, kRowThreads);
    if (lane_index() < kRowThreads) parts[threadIdx.x / kWarpThreads][lane_index()] = own;
    __syncthreads();
    Four total = parts[0][threadIdx.x % kRowThreads];
#pragma unroll
    for (int warp = 1; warp < kGroupWarps; ++warp) {
      const Four part = parts[warp][threadIdx.x % kRowThreads];
#pragma unroll
      for (int i = 0; i < kFour; ++i) total[i] += part[i];
    }
    return total;
  }

 private:
  Shared& shared_;
  int turn_ = 0;
};

}  // namespace attentile::cuda::delta_kernels
