// A batch of small matrix products, in float32 on the ordinary cores.
#include "attention/gpu/alarm.cuh"
#include "attention/portable/unfused/launches.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda::unfused {
namespace {

constexpr int kDepth = kUnfusedDepth;
constexpr int kWidth = kUnfusedWidth;

struct ProductParameters : Product {
  Divisor tiles_across;
  Divisor tiles_down;
  Divisor splits;
  Divisor groups;
  int split_depth;  // a multiple of kDepth
};

// One matrix of a tensor. A result has `parts` of them for each head.
struct Matrix {
  const Matrices& tensor;
  int64_t origin;
  int64_t head_stride;

  ATTENTILE_DEVICE Matrix(const Matrices& of, int item, int group, int part = 0, int parts = 1)
      : tensor(of),
        origin(of.strides.offset(
            item, of.groups_per_head.divide(group).quotient * of.heads_per_group * parts + part,
            0)),
        head_stride(of.strides.head * parts) {}

  ATTENTILE_DEVICE int64_t offset(int row, int column) const {
    const auto [head, own_row] = tensor.rows_per_head.divide(row);
    return origin + head * head_stride + own_row * tensor.strides.row + column;
  }
};

// kDepth terms for each of kExtent rows, or columns, of the result. The padding spreads a
// transposed store over the banks.
template <int kExtent>
struct alignas(16) Panel {
  float terms[kDepth][kExtent + kWidth];
};

// Brings one operand's panels to shared memory, by way of registers.
template <int kExtent, int kThreads>
class PanelLoader {
 public:
  ATTENTILE_DEVICE PanelLoader(const Matrix& matrix, bool sums_rows, int first)
      : matrix_(matrix), sums_rows_(sums_rows), first_(first) {}

  ATTENTILE_DEVICE void fetch(int first_term) {
    const Matrices& tensor = matrix_.tensor;
    const int column = (sums_rows_ ? first_ : first_term) + own_column();
    const int rows = column < tensor.columns ? tensor.rows : 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int row = (sums_rows_ ? first_term : first_) + own_row(i);
      const int64_t offset = matrix_.offset(row, column);
      vectors_[i] = {};
      if (row < rows && tensor.type == ElementType::float32) {
        vectors_[i] =
            *reinterpret_cast<const uint4*>(static_cast<const float*>(tensor.data) + offset);
      } else if (row < rows) {
        const uint2 halves =
            *reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(tensor.data) + offset);
        vectors_[i].x = halves.x;
        vectors_[i].y = halves.y;
      }
    }
  }

  ATTENTILE_DEVICE void store(Panel<kExtent>& panel) {
    if (matrix_.tensor.type == ElementType::float16) widen<Float16>();
    if (matrix_.tensor.type == ElementType::bfloat16) widen<BFloat16>();
    if (sums_rows_) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        *reinterpret_cast<uint4*>(&panel.terms[own_row(i)][own_column()]) = vectors_[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t words[] = {vectors_[i].x, vectors_[i].y, vectors_[i].z, vectors_[i].w};
#pragma unroll
      for (int j = 0; j < kWidth; ++j)
        panel.terms[own_column() + j][own_row(i)] = __uint_as_float(words[j]);
    }
  }

 private:
  static constexpr int kVectors = kExtent * kDepth / kWidth / kThreads;

  // In the panel as the tensor has it.
  ATTENTILE_DEVICE int own_column() const {
    return sums_rows_ ? threadIdx.x * kWidth % kExtent : threadIdx.x * kWidth % kDepth;
  }
  ATTENTILE_DEVICE int own_row(int i) const {
    const unsigned place = (i * kThreads + threadIdx.x) * kWidth;
    return sums_rows_ ? place / kExtent : place / kDepth;
  }

  template <typename Element>
  ATTENTILE_DEVICE void widen() {
#pragma unroll
    for (uint4& vector : vectors_) {
      const float2 low = unpack_pair<Element>(vector.x);
      const float2 high = unpack_pair<Element>(vector.y);
      vector = {__float_as_uint(low.x), __float_as_uint(low.y), __float_as_uint(high.x),
                __float_as_uint(high.y)};
    }
  }

  const Matrix matrix_;
  const bool sums_rows_;
  const int first_;
  uint4 vectors_[kVectors];
};

// A block computes one tile, and a thread kOwnRows by kWidth of that.
template <int kTile>
class TileProduct {
  static constexpr int kRows = kUnfusedTiles[kTile].rows;
  static constexpr int kColumns = kUnfusedTiles[kTile].columns;

 public:
  static constexpr int kThreads = kUnfusedTiles[kTile].threads;

  struct Shared {
    Panel<kRows> left;
    Panel<kColumns> right;
  };

  ATTENTILE_DEVICE TileProduct(Shared& shared, const ProductParameters& parameters)
      : shared_(shared), parameters_(parameters) {
    int index = blockIdx.x;
    const auto take = [&](const Divisor& count) {
      const auto [rest, place] = count.divide(index);
      index = rest;
      return place;
    };
    first_column_ = take(parameters.tiles_across) * kColumns;
    first_row_ = take(parameters.tiles_down) * kRows;
    split_ = take(parameters.splits);
    group_ = take(parameters.groups);
    item_ = index;
  }

  // Hidden rows of the right operand may hold NaN, which a weight of zero would not silence. A tile
  // that is not finite is therefore computed again without the hidden terms.
  ATTENTILE_DEVICE void run() {
#pragma unroll 1
    for (bool careful = false;; careful = true) {
      multiply(careful);
      if (careful || parameters_.alarm.word == nullptr || !__syncthreads_or(!is_finite())) break;
    }
    with_number_type(parameters_.result.type, [&]<typename Element>() { store<Element>(); });
  }

 private:
  static constexpr int kAcross = kColumns / kWidth;
  static constexpr int kOwnRows = kRows * kAcross / kThreads;
  // Sums of this many terms are added up apart, or long ones would lose accuracy.
  static constexpr int kRunTerms = 4 * kDepth;
  using Sums = float[kOwnRows][kWidth];

  template <int kCount>
  struct alignas(kCount < kWidth ? 4 * kCount : 16) Terms {
    float values[kCount];
  };

  static ATTENTILE_DEVICE int own_row() { return threadIdx.x / kAcross * kOwnRows; }
  static ATTENTILE_DEVICE int own_column() { return threadIdx.x % kAcross * kWidth; }

  template <typename Visit>
  static ATTENTILE_DEVICE void for_each_sum(Visit visit) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) visit(r, c);
    }
  }

  ATTENTILE_DEVICE void multiply(bool careful) {
    PanelLoader<kRows, kThreads> left({parameters_.left, item_, group_}, parameters_.sums_left_rows,
                                      first_row_);
    PanelLoader<kColumns, kThreads> right({parameters_.right, item_, group_},
                                          parameters_.sums_right_rows, first_column_);
    const int begin = split_ * parameters_.split_depth;
    const int end = smaller(begin + parameters_.split_depth, parameters_.plan.depth);
    Sums run = {};
    for_each_sum([&](int r, int c) { totals_[r][c] = 0; });
    // Each round fetches the next panels, and multiplies those that the round before fetched.
#pragma unroll 1
    for (int first = begin - kDepth; first < end; first += kDepth) {
      if (first >= begin) {
        __syncthreads();
        left.store(shared_.left);
        right.store(shared_.right);
        __syncthreads();
      }
      if (first + kDepth < end) {
        left.fetch(first + kDepth);
        right.fetch(first + kDepth);
      }
      if (first < begin) continue;
      add_terms(run, smaller(end - first, int{kDepth}), careful);
      if ((first + kDepth) % kRunTerms != 0 && first + kDepth < end) continue;
      for_each_sum([&](int r, int c) {
        totals_[r][c] += run[r][c];
        run[r][c] = 0;
      });
    }
  }

  ATTENTILE_DEVICE void add_terms(Sums& sums, int count, bool careful) const {
    constexpr int kBatch = kDepth / 2;
    if (careful) [[unlikely]] {
#pragma unroll 1
      for (int term = 0; term < count; ++term) add_term<true>(sums, term);
      return;
    }
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
#pragma unroll
      for (int term = 0; term < kBatch; ++term) add_term<false>(sums, first + term);
    }
  }

  template <bool kSkipsHidden>
  ATTENTILE_DEVICE void add_term(Sums& sums, int term) const {
    const auto left = reinterpret_cast<const Terms<kOwnRows>&>(shared_.left.terms[term][own_row()]);
    const auto right =
        reinterpret_cast<const Terms<kWidth>&>(shared_.right.terms[term][own_column()]);
    for_each_sum([&](int r, int c) {
      if (!kSkipsHidden || __float_as_uint(left.values[r]) != kHidden)
        sums[r][c] = fmaf(left.values[r], right.values[c], sums[r][c]);
    });
  }

  // How many of this thread's rows the result has.
  ATTENTILE_DEVICE int real_rows() const {
    const Matrices& result = parameters_.result;
    return first_column_ + own_column() < result.columns ? result.rows - first_row_ - own_row() : 0;
  }

  ATTENTILE_DEVICE bool is_finite() const {
    FiniteCheck<float> check;
    for_each_sum([&](int r, int c) { check.add(__float_as_uint(totals_[r][c])); });
    return !check.failed();
  }

  template <typename Element>
  ATTENTILE_DEVICE void store() const {
    const Matrix result(parameters_.result, item_, group_, split_, parameters_.splits.value());
    const int rows = real_rows();
    FiniteCheck<Element> check;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      if (r >= rows) break;
      Element* const target =
          static_cast<Element*>(parameters_.result.data) +
          result.offset(first_row_ + own_row() + r, first_column_ + own_column());
      const auto value = [&](int c) { return totals_[r][c] * parameters_.factor; };
      if constexpr (std::is_same_v<Element, float>) {
        *reinterpret_cast<float4*>(target) = {value(0), value(1), value(2), value(3)};
#pragma unroll
        for (int c = 0; c < kWidth; ++c) check.add(__float_as_uint(value(c)));
      } else {
        const uint2 words{pack_pair<Element>(value(0), value(1)),
                          pack_pair<Element>(value(2), value(3))};
        *reinterpret_cast<uint2*>(target) = words;
        check.add(words.x, words.y);
      }
    }
    if (check.failed() && parameters_.alarm.word != nullptr) raise_alarm(parameters_.alarm);
  }

  Shared& shared_;
  const ProductParameters& parameters_;
  int item_;
  int group_;
  int split_;
  int first_row_;
  int first_column_;
  Sums totals_;
};

template <int kTile>
__global__ void __launch_bounds__(TileProduct<kTile>::kThreads)
    attention_unfused_product(const __grid_constant__ ProductParameters parameters) {
  __shared__ typename TileProduct<kTile>::Shared shared;
  TileProduct<kTile>(shared, parameters).run();
}

}  // namespace

void launch_product(const Product& product, int items, int groups, void* stream) {
  const UnfusedProduct& plan = product.plan;
  const UnfusedTile& tile = kUnfusedTiles[plan.tile];
  const int across = ceil_div(plan.columns, tile.columns);
  const int down = ceil_div(plan.rows, tile.rows);
  const ProductParameters parameters{
      product,         Divisor(across),
      Divisor(down),   Divisor(plan.splits),
      Divisor(groups), round_up(ceil_div(plan.depth, plan.splits), kDepth)};
  with_index<kUnfusedTiles.size()>(plan.tile, [&]<int kTile>() {
    launch_kernel<attention_unfused_product<kTile>>(
        int64_t{items} * groups * plan.splits * down * across, tile.threads, stream, parameters);
  });
}

}  // namespace attentile::cuda::unfused
