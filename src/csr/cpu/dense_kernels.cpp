// CSR x dense, and the dot products that are its gradient. Dense rows have unit stride.
#include "base/cpu/simd/run.hpp"
#include "csr/cpu/kernels.hpp"
#include "csr/cpu/rows.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// Long sums are added in parts of this many terms, so that rounding errors hardly grow with length.
constexpr int64_t kTermsOfPart = 256;

// Finds up to kVectors vectors of one row of the result, from column `first` on.
template <typename Real, typename Stored, int kVectors>
void multiply_strip(const csr::DenseProduct& step, const csr::ItemStarts& item, int64_t row,
                    int64_t first) {
  constexpr int64_t kWidth = kLanes<Real>;
  const csr::Sparse& x = step.x;
  const int64_t count = smaller(step.out.width - first, kVectors * kWidth);
  Real totals[kVectors * kWidth] = {};
  for (int64_t term = 0; term < step.summed.count; ++term) {
    const csr::ItemStarts starts = step.summed.at(term, item);
    const csr::Range entries = x.row(starts.x * x.height + row);
    for (int64_t part = entries.begin; part < entries.end; part += kTermsOfPart) {
      const Stored* const y = static_cast<const Stored*>(step.y.data) + starts.y + first;
      Vector<Real> sums[kVectors] = {};
      for (int64_t entry = part; entry < smaller(part + kTermsOfPart, entries.end); ++entry) {
        const Stored* const source = y + x.columns.integer(entry) * step.y.row_stride;
        const Vector<Real> factor = splat(value_at<Real>(x.values, entry));
        ATTENTILE_UNROLL
        for (int index = 0; index < kVectors; ++index) {
          const Vector<Real> vector = kVectors == 1 ? load_some<Real>(source, 1, count)
                                                    : load_widened<Real>(source + index * kWidth);
          sums[index] = multiply_add(factor, vector, sums[index]);
        }
      }
      ATTENTILE_UNROLL
      for (int index = 0; index < kVectors; ++index) {
        store(totals + index * kWidth, load(totals + index * kWidth) + sums[index]);
      }
    }
  }
  const csr::Array out = step.out.row(item.out, row);
  write_run<Real>(totals, count, 1,
                  Run{static_cast<std::byte*>(out.data), out.type, out.stride}.from(first));
}

template <typename Real, typename Stored>
void multiply_rows(const csr::DenseProduct& step, int64_t item, csr::Range rows) {
  const csr::ItemStarts starts = step.items.at(item);
  int64_t first = 0;
  const auto take_strips = [&]<int kVectors>() {
    const int64_t least = kVectors == 1 ? 1 : kVectors * kLanes<Real>;
    for (; step.out.width - first >= least; first += kVectors * kLanes<Real>) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        multiply_strip<Real, Stored, kVectors>(step, starts, row, first);
      }
    }
  };
  take_strips.template operator()<8>();
  take_strips.template operator()<4>();
  take_strips.template operator()<1>();
}

template <typename Real, typename Stored>
void sample_rows(const csr::SampledProduct& step, int64_t item, csr::Range rows) {
  const csr::Sparse& out = step.out;
  const csr::ItemStarts own = step.items.at(item);
  for_each_entry_in(out, item, rows, [&](int64_t entry, const csr::Place& place) {
    double sum = 0;
    for (int64_t term = 0; term < step.summed.count; ++term) {
      const csr::ItemStarts starts = step.summed.at(term, own);
      sum += dot_product<Real, kTermsOfPart>(
          static_cast<const Stored*>(step.x.data) + starts.x + place.row * step.x.row_stride,
          static_cast<const Stored*>(step.y.data) + starts.y + place.column * step.y.row_stride,
          step.x.width);
    }
    set_value(out.values, entry, static_cast<Real>(sum));
  });
}

// Calls visit.operator()<Real, Stored>().
template <typename Visit>
ATTENTILE_INLINE void with_types(ElementType type, const Visit& visit) {
  if (type == ElementType::float64) return visit.template operator()<double, double>();
  with_stored_type<float>(type,
                          [&]<typename Stored>() { visit.template operator()<float, Stored>(); });
}

}  // namespace

void multiply_dense(const csr::DenseProduct& step, const CsrWorkers& workers) {
  for_each_row_run(workers, step.items.count, step.out.height,
                   [&](int64_t, int64_t item, csr::Range rows) {
                     with_types(step.y.type, [&]<typename Real, typename Stored>() {
                       multiply_rows<Real, Stored>(step, item, rows);
                     });
                   });
}

void multiply_sampled(const csr::SampledProduct& step, const CsrWorkers& workers) {
  with_wide_type(step.y.type, [&]<typename Real>() { zero_slack<Real>(step.out); });
  for_each_row_run(workers, step.out.items, step.out.height,
                   [&](int64_t, int64_t item, csr::Range rows) {
                     with_types(step.y.type, [&]<typename Real, typename Stored>() {
                       sample_rows<Real, Stored>(step, item, rows);
                     });
                   });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
