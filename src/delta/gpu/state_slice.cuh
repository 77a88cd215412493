// The slice of a state that a block of the token kernels holds in its registers.
#pragma once

#include "base/cuda/ptx/opaque.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "delta/gpu/call.hpp"
#include "delta/token_plan.hpp"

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

// A thread's place in a slice. Neighbouring lanes must be neighbours in the state's memory, so in
// a transposed state they share columns rather than rows.
struct SlicePlace {
  bool transposed = false;
  unsigned thread = threadIdx.x;

  ATTENTILE_DEVICE int column() const {
    return (transposed ? thread / kFour : thread) % kRowThreads * kFour;
  }
  ATTENTILE_DEVICE int row_in_warp() const {
    return (transposed ? thread : thread / kRowThreads) % kFour;
  }

  // The number in the state of one of the thread's rows.
  ATTENTILE_DEVICE int row(int index) const {
    return rows_before(index) + (thread / kWarpThreads * kFour + row_in_warp()) * kFour;
  }
  ATTENTILE_DEVICE static int rows_before(int index) {
    return index / kFour * kPatchRows + index % kFour;
  }
};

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

  SlicePlace place;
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
      }(four_at(first + place.row(patch * kFour))...);
    }
  }

  // Zeros outside the matrix.
  ATTENTILE_DEVICE void load(const StateMatrix& matrix) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = {};
    move<true>(matrix);
  }

  // It leaves the slice unspecified.
  ATTENTILE_DEVICE void store(const StateMatrix& matrix) { move<false>(matrix); }

 private:
  template <bool kLoads, typename T>
  ATTENTILE_DEVICE static void transfer(T& own, float* address) {
    if constexpr (kLoads) {
      own = *reinterpret_cast<const T*>(address);
    } else {
      *reinterpret_cast<T*>(address) = own;
    }
  }

  ATTENTILE_DEVICE void transpose_patches() {
    const StateSlice before = *this;
#pragma unroll
    for (int i = 0; i < kRows * kFour; ++i) {
      const int row = i / kFour;
      rows[row][i % kFour] = before.rows[row / kFour * kFour + i % kFour][row % kFour];
    }
  }

  template <bool kLoads>
  ATTENTILE_DEVICE void move(const StateMatrix& matrix) {
    const SlicePlace own{place.transposed, fresh_thread_index()};
    const int rows_left = matrix.rows - own.row(0);
    const int columns_left = matrix.columns - own.column();
    if (rows_left <= 0 || columns_left <= 0) return;
    float* const first =
        matrix.data + own.row(0) * matrix.row_stride + own.column() * matrix.column_stride;
    const auto row_of = [](int i) { return SlicePlace::rows_before(i); };

    if (matrix.has_vectors(matrix.column_stride, matrix.row_stride, matrix.columns)) [[likely]] {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (row_of(i) < rows_left) transfer<kLoads>(rows[i], first + row_of(i) * matrix.row_stride);
      }
    } else if (matrix.has_vectors(matrix.row_stride, matrix.column_stride, matrix.rows)) {
      if (!kLoads) transpose_patches();
      float* const vectors = held(first);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = i / kFour * kPatchRows;
        float* const vector = held(vectors + row + i % kFour * matrix.column_stride);
        if (row < rows_left && i % kFour < columns_left) transfer<kLoads>(rows[i], vector);
      }
      if (kLoads) transpose_patches();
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
  ATTENTILE_DEVICE Four operator()(Four own, const SlicePlace& place) {
    auto& parts = shared_.parts[turn_ ^= 1];
#pragma unroll
    for (int i = 0; i < 2 * kFour; ++i) {
      const int step = (place.transposed ? 1 : kRowThreads) << i / kFour;
      own[i % kFour] += __shfl_xor_sync(kWholeWarp, own[i % kFour], step);
    }
    const int four = place.column() / kFour;
    if (place.row_in_warp() == 0) parts[threadIdx.x / kWarpThreads][four] = own;
    __syncthreads();
    Four total = parts[0][four];
#pragma unroll
    for (int warp = 1; warp < kGroupWarps; ++warp) {
      const Four part = parts[warp][four];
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
