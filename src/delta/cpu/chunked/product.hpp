// The matrix product of the chunked form, whose left factor may be a triangle.
#pragma once

#include "base/cpu/simd/product.hpp"
#include "delta/cpu/recurrence.hpp"
#include "delta/cpu_plan.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

inline constexpr int64_t kTokens = delta::kCpuChunkTokens;
inline constexpr int64_t kWidth = kLanes<float>;

// The rows of a product that are summed together. They divide a vector and a chunk.
inline constexpr int kTileRows = kVectorBytes == 64 ? 8 : 4;

// Where a left factor holds anything but zeros.
enum class Part : uint8_t { whole, lower, upper };

struct Left {
  LeftFactor<float> factor;
  int64_t rows;
  int64_t depth;
  Part part = Part::whole;
};

// Of a matrix with a row for each token.
inline Left token_rows(Rows<float> rows, int64_t depth) {
  return {{rows.data, rows.pitch, 1}, kTokens, depth};
}

// A matrix with a row and a column for each token.
struct Square {
  alignas(kCacheLineBytes) float data[kTokens * kTokens];

  float* operator[](int64_t row) { return data + row * kTokens; }
  const float* operator[](int64_t row) const { return data + row * kTokens; }
  Rows<float> rows() { return {data, kTokens}; }

  // For one that has zeros above its diagonal.
  Left lower() const { return {{data, kTokens, 1}, kTokens, kTokens, Part::lower}; }
  Left transposed() const { return {{data, 1, kTokens}, kTokens, kTokens, Part::upper}; }
};

// result = kept * source + factors[row] * the product
struct Blend {
  Rows<float> result;
  Rows<const float> source;
  float kept;
  const float* factors;

  ATTENTILE_INLINE void operator()(int64_t row, int vector, Vector<float> sum) const {
    const int64_t at = vector * kWidth;
    store(result[row] + at, multiply_add(load(source[row] + at), splat(kept), sum * factors[row]));
  }
};

template <int kVectors>
[[gnu::noinline]] void multiply_tiles(Left left, Rows<float> right, Blend blend, Lookahead& ahead) {
  for (int64_t row = 0; row < left.rows; row += kTileRows) {
    ahead.fetch_next();
    const int64_t first = left.part == Part::upper ? row : 0;
    const int64_t end = left.part == Part::lower ? row + kTileRows : left.depth;
    LeftFactor<float> factor = left.factor;
    factor.data += first * factor.depth_step;
    multiply_in_registers<kTileRows, kVectors, Gaps::none>(
        factor, RightFactor<float>{right[first], right.pitch}, row, end - first, blend);
  }
}

// The ways to finish a product. Rows are padded to whole vectors.
class Products {
 public:
  Products(const Chunk<float>& chunk, Lookahead& ahead) : chunk_(chunk), ahead_(ahead) {}

  void blend(const Left& left, Rows<float> right, int64_t columns, const Blend& how) const {
    for_each_panel<float>(columns, [&]<int kVectors>(int64_t column) {
      multiply_tiles<kVectors>(
          left, right.from(0, column),
          {how.result.from(0, column), how.source.from(0, column), how.kept, how.factors}, ahead_);
    });
  }

  // Each row is multiplied by its factor, if there are any.
  void set(Rows<float> result, const Left& left, Rows<float> right, int64_t columns,
           const float* factors = nullptr) const {
    blend(left, right, columns,
          {result, {chunk_.zeros, 0}, 0, factors != nullptr ? factors : chunk_.ones});
  }

  void add(Rows<float> result, const Left& left, Rows<float> right, int64_t columns,
           float kept = 1) const {
    blend(left, right, columns, {result, {result.data, result.pitch}, kept, chunk_.ones});
  }

 private:
  const Chunk<float>& chunk_;
  Lookahead& ahead_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
