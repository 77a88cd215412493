// The query-major backward pass. A block keeps its rows and their dQ, and adds what each tile of
// gathered keys gives to the sums of dK and dV. Those additions set its time.
#include "attention/sparse/hopper/gathered/backward_tile.cuh"
#include "attention/sparse/hopper/gathered/key_chunk.cuh"

namespace attentile::cuda::listed::gathered {
namespace {

struct QueryMajorParameters {
  ListInputs inputs;
  ResultRows grad_q;
  KeySums sums;
};

template <typename Element, int kIndex>
class QueryMajor {
 public:
  using Parameters = QueryMajorParameters;
  using Chunk = KeyChunk<kGroups * kGroupWarps>;
  using Tile = BackwardTile<Element, kIndex, 1, Chunk>;
  static constexpr int kResidentBlocks = kIndex == 0 ? 2 : 1;

  ATTENTILE_DEVICE explicit QueryMajor(const Parameters& parameters) : parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    if (work_.rows() <= 0) return;
    const Row row = kept_row(work_, followed_row());
    tile_.gather(0, work_.item(), row);
    chunk_.set_ranges(keys_of(inputs_, work_.item(), row));
    grad_q_.clear();
#pragma unroll 1
    for (int first = 0; first < inputs_.split_positions; first += Chunk::kPositions) {
      const int steps = chunk_.fill(work_, first);
      if (steps > 0) gather_keys(0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) add_step(step, steps);
    }
    wait_for_all_copies();
    const ResultRows& target = parameters_.grad_q;
    if (!target.present()) return;
    const auto place_of = [&](int number) {
      const Row at = work_.row_at(number);
      return target.row<Element>(work_.item(), at.head, at.query);
    };
    const float scale = inputs_.modifiers.scale;
    scatter_rows<Element>(target, work_.rows(), place_of, grad_q_, {scale, scale},
                          tile_.group() * Tile::kOwnFeatures);
  }

 private:
  ATTENTILE_DEVICE void gather_keys(int step) const {
    const GlobalRows& tensor = tile_.key_tensor();
    chunk_.gather(step, tile_.key_tile(), Tile::kPanels, tensor,
                  tensor.row<Element>(work_.item(), head_, 0), copy_vector);
  }

  ATTENTILE_DEVICE void add_step(int step, int steps) {
    const int* const listed = chunk_.of_step(step);
    tile_.find_weights(
        0,
        [&](auto& shown, int r, Row row, Range<int> keys) {
          shown.find_in_list(r, inputs_, work_.item(), row, keys,
                             listed + tile_.group() * Tile::kOwnKeys, inputs_.masks_rows);
        },
        [] {});
    tile_.start_query_gradient(grad_q_, Into::add);
    grad_q_.finish();
    // The next keys are asked for before the additions, which would hold them up.
    __syncthreads();
    if (step + 1 < steps) gather_keys(step + 1);
    const GlobalRows& sums = tile_.own_sums(parameters_.sums);
#pragma unroll 1
    for (int first = 0; first < sums.columns; first += kPanelColumns) {
      Accumulator<kPanelColumns> terms;
      tile_.start_key_gradient(terms, Into::overwrite, 0, 0, first / kPanelColumns);
      terms.finish();
      add_rows(terms, sums.columns - first, [&](int row) {
        return listed[row] >= 0 ? sums.row<float>(work_.item(), head_, listed[row]) + first
                                : nullptr;
      });
    }
  }

  const Parameters& parameters_;
  const ListInputs& inputs_ = parameters_.inputs;
  const ListWork work_{inputs_};
  const Tile tile_{inputs_};
  Chunk& chunk_ = tile_.own();
  const int head_ = tile_.key_head(work_.matrix());
  Accumulator<Tile::kOwnFeatures> grad_q_;
};

}  // namespace
}  // namespace attentile::cuda::listed::gathered

namespace attentile::cuda::listed {

void launch_query_major_backward(const Arguments& args, const QueryMajorSparsePlan& plan) {
  using namespace gathered;
  const QueryMajorParameters parameters{{args, plan.tiling}, args.dense.grad_q(), args.sums};
  with_kernel<2>(args.dense.problem.type(), plan.tiles, [&]<typename Element, int kIndex>() {
    launch_backward<QueryMajor<Element, kIndex>>(parameters.inputs.block_count, args.dense.stream,
                                                 parameters);
  });
}

}  // namespace attentile::cuda::listed
