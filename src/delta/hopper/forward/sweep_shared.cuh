// What both forms of the sweep keep in shared memory, and how their blocks start.
#pragma once

#include "base/cuda/tile/ring.cuh"
#include "delta/hopper/forward/itinerary.cuh"

namespace attentile::cuda::delta_kernels::forward {

template <int kFeatures>
inline constexpr int kStages = kFeatures == 64 ? 4 : 3;

template <int kFeatures>
struct SweepTiles {
  Stage<kFeatures> stages[kStages<kFeatures>];
  SquareTile values[2][2];  // two for each group that holds state; results replace the values
};

template <int kFeatures>
struct SweepControl {
  static constexpr int kKeptSteps = 16;

  Step steps[kKeptSteps];  // once a stage is full, its step and the next one are here
  Ring<kStages<kFeatures>> stages;
  Barrier values_loaded[2][2];
  int block;  // in the order in which the blocks started
  int step_count;

  ATTENTILE_DEVICE Step& step(unsigned n) { return steps[n % kKeptSteps]; }

  // For the whole block: sets the barriers up and writes the itinerary. A stage is full after
  // `writers` arrivals.
  ATTENTILE_DEVICE void start(const Parameters& parameters, int writers) {
    if (threadIdx.x == 0) {
      // A block only ever waits for one with a lower number, which is then sure to be running.
      block = atomicAdd(parameters.call.counters, 1);
      stages.init(writers, parameters.plan.slices * kGroupWarps);
      for (auto& of_group : values_loaded) {
        for (Barrier& barrier : of_group) barrier.init(1);
      }
      fence_shared_writes();
    }
    __syncthreads();
    const Itinerary itinerary(parameters, block);
    for (int first = 0; first < warp_uniform(itinerary.size()); first += blockDim.x) {
      const int n = first + threadIdx.x;
      if (n < itinerary.size()) {
        const Step own = itinerary[n];
        Itinerary::steps_of(parameters, block)[n] = own;
        if (n < kKeptSteps) steps[n] = own;
      }
    }
    if (threadIdx.x == 0) step_count = itinerary.size();
    __syncthreads();
  }
};

}  // namespace attentile::cuda::delta_kernels::forward
