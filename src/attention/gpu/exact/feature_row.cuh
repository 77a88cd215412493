// Rows of features with any stride and type, and sums over them in float64, where no product of
// finite numbers overflows.
#pragma once

#include <cstdint>

#include "base/cuda/tile/numbers.cuh"
#include "base/float8.hpp"

namespace attentile::cuda::exact {

struct FeatureRow {
  void* data = nullptr;  // null if there is no such row
  int64_t step = 0;      // in elements
  int size = 0;
  ElementType type = ElementType::absent;

  ATTENTILE_DEVICE bool present() const { return data != nullptr; }
  ATTENTILE_DEVICE float operator[](int i) const {
    return type == ElementType::float8 ? from_float8(static_cast<const Float8*>(data)[i * step])
                                       : read_number(numbers(), i * step);
  }
  ATTENTILE_DEVICE void write(int i, float value) const {
    write_number(numbers(), i * step, value);
  }

  ATTENTILE_DEVICE FeatureRow only_if(bool wanted) const {
    return {wanted ? data : nullptr, step, size, type};
  }

  ATTENTILE_DEVICE bool starts_with_nan() const {
    return present() && size > 0 && isnan((*this)[0]);
  }

  ATTENTILE_DEVICE bool in_vectors() const {
    return step == 1 && reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0;
  }

 private:
  ATTENTILE_DEVICE Numbers numbers() const { return {.data = data, .type = type}; }
};

// For one lane, and rows of the same size.
inline __device__ __attribute__((noinline)) double dot(FeatureRow a, FeatureRow b) {
  double sum = 0;
  int done = 0;
  if (a.type == b.type && a.in_vectors() && b.in_vectors()) {
    with_number_type(a.type, [&]<typename Element>() {
      using Elements = Vector<Element>;
#pragma unroll 4
      for (; done + Elements::kWidth <= a.size; done += Elements::kWidth) {
        const Elements x = static_cast<const Elements*>(a.data)[done / Elements::kWidth];
        const Elements y = static_cast<const Elements*>(b.data)[done / Elements::kWidth];
#pragma unroll
        for (int i = 0; i < Elements::kWidth; ++i) {
          sum += double{static_cast<float>(x.elements[i])} * static_cast<float>(y.elements[i]);
        }
      }
    });
  }
#pragma unroll 1
  for (; done < a.size; ++done) sum += double{a[done]} * b[done];
  return sum;
}

ATTENTILE_DEVICE bool is_finite(const FeatureRow& row) { return isfinite(dot(row, row)); }

// A weighted sum of rows, of which each lane of a warp keeps four columns.
class ColumnSums {
 public:
  static constexpr int kWidth = 4;
  static constexpr int kWarpColumns = kWidth * kWarpThreads;

  // This lane's columns start at `first`, and those from `size` on do not exist.
  ATTENTILE_DEVICE ColumnSums(int first, int size) : first_(first), count_(size - first) {}

  // Every lane brings one row, which may be absent, and its factor.
  ATTENTILE_DEVICE void add(const FeatureRow& row, double factor) {
    constexpr int kBatch = 8;  // rows whose loads are in flight together
    const auto own = reinterpret_cast<uintptr_t>(row.data);
    with_number_type(row.type, [&]<typename Element>() {
#pragma unroll 1
      for (int first = 0; first < kWarpThreads; first += kBatch) {
        Element terms[kBatch][kWidth];
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const auto* const source =
              reinterpret_cast<const Element*>(__shfl_sync(kWholeWarp, own, first + j));
          const int count = source == nullptr ? 0 : count_;
#pragma unroll
          for (int i = 0; i < kWidth; ++i)
            terms[j][i] = i < count ? source[(first_ + i) * row.step] : Element{};
        }
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const double weight = __shfl_sync(kWholeWarp, factor, first + j);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) sums_[i] += weight * static_cast<float>(terms[j][i]);
        }
      }
    });
  }

  // The same for rows of float8.
  ATTENTILE_DEVICE void add_float8(const FeatureRow& row, double factor) {
#pragma unroll 2
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      const auto* const source = reinterpret_cast<const Float8*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(row.data), lane));
      const double weight = __shfl_sync(kWholeWarp, factor, lane);
      const int count = source == nullptr ? 0 : count_;
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        sums_[i] += weight * from_float8(i < count ? source[(first_ + i) * row.step] : Float8{});
    }
  }

  ATTENTILE_DEVICE void multiply(double factor) {
#pragma unroll
    for (double& sum : sums_) sum *= factor;
  }

  // For the whole warp. No further term can change such sums.
  ATTENTILE_DEVICE bool all_nan() const {
    bool own = true;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) own &= i >= count_ || isnan(sums_[i]);
    return __all_sync(kWholeWarp, own);
  }

  ATTENTILE_DEVICE void write(const FeatureRow& target) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count_) target.write(first_ + i, static_cast<float>(sums_[i]));
    }
  }

  // Leaves the target's finite elements as they are.
  ATTENTILE_DEVICE void repair(const FeatureRow& target) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count_ && !isfinite(target[first_ + i]))
        target.write(first_ + i, static_cast<float>(sums_[i]));
    }
  }

 private:
  int first_;
  int count_;
  double sums_[kWidth] = {};
};

// Calls fill(sums) for as many columns at a time as a warp holds, and writes them.
template <typename Fill>
ATTENTILE_DEVICE void compute_row(const FeatureRow& target, Fill fill) {
  int first = 0;
  do {
    ColumnSums sums(first + lane_index() * ColumnSums::kWidth, target.size);
    fill(sums);
    sums.write(target);
  } while ((first += ColumnSums::kWarpColumns) < target.size);
}

}  // namespace attentile::cuda::exact
