// The products of a chunk's traces that sum over the value features, for one warp's tokens. Their
// factors go from global memory straight into registers.
#pragma once

#include "delta/portable/decays.cuh"
#include "delta/portable/traces.cuh"

namespace attentile::cuda::delta_kernels::portable {

// One step of a warp's tokens. The L2 norm's factors count as constants until key_gradients.cu.
struct StepGradients {
  Tile query;
  Tile reading_key;
  Tile writing_key;
};

template <typename Element>
class TraceProducts {
  using Plain = typename Format<Element>::Plain;
  using Fine = typename Format<Element>::Fine;
  static constexpr int kTogether = Format<Element>::kStepsTogether;

 public:
  ATTENTILE_DEVICE TraceProducts(const Launch& launch, const ChunkTask& task, int warp)
      : launch_(launch),
        traces_(launch, task.head, task.number),
        warp_(warp),
        grad_out_(launch.call.grad_out, task.chunk, task.head, launch.call.value_features,
                  warp * kTileSize) {}

  ATTENTILE_DEVICE void prefetch() const {
    const auto lines = [](const std::byte* first, int bytes) {
#pragma unroll 1
      for (int at = threadIdx.x * 128; at < bytes; at += kGroupThreads * 128) {
        prefetch_line(first + at, true);
      }
    };
    const int steps = launch_.plan.value_steps;
    grad_out_.prefetch();
    lines(traces_.errors, steps * kChunkTiles * Fine::kBytes);
    lines(traces_.grad_updates, steps * kChunkTiles * Plain::kBytes);
    lines(traces_.state, steps * launch_.plan.key_steps * Plain::kBytes);
    lines(traces_.grad_state, steps * launch_.plan.key_steps * Plain::kBytes);
  }

  // dO E^T and dU E^T, where E is the errors. Tile n lies n tiles to the left of the diagonal.
  ATTENTILE_DEVICE void multiply_by_errors(Tile (&of_scores)[kChunkTiles],
                                           Tile (&of_system)[kChunkTiles]) const {
#pragma unroll kTogether
    for (int value_step = 0; value_step < launch_.plan.value_steps; ++value_step) {
      const Plain grad_out = grad_out_.load(value_step).pieces();
      const Plain grad_update = grad_updates(value_step);
#pragma unroll
      for (int n = 0; n < kChunkTiles; ++n) {
        const Fine error = errors(value_step, larger(warp_ - n, 0));
        add_product(of_scores[n], grad_out, error);
        add_product(of_system[n], grad_update, Plain(error));
      }
    }
  }

  // For each key feature, the state's row times its gradient's. The warps share the work.
  ATTENTILE_DEVICE void find_state_products(float* sums) const {
#pragma unroll 1
    for (int step = warp_; step < launch_.plan.key_steps; step += kGroupWarps) {
      Tile products{};
#pragma unroll 2 * kTogether
      for (int value_step = 0; value_step < launch_.plan.value_steps; ++value_step) {
        add_product(products, state_tile(traces_.state, step, value_step),
                    state_tile(traces_.grad_state, step, value_step));
      }
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) {
        if (row_of(i) != column_of(i)) continue;
        sums[step * kTileSize + feature_at(row_of(i))] = products[i];
      }
    }
  }

  // dO S^T, dU S^T and E dS'^T, for the steps from `first` on.
  ATTENTILE_DEVICE void multiply_by_states(int first, StepGradients (&steps)[kTogether]) const {
#pragma unroll kTogether
    for (int value_step = 0; value_step < launch_.plan.value_steps; ++value_step) {
      const Plain grad_out = grad_out_.load(value_step).pieces();
      const Plain grad_update = grad_updates(value_step);
      const Plain error = Plain::template load_lanes<Side::right>(
          traces_.errors + (value_step * kChunkTiles + warp_) * Fine::kBytes, 0);
#pragma unroll
      for (int s = 0; s < kTogether; ++s) {
        const Plain state = state_tile(traces_.state, first + s, value_step);
        add_product(steps[s].query, grad_out, state);
        add_product(steps[s].reading_key, grad_update, state);
        add_product(steps[s].writing_key, error,
                    state_tile(traces_.grad_state, first + s, value_step));
      }
    }
  }

 private:
  ATTENTILE_DEVICE Plain grad_updates(int value_step) const {
    return Plain::template load_lanes<Side::left>(traces_.grad_updates,
                                                  value_step * kChunkTiles + warp_);
  }

  ATTENTILE_DEVICE Fine errors(int value_step, int tile) const {
    return Fine::template load_lanes<Side::right>(traces_.errors, value_step * kChunkTiles + tile);
  }

  ATTENTILE_DEVICE Plain state_tile(const std::byte* state, int step, int value_step) const {
    return Plain::template load_lanes<Side::right>(state,
                                                   step * launch_.plan.value_steps + value_step);
  }

  const Launch& launch_;
  Traces<Element> traces_;
  int warp_;
  ChunkRows<Element> grad_out_;
};

}  // namespace attentile::cuda::delta_kernels::portable
