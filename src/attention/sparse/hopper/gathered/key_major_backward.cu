// The key-major backward pass. A block keeps its keys and their dK and dV, and adds what each tile
// of gathered rows gives to the sums of dQ.
#include "attention/gpu/query_sums.cuh"
#include "attention/sparse/hopper/gathered/backward_tile.cuh"
#include "attention/sparse/hopper/gathered/windows.cuh"

namespace attentile::cuda::listed::gathered {
namespace {

// A row of floats for each entry of each QueryBlock. A vector holds what one thread has of 16
// columns, so a row's four threads add to 64 neighbouring bytes.
struct QuerySums {
  float4* data;
  int vectors;  // of a row; 0 if dQ is not wanted

  ATTENTILE_DEVICE float4* own_vectors(int64_t row, int first_column) const {
    return data + row * vectors + first_column / 4 + lane_index() % 4;
  }

  ATTENTILE_DEVICE Accumulator<kPanelColumns> read(int block, int panel) const {
    Accumulator<kPanelColumns> tile;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float4* const own =
          own_vectors(int64_t{block} * QueryBlock::kQueries + thread_row(r), panel * kPanelColumns);
#pragma unroll
      for (int column = 0; column < kPanelColumns; column += 16) {
        const float4 four =
            panel * kPanelColumns + column < 4 * vectors ? own[column / 4] : float4{};
        tile.at(r, column) = four.x;
        tile.at(r, column + 1) = four.y;
        tile.at(r, column + 8) = four.z;
        tile.at(r, column + 9) = four.w;
      }
    }
    return tile;
  }
};

struct KeyMajorParameters {
  WindowInputs inputs;
  QuerySums query_sums;
  KeySums key_sums;
};

template <typename Element, int kIndex>
class KeyMajor {
 public:
  using Parameters = KeyMajorParameters;
  // The smallest tiles let two blocks share a multiprocessor, and hide each other's waits.
  static constexpr int kResidentBlocks = kIndex == 0 ? 2 : 1;
  static constexpr int kStages = kIndex == 0 ? 1 : 2;
  using Tile = BackwardTile<Element, kIndex, kStages, KeyWork>;

  ATTENTILE_DEVICE explicit KeyMajor(const Parameters& parameters) : parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    if (threadIdx.x == 0) tile_.own() = KeyWork(inputs_, Tile::kKeys);
    __syncthreads();
    const int steps = warp_uniform(ceil_div(work_.rows, int{kRows}));
    if (steps == 0 || work_.keys.empty()) return;
    entry_ = work_.own_entry(inputs_, 0);
    copy_keys<Element, Tile::kKeys>(tile_.key_tile(), Tile::kPanels, tile_.key_tensor(),
                                    tile_.key_head(work_.window.matrix), work_);
    gather(0);
#pragma unroll
    for (auto& gradient : gradients_) gradient.clear();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      find_weights(step);
      add_gradients(step);
    }
    wait_for_all_copies();
    const GlobalRows& sums = tile_.own_sums(parameters_.key_sums);
    const int head = tile_.key_head(work_.window.matrix);
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) {
      add_rows(gradients_[panel], sums.columns, [&](int row) {
        const int key = work_.keys.begin + panel * kRows + row;
        return key < work_.keys.end ? sums.row<float>(work_.item(), head, key) : nullptr;
      });
    }
  }

 private:
  static constexpr int kKeyPanels = Tile::kKeys / kRows;

  ATTENTILE_DEVICE void gather(int step) {
    tile_.gather(step % kStages, work_.item(), work_.own_row(inputs_, step, entry_));
    entry_ = work_.own_entry(inputs_, step + 1);
  }

  ATTENTILE_DEVICE void find_weights(int step) {
    tile_.find_weights(
        step % kStages,
        [&](auto& shown, int r, Row row, Range<int> keys) {
          shown.find_in_run(r, inputs_, work_.item(), row, keys.intersect(work_.keys),
                            work_.keys.begin + tile_.group() * Tile::kOwnKeys);
        },
        [&] {
          if constexpr (kStages > 1) gather(step + 1);
        });
  }

  ATTENTILE_DEVICE void add_gradients(int step) {
    const int stage = step % kStages;
    const Row rows[] = {tile_.row_in(stage, thread_row(0)), tile_.row_in(stage, thread_row(1))};
    Accumulator<Tile::kOwnFeatures> grad_q;
    if constexpr (kStages > 1) tile_.start_query_gradient(grad_q, Into::overwrite);
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel)
      tile_.start_key_gradient(gradients_[panel], Into::add, stage, panel, 0);
    if constexpr (kStages > 1) {
      grad_q.template finish<kKeyPanels>();
    } else {
      // The next rows are asked for before the additions, which would hold them up.
      gradients_[0].finish();
      __syncthreads();
      gather(step + 1);
      tile_.start_query_gradient(grad_q, Into::overwrite);
      grad_q.finish();
    }
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) add_query_gradient(grad_q, r, rows[r]);
#pragma unroll
    for (auto& gradient : gradients_) gradient.finish();
  }

  ATTENTILE_DEVICE void add_query_gradient(const Accumulator<Tile::kOwnFeatures>& terms, int r,
                                           Row row) const {
    const QuerySums& sums = parameters_.query_sums;
    const int first = tile_.group() * Tile::kOwnFeatures;
    const int columns_left = row.query >= 0 ? 4 * sums.vectors - first : 0;
    float4* const own = sums.own_vectors(
        int64_t{inputs_.first_block(work_.item(), row.head)} * QueryBlock::kQueries + row.query,
        first);
#pragma unroll
    for (int column = 0; column < Tile::kOwnFeatures; column += 16) {
      if (column < columns_left) {
        add_to_global(own + column / 4, {terms.at(r, column), terms.at(r, column + 1),
                                         terms.at(r, column + 8), terms.at(r, column + 9)});
      }
    }
  }

  const Parameters& parameters_;
  const WindowInputs& inputs_ = parameters_.inputs;
  const Tile tile_{inputs_};
  const KeyWork& work_ = tile_.own();
  int entry_;  // of this lane's row in the next step to be gathered
  Accumulator<Tile::kFeatures> gradients_[kKeyPanels];  // dV in the first group, dK in the second
};

}  // namespace
}  // namespace attentile::cuda::listed::gathered

namespace attentile::cuda::listed {

void launch_key_major_backward(const Arguments& args, const KeyMajorSparsePlan& plan) {
  using namespace gathered;
  const LaunchArguments& dense = args.dense;
  const WindowInputs inputs(args, plan);
  const QuerySums sums{dense.scratch<float4>(dense.plan.query_sums_offset),
                       static_cast<int>(dense.plan.query_sum_bytes_per_block /
                                        QueryBlock::kQueries / sizeof(float4))};
  const KeyMajorParameters parameters{inputs, sums, args.sums};
  with_kernel<gathered_tiles::kBackwardTiles.size()>(
      dense.problem.type(), plan.backward_tiles, [&]<typename Element, int kIndex>() {
        launch_backward<KeyMajor<Element, kIndex>>(inputs.count_blocks(), dense.stream, parameters);
      });
  if (sums.vectors > 0) convert_query_sums(dense, sums, /*early=*/true);
}

}  // namespace attentile::cuda::listed
