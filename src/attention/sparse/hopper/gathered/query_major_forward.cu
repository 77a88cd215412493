// The query-major forward pass. A block is one warpgroup with one buffer for keys and one for
// values, and several blocks on a multiprocessor hide each other's waits.
#include "attention/gpu/online_softmax.cuh"
#include "attention/sparse/gpu/list_results.cuh"
#include "attention/sparse/hopper/gathered/key_chunk.cuh"

namespace attentile::cuda::listed::gathered {
namespace {

using Chunk = KeyChunk<kGroupWarps>;

struct Parameters {
  ListResults results;
  int key_panels;
  bool plain;  // no softcap, and a scale that the softmax can fold
  bool evicts_first;
};

// Shared memory has the values, the keys, the queries and the Chunk.
template <typename Element, int kValueFeatures>
class Forward {
 public:
  static constexpr int kValuePanels = kValueFeatures / kPanelColumns;

  static constexpr ATTENTILE_HOST_DEVICE int chunk_offset(int key_panels) {
    return (kValuePanels + 2 * key_panels) * kPanelBytes;
  }

  ATTENTILE_DEVICE explicit Forward(const Parameters& parameters) : parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    work_.prefetch_entries();
    wait_for_earlier_kernels();
    if (work_.rows() <= 0) return;
    const Row row = kept_row(work_, followed_row());
    gather_rows<Element>(queries(), parameters_.key_panels, inputs_.q, work_.item(), row);
    keys_ = keys_of(inputs_, work_.item(), row);
    chunk().set_ranges(keys_);
    output_.clear();
#pragma unroll 1
    for (int first = work_.positions().begin; first < work_.positions().end;
         first += Chunk::kPositions) {
      const int steps = chunk().fill(work_, first);
      gather_keys(0, steps);
      gather_values(0, steps);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) add_step(step, steps);
    }
    wait_for_all_copies();
    store_results();
  }

 private:
  static ATTENTILE_DEVICE char* memory() { return &dynamic_shared_memory<char>(); }
  static ATTENTILE_DEVICE uint32_t values() { return shared_address(memory()); }
  static ATTENTILE_DEVICE uint32_t keys() { return values() + kValuePanels * kPanelBytes; }
  ATTENTILE_DEVICE uint32_t queries() const {
    return keys() + parameters_.key_panels * kPanelBytes;
  }
  ATTENTILE_DEVICE Chunk& chunk() const {
    return *reinterpret_cast<Chunk*>(memory() + chunk_offset(parameters_.key_panels));
  }

  ATTENTILE_DEVICE void gather_keys(int step, int steps) const {
    if (step < steps) {
      chunk().gather(step, keys(), parameters_.key_panels, inputs_.k,
                     inputs_.k.row<Element>(work_.item(), key_head_, 0),
                     StreamingCopy(parameters_.evicts_first));
    }
    commit_copies();
  }

  ATTENTILE_DEVICE void gather_values(int step, int steps) const {
    if (step < steps) {
      chunk().gather(step, values(), kValuePanels, inputs_.v,
                     inputs_.v.row<Element>(work_.item(), value_head_, 0),
                     StreamingCopy(parameters_.evicts_first));
    }
    commit_copies();
  }

  ATTENTILE_DEVICE void add_step(int step, int steps) {
    wait_for_copies<1>();
    share_writes();
    const int* const listed = chunk().of_step(step);
    const bool exists = followed_row() < work_.rows();
    const Range<int> common = warp_intersection(exists ? keys_ : Range<int>{0, INT_MAX});
    const bool all_shown =
        !inputs_.masks_rows &&
        __all_sync(kWholeWarp, common.covers(listed[lane_index()], 1) &
                                   common.covers(listed[kWarpThreads + lane_index()], 1));
    const bool plain = all_shown && parameters_.plain;
    auto scores = find_scores<Element, kRows>(queries(), keys(), parameters_.key_panels);
    if (!plain) make_logits<Caps::quick>(scores, inputs_.modifiers, [](int, int, float) {});
    if (!all_shown) hide(scores, listed);
    has_plain_step_ |= plain;
    float correction[kThreadRows];
    if (softmax_.update(scores, plain ? inputs_.modifiers.scale : 1, correction)) [[unlikely]]
      output_.for_each([&](float& value, int r, int) { value *= correction[r]; });
    Fragments<Element, kRows> weights;
    weights.round_from(scores);

    wait_for_copies<0>();
    share_writes();
    start_product<Element>(output_, Into::add, weights,
                           SharedOperand<kRows, kRows, true>{values()});
    gather_keys(step + 1, steps);
    output_.finish();
    __syncthreads();
    gather_values(step + 1, steps);
  }

  ATTENTILE_DEVICE void hide(Accumulator<kRows>& logits, const int* listed) const {
    ShownKeys<kRows> shown;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      shown.find_in_list(r, inputs_, work_.item(), work_.row_at(thread_row(r)),
                         {of_row(keys_.begin, r), of_row(keys_.end, r)}, listed,
                         inputs_.masks_rows);
    }
    shown.hide_others(logits);
  }

  ATTENTILE_DEVICE void store_results() {
    const ListResults& results = parameters_.results;
    const OnlineSoftmax::Totals& totals = softmax_.totals();
    float sums[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      sums[r] = checked_sum(row_total(totals.partial_sum[r]), {0, has_plain_step_ ? 1 : 0});
    clear_rows(output_, sums[0] == 0, sums[1] == 0);
    float factors[kThreadRows] = {};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (thread_row(r) < work_.rows()) {
        factors[r] =
            results.finish(work_, thread_row(r), totals.reference[r], sums[r], output_, r, 0);
      }
    }
    if (inputs_.splits.value() > 1) return;
    const auto place_of = [&](int number) {
      const Row row = work_.row_at(number);
      return results.out.row<Element>(work_.item(), row.head, row.query);
    };
    scatter_rows<Element>(results.out, work_.rows(), place_of, output_, factors);
  }

  const Parameters& parameters_;
  const ListInputs& inputs_ = parameters_.results.inputs;
  const ListWork work_{inputs_};
  const int key_head_ = inputs_.key_head(work_.matrix());
  const int value_head_ = inputs_.value_head(work_.matrix());
  Range<int> keys_;  // of the row that this lane follows
  bool has_plain_step_ = false;
  Accumulator<kValueFeatures> output_;
  OnlineSoftmax softmax_;
};

template <typename Block, int kResidentBlocks>
__global__ void __launch_bounds__(kGroupThreads, kResidentBlocks)
    sparse_query_major_forward(const __grid_constant__ Parameters parameters) {
  let_next_kernel_start();
  Block(parameters).run();
}

}  // namespace
}  // namespace attentile::cuda::listed::gathered

namespace attentile::cuda::listed {

void launch_query_major_forward(const Arguments& args, const QueryMajorSparsePlan& plan) {
  using namespace gathered;
  const AttentionProblem& problem = args.dense.problem;
  const ListResults results(args, plan.tiling);
  const Parameters parameters{results, ceil_div(results.inputs.k.columns, kPanelColumns),
                              problem.softcap == 0 && scale_folds(problem.scale),
                              plan.evicts_first};
  with_kernel<QueryMajorSparsePlan::kForwardTiles.size()>(
      problem.type(), plan.tiles, [&]<typename Element, int kIndex>() {
        constexpr auto kTiles = QueryMajorSparsePlan::kForwardTiles[kIndex];
        using Block = Forward<Element, kTiles.value_features>;
        launch_kernel<sparse_query_major_forward<Block, kTiles.resident_blocks>>(
            {.blocks = results.inputs.block_count,
             .threads = kGroupThreads,
             .shared_bytes = Block::chunk_offset(parameters.key_panels) + sizeof(Chunk),
             .shared_limit = Block::chunk_offset(kMostPanels) + sizeof(Chunk),
             .early = true},
            args.dense.stream, parameters);
        launch_join<Element>(results, /*early=*/true, args.dense.stream);
      });
}

}  // namespace attentile::cuda::listed
