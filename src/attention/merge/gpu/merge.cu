// Both passes of merging. Eight lanes share a row: lane i keeps the scalars of part i, and every
// eighth run of eight features. See docs/serving.md.
#include "attention/merge/gpu/launches.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/float_vectors.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda {
namespace {

constexpr int kRowLanes = kMaxMergedParts;
constexpr int kThreads = GpuMergePlan::kBlockRows * kRowLanes;

constexpr int kRun = 8;
using Run = float[kRun];

struct MergeParameters {
  MergeProblem problem;
  MergeData data;
};

ATTENTILE_DEVICE int own_part() { return lane_index() % kRowLanes; }

ATTENTILE_DEVICE float of_part(float value, int part) {
  return __shfl_sync(kWholeWarp, value, lane_index() - own_part() + part);
}

// Lanes past the last row take part in the shuffles, and write nothing.
class RowMerger {
 public:
  ATTENTILE_DEVICE RowMerger(const MergeParameters& parameters, int64_t index)
      : problem_(parameters.problem),
        layouts_(problem_.layouts),
        data_(parameters.data),
        real_(index < problem_.rows()),
        row_(problem_.row(real_ ? index : 0)) {
    const int part = own_part();
    const bool present = real_ && part < problem_.parts;
    const float lse =
        present ? scalar(layouts_.parts[part].lse, data_.parts[part].lse) : -kInfinity;
    const float largest = warp_maximum(lse, kRowLanes);
    const bool live = lse != -kInfinity;
    const float share = live ? expf(lse - largest) : 0;
    const float sum = warp_total(share, kRowLanes);
    weight_ = live ? share / sum : kDead;
    lse_ = largest + logf(sum);
  }

  ATTENTILE_DEVICE void forward() const {
    if (real_ && own_part() == 0 && layouts_.whole.lse.present()) {
      scalar(layouts_.whole.lse, data_.whole.lse) = lse_;
    }
    for_each_run([&](int64_t first) {
      Run sums = {};
      for (int part = 0; part < problem_.parts; ++part) {
        const float weight = of_part(weight_, part);
        if (weight == kDead) continue;
        Run terms;
        read(layouts_.parts[part].out, data_.parts[part].out, first, terms);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sums[i] = fmaf(terms[i], weight, sums[i]);
      }
      if (real_) write(layouts_.whole.out, data_.whole.out, first, sums);
    });
  }

  ATTENTILE_DEVICE void backward() const {
    float own_dot = 0;
    for_each_run([&](int64_t first) {
      Run given;
      read(layouts_.whole.out, data_.whole.out, first, given);
      for (int part = 0; part < problem_.parts; ++part) {
        const float dot = warp_total(differentiate_run(part, first, given), kRowLanes);
        if (part == own_part()) own_dot += dot;
      }
    });
    write_lse_gradient(own_dot);
  }

 private:
  // Stands for the weight of a part that saw no key.
  static constexpr float kDead = -1;

  ATTENTILE_DEVICE float& scalar(const Layout& layout, void* data) const {
    return static_cast<float*>(data)[problem_.offset(layout, row_)];
  }

  ATTENTILE_DEVICE void read(const Layout& layout, void* data, int64_t first, Run& run) const {
    const int64_t offset = problem_.offset(layout, row_) + first * layout.column;
    with_number_type(layout.type, [&]<typename Element>() {
      load_strided(static_cast<Element*>(data) + offset, layout.column, problem_.features - first,
                   run);
    });
  }

  ATTENTILE_DEVICE void write(const Layout& layout, void* data, int64_t first,
                              const Run& run) const {
    const int64_t offset = problem_.offset(layout, row_) + first * layout.column;
    with_number_type(layout.type, [&]<typename Element>() {
      store_strided(static_cast<Element*>(data) + offset, layout.column, problem_.features - first,
                    run);
    });
  }

  template <typename Visit>
  ATTENTILE_DEVICE void for_each_run(Visit visit) const {
    for (int64_t first = 0; first < problem_.features; first += kRowLanes * kRun) {
      visit(first + own_part() * kRun);
    }
  }

  // Writes the gradient of some of a part's features, and returns their dot product with `given`.
  ATTENTILE_DEVICE float differentiate_run(int part, int64_t first, const Run& given) const {
    const float weight = of_part(weight_, part);
    float dot = 0;
    Run gradient = {};
    if (weight != kDead) {
      Run terms;
      read(layouts_.parts[part].out, data_.parts[part].out, first, terms);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        dot = fmaf(terms[i], given[i], dot);
        gradient[i] = given[i] * weight;
      }
    }
    if (const Layout& layout = layouts_.gradients[part].out; real_ && layout.present()) {
      write(layout, data_.gradients[part].out, first, gradient);
    }
    return dot;
  }

  // Taking the differences of the dot products first keeps the gradient of a part that has nearly
  // all the weight from cancelling to noise.
  ATTENTILE_DEVICE void write_lse_gradient(float own_dot) const {
    float lead = layouts_.whole.lse.present() ? scalar(layouts_.whole.lse, data_.whole.lse) : 0;
    for (int part = 0; part < problem_.parts; ++part) {
      const float weight = of_part(weight_, part);
      lead = fmaf(weight == kDead ? 0 : weight, own_dot - of_part(own_dot, part), lead);
    }
    if (const Layout& layout = layouts_.gradients[own_part()].lse; real_ && layout.present()) {
      scalar(layout, data_.gradients[own_part()].lse) = weight_ == kDead ? 0 : weight_ * lead;
    }
  }

  const MergeProblem& problem_;
  const MergeOperands<Layout>& layouts_;
  const MergeData& data_;
  bool real_;
  MergeRow row_;
  float weight_;
  float lse_;
};

template <Pass kPass>
__global__ void __launch_bounds__(kThreads, kPass == Pass::forward ? 4 : 2)
    merge_rows(const __grid_constant__ MergeParameters parameters) {
  constexpr int64_t kRows = GpuMergePlan::kBlockRows;
  for (int64_t first = blockIdx.x * kRows; first < parameters.problem.rows();
       first += gridDim.x * kRows) {
    const RowMerger merger(parameters, first + threadIdx.x / kRowLanes);
    kPass == Pass::forward ? merger.forward() : merger.backward();
  }
}

}  // namespace

void launch_merge(const MergeProblem& problem, const MergeData& data, int64_t blocks,
                  void* stream) {
  const MergeParameters parameters{problem, data};
  if (problem.pass == Pass::forward) {
    launch_kernel<merge_rows<Pass::forward>>(blocks, kThreads, stream, parameters);
  } else {
    launch_kernel<merge_rows<Pass::backward>>(blocks, kThreads, stream, parameters);
  }
}

}  // namespace attentile::cuda
