// Deals entries out to their rows by counting, then sorts each row and adds its duplicates.
#include <algorithm>
#include <utility>

#include "csr/cpu/kernels.hpp"
#include "csr/cpu/rows.hpp"
#include "csr/scratch.hpp"

namespace attentile::cpu {
namespace {

using namespace baseline;

template <typename Real>
class Sorter {
 public:
  Sorter(const csr::Sort& step, const CsrWorkers& workers)
      : step_(step), out_(step.out), workers_(workers) {
    const csr::CpuSortScratch scratch(step);
    bounds_ = scratch.row_bounds;
    records_ = static_cast<Record*>(scratch.records);
  }

  void run() const {
    // A row's count lies one place on, where dealing turns its start into its end.
    int64_t* const cursors = bounds_ + 1;
    std::fill_n(bounds_, out_.rows() + 1, 0);
    for_each_entry([&](int64_t, int64_t row, int64_t) { ++cursors[row]; });
    int64_t total = 0;
    for (int64_t row = 0; row < out_.rows(); ++row) {
      const int64_t count = std::exchange(cursors[row], total);
      total += count;
    }
    for_each_entry([&](int64_t entry, int64_t row, int64_t column) {
      records_[cursors[row]++] = {static_cast<int32_t>(column),
                                  value_at<Real>(step_.x.values, entry)};
    });

    for_each_row([&](int64_t row) { offset(row + 1) = merge(row); });
    offset(0) = 0;
    for (int64_t row = 0; row < out_.rows(); ++row) offset(row + 1) += offset(row);
    for_each_row([&](int64_t row) {
      const Record* record = records_ + bounds_[row];
      for (int64_t entry = offset(row); entry < offset(row + 1); ++entry, ++record) {
        out_.columns.at<int32_t>(entry) = record->column;
        set_value(out_.values, entry, record->value);
      }
    });
  }

 private:
  struct Record {
    int32_t column;
    Real value;
  };

  int64_t& offset(int64_t row) const { return out_.row_offsets.at<int64_t>(row); }

  void for_each_row(const auto& body) const {
    for_each_row_run(workers_, 1, out_.rows(), [&](int64_t, int64_t, csr::Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) body(row);
    });
  }

  // Calls visit(entry, row, column) with its place in the result. One worker sees all of an item.
  void for_each_entry(const auto& visit) const {
    const csr::Entries& x = step_.x;
    const auto visit_place = [&](int64_t entry, const csr::Place& own) {
      const csr::Place place = own.transposed(step_.transpose);
      visit(entry, place.item * out_.height + place.row, place.column);
    };
    if (x.coordinates.present()) {
      for (int64_t entry = 0; entry < x.capacity; ++entry) visit_place(entry, x.place_of(entry));
      return;
    }
    for_each_item(workers_.threads, workers_.count, x.items, [&](int64_t, int64_t item) {
      for_each_entry_in(x, item, {0, x.height}, visit_place);
    });
  }

  // Returns how many distinct columns the row has, which then lie at its start.
  int64_t merge(int64_t row) const {
    Record* const first = records_ + bounds_[row];
    Record* const end = records_ + bounds_[row + 1];
    const auto before = [](const Record& a, const Record& b) { return a.column < b.column; };
    if (!std::is_sorted(first, end, before)) std::sort(first, end, before);
    Record* kept = first;
    for (const Record* next = first; next != end; ++kept) {
      *kept = *next++;
      if (next == end || next->column != kept->column) continue;
      double sum = kept->value;
      for (; next != end && next->column == kept->column; ++next) sum += next->value;
      kept->value = static_cast<Real>(sum);
    }
    return kept - first;
  }

  const csr::Sort& step_;
  const csr::Sparse& out_;
  const CsrWorkers& workers_;
  int64_t* bounds_;
  Record* records_;
};

}  // namespace

void run_step(const csr::Sort& step, const CsrWorkers& workers) {
  with_wide_type(step.x.values.type, [&]<typename Real>() { Sorter<Real>(step, workers).run(); });
}

void sort_columns(int32_t* columns, int64_t count) { std::sort(columns, columns + count); }

}  // namespace attentile::cpu
