// The gradients of CSR x CSR. Both walk the forward pass's products again, a row of the result at
// a time, with that row's gradient spread out so that a column finds it at once.
#include <algorithm>
#include <utility>

#include "csr/cpu/kernels.hpp"
#include "csr/cpu/rows.hpp"
#include "csr/scratch.hpp"

namespace attentile::cpu {
namespace {

using namespace baseline;

// One row of the product's gradient. Without room to spread it out, it is searched.
template <typename Real>
class GradientRow {
 public:
  GradientRow(const csr::Sparse& matrix, int64_t row, Real* spread)
      : matrix_(matrix), entries_(matrix.row(row)), spread_(spread) {
    if (spread_ == nullptr) return;
    for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
      spread_[matrix.columns.integer(entry)] = value_at<Real>(matrix.values, entry);
    }
  }

  ~GradientRow() {
    if (spread_ == nullptr) return;
    for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
      spread_[matrix_.columns.integer(entry)] = 0;
    }
  }

  GradientRow(const GradientRow&) = delete;
  GradientRow& operator=(const GradientRow&) = delete;

  double operator[](int64_t column) const {
    if (spread_ != nullptr) return spread_[column];
    const int64_t entry = matrix_.find(entries_, column);
    return entry < 0 ? 0 : value_at<Real>(matrix_.values, entry);
  }

 private:
  const csr::Sparse& matrix_;
  csr::Range entries_;
  Real* spread_;
};

template <typename Real>
class OperandGradient {
 public:
  OperandGradient(const csr::OperandGradient& step, const CsrWorkers& workers)
      : step_(step), x_(step.x), out_(step.out), workers_(workers), scratch_(step, workers.count) {}

  void run() const {
    for (int64_t worker = 0; worker < workers_.count; ++worker) {
      *scratch_.ready.of<bool>(worker) = false;
    }
    const auto body = [&](int64_t worker, int64_t item, csr::Range rows) {
      find_rows(spread_of(worker), item, rows);
    };
    zero_slack<Real>(out_);
    if (step_.left) return for_each_row_run(workers_, out_.items, out_.height, body);
    // Any row of the result may add to any row here, and each run reads them all, so runs are few.
    const int64_t runs = ceil_div(workers_.count, std::max<int64_t>(out_.items, 1));
    const int64_t length = ceil_div(out_.height, runs);
    for_each_item(workers_.threads, workers_.count, out_.items * runs,
                  [&](int64_t worker, int64_t task) {
                    const int64_t first = std::min(task % runs * length, out_.height);
                    body(worker, task / runs, {first, std::min(first + length, out_.height)});
                  });
  }

 private:
  Real* spread_of(int64_t worker) const {
    if (scratch_.dense_width == 0) return nullptr;
    Real* const spread = scratch_.row.of<Real>(worker);
    if (!std::exchange(*scratch_.ready.of<bool>(worker), true)) fill_zeros(spread, step_.y.width);
    return spread;
  }

  void find_rows(Real* spread, int64_t item, csr::Range rows) const {
    const int64_t first_row = item * out_.height;
    const csr::Range entries{out_.row_offsets.integer(first_row + rows.begin),
                             out_.row_offsets.integer(first_row + rows.end)};
    if (entries.size() == 0) return;
    fill_zeros(scratch_.sums + entries.begin, entries.size());
    for (int64_t term = 0; term < step_.summed.count; ++term) {
      const csr::ItemStarts starts = step_.summed.at(term, step_.items.at(item));
      step_.left ? add_to_left(spread, starts, rows) : add_to_right(spread, starts, rows);
    }
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      set_value(out_.values, entry, static_cast<Real>(scratch_.sums[entry]));
    }
  }

  void add_to_left(Real* spread, const csr::ItemStarts& starts, csr::Range rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const GradientRow<Real> given(step_.y, starts.y * step_.y.height + row, spread);
      const csr::Range own = out_.row(starts.out * out_.height + row);
      for (int64_t entry = own.begin; entry < own.end; ++entry) {
        const csr::Range right = x_.row(starts.x * x_.height + out_.columns.integer(entry));
        double sum = 0;
        for (int64_t other = right.begin; other < right.end; ++other) {
          sum += value_at<Real>(x_.values, other) * given[x_.columns.integer(other)];
        }
        scratch_.sums[entry] += sum;
      }
    }
  }

  void add_to_right(Real* spread, const csr::ItemStarts& starts, csr::Range rows) const {
    for (int64_t row = 0; row < x_.height; ++row) {
      const GradientRow<Real> given(step_.y, starts.y * step_.y.height + row, spread);
      const csr::Range left = x_.row(starts.x * x_.height + row);
      for (int64_t other = left.begin; other < left.end; ++other) {
        const int64_t inner = x_.columns.integer(other);
        if (inner < rows.begin || inner >= rows.end) continue;
        const double factor = value_at<Real>(x_.values, other);
        const csr::Range own = out_.row(starts.out * out_.height + inner);
        for (int64_t entry = own.begin; entry < own.end; ++entry) {
          scratch_.sums[entry] += factor * given[out_.columns.integer(entry)];
        }
      }
    }
  }

  const csr::OperandGradient& step_;
  const csr::Sparse& x_;
  const csr::Sparse& out_;
  const CsrWorkers& workers_;
  csr::CpuGradientScratch scratch_;
};

}  // namespace

void run_step(const csr::OperandGradient& step, const CsrWorkers& workers) {
  with_wide_type(step.y.values.type,
                 [&]<typename Real>() { OperandGradient<Real>(step, workers).run(); });
}

}  // namespace attentile::cpu
