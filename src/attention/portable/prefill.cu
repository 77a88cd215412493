// Many queries over a cache with mma.sync, a block for each work item. K and V have one buffer
// each, which is refilled while the other is in use. See docs/internals/prefill.md.
#include "attention/gpu/online_softmax.cuh"
#include "attention/gpu/prefill/gather.cuh"
#include "attention/gpu/prefill/rows.cuh"
#include "attention/plans/prefill_tiles.hpp"
#include "attention/portable/inputs.cuh"

namespace attentile::cuda::prefill {
namespace {

template <typename Element, typename Shape>
class Prefill {
  using Grid = typename Shape::Grid;
  static constexpr int kSlabs = Grid::kSlabs;
  static constexpr int kKeys = Shape::kPassing;
  static constexpr int kFeatures = Shape::kFeatures;

 public:
  static constexpr int kThreads = Shape::kThreads;
  static_assert(kThreads == kGroupThreads);
  using Parameters = Call;

  struct Shared {
    OperandTile<Element, Shape::kKept, kFeatures> queries;
    OperandTile<Element, kKeys, kFeatures> keys;
    OperandTile<Element, kKeys, kFeatures> values;
    Work work;
  };

  ATTENTILE_DEVICE Prefill(Shared& shared, const Call& call) : shared_(shared), call_(call) {}

  ATTENTILE_DEVICE void run() {
    if (static_cast<int>(blockIdx.x) >= call_.list.totals->works) return;
    if (threadIdx.x < kWarpThreads) shared_.work.describe(call_, blockIdx.x);
    __syncthreads();
    OwnKey<kKeys> own(call_, work_, work_.keys.begin);
    gather_queries<Shape::kKept, kFeatures>(&shared_.queries, call_, work_, 0);
    start_keys(own);
    output_.clear();
#pragma unroll 1
    for (int first_key = work_.keys.begin; first_key < work_.keys.end; first_key += kKeys) {
      await(shared_.keys);
      own.template gather<kFeatures>(&shared_.values, call_.v, work_.value_head, call_.float8);
      own = {call_, work_, first_key + kKeys};
      const bool needed = sees_any(first_key);
      MatrixOf<Grid> scores;
      scores.clear();
      if (needed) {
        add_product<Element, kFeatures>(scores, shared_.queries.over_columns(Grid::first_row()),
                                        shared_.keys.over_columns(), call_.k.features);
      }
      await(shared_.values);
      if (first_key + kKeys < work_.keys.end) start_keys(own);
      if (needed) add_tile(scores, first_key);
    }
    wait_for_all_copies();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto& [references, sums] = softmax_[slab].totals();
      store_results<Element>(call_, work_, origin_of(slab), output_.slabs[slab], references,
                             {row_total(sums[0]), row_total(sums[1])});
    }
  }

 private:
  // What must be added to thread_row() to give this thread's rows of a slab.
  static ATTENTILE_DEVICE int origin_of(int slab) {
    return (fresh_thread_index() / kWarpThreads * (kSlabs - 1) + slab) * kSlabRows;
  }

  ATTENTILE_DEVICE void start_keys(OwnKey<kKeys>& own) {
    own.check(call_, work_);
    own.template gather<kFeatures>(&shared_.keys, call_.k, work_.key_head, call_.float8);
  }

  // Afterwards no warp is still using the other tile.
  ATTENTILE_DEVICE void await(OperandTile<Element, kKeys, kFeatures>& tile) {
    wait_for_all_copies();
    if (call_.float8) TileQuarter<kKeys, kFeatures>(&tile).template widen<Element>();
    __syncthreads();
  }

  ATTENTILE_DEVICE Range<int> seen_by_warp_row(int row) const {
    return work_.visible(call_, fresh_thread_index() / kWarpThreads * Grid::kWarpRows + row);
  }

  ATTENTILE_DEVICE bool sees_any(int first_key) const {
    return Grid::first_row() < work_.rows && seen_by_warp_row(0).begin < first_key + kKeys &&
           first_key < seen_by_warp_row(Grid::kWarpRows - 1).end;
  }

  ATTENTILE_DEVICE void add_tile(MatrixOf<Grid>& scores, int first_key) {
    const bool edge = first_key < seen_by_warp_row(Grid::kWarpRows - 1).begin ||
                      seen_by_warp_row(0).end < first_key + kKeys;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float scale = work_.scale;
      if (call_.modified) [[unlikely]]
        scale = modify_scores(scores.slabs[slab], call_, work_, origin_of(slab), first_key, tanh);
      if (edge) [[unlikely]] {
        ShownColumns<kKeys> shown;
        shown.find(call_, work_, origin_of(slab), first_key);
        shown.hide_others(scores.slabs[slab]);
      }
      float correction[kThreadRows];
      if (softmax_[slab].update(scores.slabs[slab], scale, correction)) [[unlikely]]
        output_.slabs[slab].for_each([&](float& value, int r, int) { value *= correction[r]; });
    }
    add_weighted_rows(output_, WarpFragments<Element, kSlabs, kKeys>(scores, nullptr),
                      shared_.values.over_rows(), call_.v.features);
  }

  // Its error is a few units of 2^-24, which the largest cap that these kernels take leaves small.
  static ATTENTILE_DEVICE float tanh(float x) {
    return fmaf(fast_reciprocal(1 + fast_exp2(x * (2 * kLog2E))), -2, 1);
  }

  Shared& shared_;
  const Call& call_;
  const Work& work_ = shared_.work;
  WarpMatrix<kSlabs, kFeatures> output_;
  OnlineSoftmax softmax_[kSlabs];
};

}  // namespace

void launch_portable(const Call& call, const PrefillPlan& plan, void* stream) {
  constexpr auto& kList = prefill_tiles::kPortable;
  with_kernel<kList.size()>(call.type, plan.tiles, [&]<typename Element, int kIndex>() {
    using Block = Prefill<Element, portable::Shape<prefill_tiles::kPortable, kIndex>>;
    constexpr size_t kBytes = sizeof(typename Block::Shared);
    static_assert(kBytes <= kPortableLeastSharedBytes);
    // These are general kernels, and that for 128 features spills a few registers.
    launch_kernel<portable::attention_portable<Block, MaySpill>, kBytes>(
        plan.blocks, Block::kThreads, stream, call);
  });
}

}  // namespace attentile::cuda::prefill
