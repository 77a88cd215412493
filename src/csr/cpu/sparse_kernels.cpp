// CSR x CSR, row by row: each entry of a row of x adds a multiple of one row of y.
#include "csr/cpu/accumulators.hpp"
#include "csr/cpu/kernels.hpp"
#include "csr/cpu/listed_row.hpp"
#include "csr/cpu/rows.hpp"
#include "csr/scratch.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// A float32 sum of more terms than this would lose too much, so a longer row adds in float64.
constexpr int64_t kMostSingleTerms = 4096;

// Reading all the marks pays if a row has a product for every so many columns, and reading all the
// blocks' marks if it has one for every kMostColumnsOfProduct.
constexpr int64_t kColumnsOfProduct = 32;
constexpr int64_t kMostColumnsOfProduct = 1 << 16;

// The rows of a larger item of y are fetched this many entries of x ahead.
constexpr int64_t kMostCachedEntries = 1 << 16;
constexpr int64_t kLookAhead = 16;

// One item of a packed operand.
template <typename Real>
struct Item {
  const int64_t* row_offsets;
  const int32_t* columns;
  const Real* values;

  Item(const csr::PackedOperand& packed, int64_t first_row)
      : row_offsets(packed.row_offsets + first_row),
        columns(packed.columns),
        values(static_cast<const Real*>(packed.values)) {}

  ATTENTILE_INLINE csr::Range row(int64_t index) const {
    return {row_offsets[index], row_offsets[index + 1]};
  }
};

// Without kValues, it counts.
template <typename Real, bool kValues>
class RowWorker {
 public:
  RowWorker(const csr::SparseProduct& step, const csr::CpuProductScratch& scratch, int64_t worker,
            int64_t item)
      : x_(scratch.x, step.items.at(item).x * step.x.height),
        y_(scratch.y, step.items.at(item).y * step.y.height),
        out_(step.out),
        scratch_(scratch),
        worker_(worker),
        first_row_(item * out_.height),
        y_entries_(step.y.entries()),
        x_end_(x_.row_offsets[step.x.height]),
        prefetches_(y_.row_offsets[step.y.height] - y_.row_offsets[0] > kMostCachedEntries) {
    if (scratch.dense_width > 0 && out_.width <= List::kMostColumns) {
      most_listed_ =
          smaller(List::kMostProducts, larger<int64_t>(out_.width / kColumnsOfProduct, 8));
    }
    bool& ready = *scratch.ready.of<bool>(worker);
    if (ready) return;
    for (const csr::WorkerMemory& memory : {scratch.marks, scratch.block_marks, scratch.sums}) {
      fill_zeros(memory.of<uint8_t>(worker), memory.bytes);
    }
    ready = true;
  }

  void count(csr::Range rows) const {
    csr::Range previous;
    int64_t found = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const csr::Range entries = x_.row(row);
      List list;
      if (fill_list(entries, list)) {
        found = list.count(scratch_.marks.of<Mark>(worker_));
      } else if (!same_columns(entries, previous)) {  // as in block patterns and outer products
        found = accumulate(entries);
      }
      out_.row_offsets.at<int64_t>(first_row_ + row) = found;
      previous = entries;
    }
  }

  // Returns whether every row had exactly the room that it needed.
  bool multiply(csr::Range rows) const {
    const bool is_plain = out_.columns.stride == 1 && out_.values.stride == 1 &&
                          out_.values.type == wide_type(out_.values.type);
    bool fitted = true;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const csr::Range room = out_.row(first_row_ + row);
      List list;
      const bool listed = fill_list(x_.row(row), list);
      const bool in_place = listed && is_plain && list.products() == room.size();
      int32_t* const columns =
          static_cast<int32_t*>(out_.columns.data) + (is_plain ? room.begin : 0);
      Real* const values = static_cast<Real*>(out_.values.data) + (is_plain ? room.begin : 0);
      const int64_t found = listed ? list.collect(in_place ? columns : found_columns(),
                                                  in_place ? values : found_values())
                                   : accumulate(x_.row(row));
      fitted &= found == room.size();
      if (in_place || found != room.size() || found == 0) continue;
      if (is_plain) {
        __builtin_memcpy(columns, found_columns(), found * sizeof(int32_t));
        __builtin_memcpy(values, found_values(), found * sizeof(Real));
        continue;
      }
      for (int64_t index = 0; index < found; ++index) {
        out_.columns.at<int32_t>(room.begin + index) = found_columns()[index];
        set_value(out_.values, room.begin + index, found_values()[index]);
      }
    }
    return fitted;
  }

 private:
  using List = ListedRow<Real>;

  int32_t* found_columns() const { return scratch_.found_columns.of<int32_t>(worker_); }
  Real* found_values() const { return scratch_.found_values.of<Real>(worker_); }

  bool same_columns(csr::Range a, csr::Range b) const {
    return a.size() == b.size() && __builtin_memcmp(x_.columns + a.begin, x_.columns + b.begin,
                                                    a.size() * sizeof(int32_t)) == 0;
  }

  // A row of y takes two dependent loads, so its offsets are asked for earlier than its entries.
  ATTENTILE_INLINE csr::Range fetch_row_of_y(int64_t entry) const {
    if (prefetches_ && entry + 2 * kLookAhead < x_end_) {
      __builtin_prefetch(y_.row_offsets + x_.columns[entry + 2 * kLookAhead]);
      const csr::Range later = y_.row(x_.columns[entry + kLookAhead]);
      const int64_t second_line = smaller(later.end, later.begin + kLanes<float>);
      __builtin_prefetch(y_.columns + later.begin);
      __builtin_prefetch(y_.columns + second_line);
      if constexpr (kValues) {
        __builtin_prefetch(y_.values + later.begin);
        __builtin_prefetch(y_.values + second_line);
      }
    }
    return y_.row(x_.columns[entry]);
  }

  // Gives up, and returns false, as soon as the row has too many products for a list.
  ATTENTILE_INLINE bool fill_list(csr::Range entries, List& list) const {
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const csr::Range row = fetch_row_of_y(entry);
      if (list.products() + row.size() > most_listed_) return false;
      list.template append<kValues>(y_.columns, y_.values, row, y_entries_,
                                    kValues ? x_.values[entry] : 0);
    }
    return true;
  }

  // Returns the number of the row's entries, which with kValues are left in the found arrays.
  __attribute__((noinline)) int64_t accumulate(csr::Range entries) const {
    int64_t products = 0;
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      products += y_.row(x_.columns[entry]).size();
    }
    const int64_t width = out_.width;
    if (scratch_.dense_width == 0 || products < width / kMostColumnsOfProduct) {
      return accumulate_in(entries, HashedRow(scratch_, worker_, products));
    }
    if (kValues && entries.size() > kMostSingleTerms) {
      return accumulate_in(entries, DenseRow<double, true>(scratch_, worker_, width));
    }
    if (products < width / kColumnsOfProduct) {
      return accumulate_in(entries, DenseRow<Real, true>(scratch_, worker_, width));
    }
    return accumulate_in(entries, DenseRow<Real, false>(scratch_, worker_, width));
  }

  template <typename Accumulator>
  ATTENTILE_INLINE int64_t accumulate_in(csr::Range entries, Accumulator sums) const {
    const int32_t* const columns = y_.columns;
    const Real* const values = y_.values;
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const csr::Range row = fetch_row_of_y(entry);
      const typename Accumulator::Value factor = kValues ? x_.values[entry] : 0;
#pragma GCC unroll 4
      for (int64_t other = row.begin; other < row.end; ++other) {
        const auto column = static_cast<uint32_t>(columns[other]);
        kValues ? sums.add(column, factor * values[other]) : sums.mark(column);
      }
    }
    return kValues ? sums.collect(found_columns(), found_values()) : sums.count();
  }

  const Item<Real> x_;
  const Item<Real> y_;
  const csr::Sparse out_;
  const csr::CpuProductScratch& scratch_;
  int64_t worker_;
  int64_t first_row_;  // of the result's item
  int64_t y_entries_;
  int64_t x_end_;
  bool prefetches_;
  int64_t most_listed_ = 0;
};

template <typename Real>
void pack(const csr::Sparse& matrix, const csr::PackedOperand& packed) {
  const int64_t entries = matrix.entries();
  for (int64_t row = 0; packed.copies_offsets && row <= matrix.rows(); ++row) {
    packed.row_offsets[row] = matrix.row_offsets.integer(row);
  }
  for (int64_t entry = 0; packed.copies_columns && entry < entries; ++entry) {
    packed.columns[entry] = static_cast<int32_t>(matrix.columns.integer(entry));
  }
  for (int64_t entry = 0; packed.copies_values && entry < entries; ++entry) {
    static_cast<Real*>(packed.values)[entry] = value_at<Real>(matrix.values, entry);
  }
}

}  // namespace

bool multiply_sparse(const csr::SparseProduct& step, const CsrWorkers& workers) {
  const csr::CpuProductScratch scratch(step, workers.count);
  for (int64_t worker = 0; worker < workers.count; ++worker) {
    *scratch.ready.of<bool>(worker) = false;
  }
  with_wide_type(step.y.values.type, [&]<typename Real>() {
    pack<Real>(step.x, scratch.x);
    pack<Real>(step.y, scratch.y);
  });
  SharedFlag misfit;
  const auto find_rows = [&](int64_t worker, int64_t item, csr::Range rows) {
    if (step.counts) return RowWorker<float, false>(step, scratch, worker, item).count(rows);
    with_wide_type(step.y.values.type, [&]<typename Real>() {
      if (!RowWorker<Real, true>(step, scratch, worker, item).multiply(rows)) misfit.raise();
    });
  };
  for_each_row_run(workers, step.out.items, step.out.height, find_rows);
  return !misfit.raised();
}

}  // namespace attentile::cpu::ATTENTILE_ISA
