// Both passes of merging, a row at a time. See docs/serving.md.
#include "attention/merge/cpu/kernels.hpp"

#include "base/cpu/simd/tensor_rows.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// Features are taken in pieces of this many, so that any number of them fits on the stack.
constexpr int64_t kPiece = 256;

template <typename Real>
class RowMerger {
 public:
  RowMerger(const MergeProblem& problem, const MergeData& data, int64_t index)
      : problem_(problem), layouts_(problem.layouts), data_(data), row_(problem.row(index)) {
    Real largest = -kLargest<Real>;
    for (int part = 0; part < problem.parts; ++part) {
      weights_[part] = scalar(layouts_.parts[part].lse, data.parts[part].lse);
      live_[part] = weights_[part] != -kInfinity<Real>;
      largest = larger(largest, weights_[part]);
    }
    double sum = 0;
    for (int part = 0; part < problem.parts; ++part) {
      weights_[part] = static_cast<Real>(__builtin_exp(weights_[part] - largest));
      sum += weights_[part];
    }
    for (int part = 0; part < problem.parts; ++part) {
      weights_[part] = live_[part] ? static_cast<Real>(weights_[part] / sum) : 0;
    }
    lse_ = static_cast<Real>(largest + __builtin_log(sum));
  }

  void forward() const {
    if (layouts_.whole.lse.present()) scalar(layouts_.whole.lse, data_.whole.lse) = lse_;
    for (int64_t first = 0; first < problem_.features; first += kPiece) {
      const int64_t count = smaller(kPiece, problem_.features - first);
      Real sums[kPiece];
      fill_zeros(sums, round_up(count, kLanes<Real>));
      for_each_live_vector(first, count, [&](int part, int64_t at, Vector<Real> values) {
        store(sums + at, multiply_add(values, splat(weights_[part]), load(sums + at)));
      });
      write_run<Real>(sums, count, 1, run(layouts_.whole.out, data_.whole.out, first));
    }
  }

  void backward() const {
    Vector<Real> products[kMaxMergedParts] = {};
    for (int64_t first = 0; first < problem_.features; first += kPiece) {
      const int64_t count = smaller(kPiece, problem_.features - first);
      Real given[kPiece];
      read_run(run(layouts_.whole.out, data_.whole.out, first), count, given);
      for_each_live_vector(first, count, [&](int part, int64_t at, Vector<Real> values) {
        products[part] = multiply_add(values, load(given + at), products[part]);
      });
      write_out_gradients(given, first, count);
    }
    double dots[kMaxMergedParts];
    for (int part = 0; part < problem_.parts; ++part) {
      dots[part] = sum_of_lanes(products[part]);
      if (!__builtin_isfinite(dots[part])) dots[part] = wide_dot(part);
    }
    write_lse_gradients(dots);
  }

 private:
  Run run(const Layout& layout, void* data, int64_t first_feature) const {
    return TensorRows(layout, data, problem_.offset(layout, row_)).at(0, first_feature);
  }

  Real& scalar(const Layout& layout, void* data) const {
    return static_cast<Real*>(data)[problem_.offset(layout, row_)];
  }

  template <typename Visit>
  void for_each_live_vector(int64_t first, int64_t count, const Visit& visit) const {
    for (int part = 0; part < problem_.parts; ++part) {
      if (!live_[part]) continue;
      Real values[kPiece];
      read_run(run(layouts_.parts[part].out, data_.parts[part].out, first), count, values);
      for (int64_t at = 0; at < count; at += kLanes<Real>) visit(part, at, load(values + at));
    }
  }

  void write_out_gradients(const Real* given, int64_t first, int64_t count) const {
    static constexpr Real kZeros[kPiece] = {};
    for (int part = 0; part < problem_.parts; ++part) {
      const Layout& layout = layouts_.gradients[part].out;
      if (!layout.present()) continue;
      write_run(live_[part] ? given : kZeros, count, weights_[part],
                run(layout, data_.gradients[part].out, first));
    }
  }

  // For a product that overflows float32, as the gradients may not.
  double wide_dot(int part) const {
    double dot = 0;
    for (int64_t feature = 0; feature < problem_.features; ++feature) {
      const double given = read_first<Real>(run(layouts_.whole.out, data_.whole.out, feature));
      dot +=
          given * read_first<Real>(run(layouts_.parts[part].out, data_.parts[part].out, feature));
    }
    return dot;
  }

  // `dots` are of each part's output with the result's gradient. Taking their differences first
  // keeps the gradient of a part that has nearly all the weight from cancelling to noise.
  void write_lse_gradients(const double* dots) const {
    const Layout& given = layouts_.whole.lse;
    for (int part = 0; part < problem_.parts; ++part) {
      const Layout& layout = layouts_.gradients[part].lse;
      if (!layout.present()) continue;
      double lead = given.present() ? scalar(given, data_.whole.lse) : 0;
      for (int other = 0; other < problem_.parts; ++other) {
        lead += weights_[other] * (dots[part] - dots[other]);
      }
      scalar(layout, data_.gradients[part].lse) =
          live_[part] ? static_cast<Real>(weights_[part] * lead) : 0;
    }
  }

  const MergeProblem& problem_;
  const MergeOperands<Layout>& layouts_;
  const MergeData& data_;
  MergeRow row_;
  bool live_[kMaxMergedParts] = {};
  Real weights_[kMaxMergedParts] = {};
  Real lse_ = 0;
};

}  // namespace

void merge_rows(const MergeProblem& problem, const MergeData& data, Range<int64_t> rows) {
  with_wide_type(problem.layouts.whole.out.type, [&]<typename Real>() {
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      const RowMerger<Real> merger(problem, data, index);
      problem.pass == Pass::forward ? merger.forward() : merger.backward();
    }
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
