// Copies blocks of a factor into scratch memory, widened and with the feature map applied.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu/simd/feature_maps.hpp"
#include "base/cpu/simd/product.hpp"
#include "base/cpu/simd/run.hpp"
#include "products/cpu/pairs.hpp"
#include "products/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA::products_kernels {

using Span = Range<int64_t>;

// One matrix of a stack.
struct Matrix {
  std::byte* data;
  ElementType type;
  products::MatrixLayout layout;

  std::byte* at(int64_t outer, int64_t inner) const {
    return data + (outer * layout.outer + inner * layout.inner) * size_of(type);
  }
  Run along(int64_t outer, int64_t inner) const { return {at(outer, inner), type, layout.inner}; }
  Run down(int64_t outer, int64_t inner) const { return {at(outer, inner), type, layout.outer}; }
};

// Copies `runs` runs of `count` elements, which start `step` elements apart. Each is padded to a
// whole vector with finite values.
template <typename Real>
void pack_runs(Run first, int64_t step, int64_t runs, int64_t count, FeatureMap map, Real* target,
               int64_t pitch) {
  constexpr int64_t kRunsAhead = 24;
  with_stored_type<Real>(first.type, [&]<typename Stored>() {
    for (int64_t run = 0; run < runs; ++run) {
      widen(first.as<Stored>() + run * step, first.stride, count, target + run * pitch,
            run + kRunsAhead < runs ? kRunsAhead * step : 0);
      apply_map(map, target + run * pitch, count);
    }
  });
}

// Asks for a block of a matrix a little at a time, so that it arrives under the arithmetic.
class Prefetcher {
 public:
  Prefetcher(const Matrix& matrix, Span outer, Span inner) {
    const bool down = matrix.layout.transposed;
    const bool dense = (down ? matrix.layout.outer : matrix.layout.inner) == 1;
    if (!dense || outer.empty() || inner.empty()) return;
    step_ = (down ? matrix.layout.inner : matrix.layout.outer) * size_of(matrix.type);
    runs_left_ = (down ? inner : outer).size() - 1;
    run_bytes_ = (down ? outer : inner).size() * size_of(matrix.type);
    run_ = matrix.at(outer.begin, inner.begin);
  }

  template <int64_t kBytes>
  ATTENTILE_INLINE void advance() {
    if (byte_ < run_bytes_) {
      prefetch<1>(run_ + byte_);
      byte_ += kBytes;
    } else if (runs_left_ > 0) {
      --runs_left_;
      run_ += step_;
      byte_ = 0;
    }
  }

  void finish() {
    while (byte_ < run_bytes_ || runs_left_ > 0) advance<kCacheLineBytes>();
  }

 private:
  const std::byte* run_ = nullptr;
  int64_t byte_ = 0;
  int64_t step_ = 0;
  int64_t runs_left_ = 0;
  int64_t run_bytes_ = 0;
};

// target[term, column], for columns that are padded to a whole vector.
template <typename Real>
void pack_right(const Matrix& right, Span columns, Span terms, Real* target, int64_t pitch) {
  if (right.layout.transposed) {
    return pack_runs(right.down(columns.begin, terms.begin), right.layout.inner, terms.size(),
                     columns.size(), right.layout.map, target, pitch);
  }
  for (int64_t first = 0; first < columns.size(); first += kLanes<Real>) {
    const Span ahead{columns.begin + first + 2 * kLanes<Real>,
                     columns.begin + first + 3 * kLanes<Real>};
    Prefetcher(right, ahead.intersect(columns), terms).finish();
    Run runs[kLanes<Real>];
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
      runs[lane] = right.along(smaller(columns.begin + first + lane, columns.end - 1), terms.begin);
    }
    for_each_column<Real>(runs, terms.size(), [&](int64_t term, Vector<Real> values) {
      store(target + term * pitch + first, values);
    });
  }
  for (int64_t term = 0; right.layout.map != FeatureMap::none && term < terms.size(); ++term) {
    apply_map(right.layout.map, target + term * pitch, columns.size());
  }
}

// The packed right factor. Each step of a product over it asks for more of the next left piece.
template <typename Real, bool kPairs>
struct PackedRight {
  const Real* data;
  int64_t depth_step;
  Prefetcher* next;

  PackedRight from_column(int64_t column) const { return {data + column, depth_step, next}; }

  // A little faster than a result of 64 columns uses the left factor up.
  template <int64_t kColumns>
  ATTENTILE_INLINE void prefetch_next() {
    next->advance<kProductRows * sizeof(Real) * kColumns / 64 + 2>();
  }

  template <typename V>
  requires kPairs static ATTENTILE_INLINE V add_packed_terms(V left, V right, V sum) {
    return add_pair_products(left, right, sum);
  }
};

}  // namespace attentile::cpu::ATTENTILE_ISA::products_kernels
