#include "delta/plan.hpp"

namespace attentile {

void run_delta(const GpuDeltaPlan&, const DeltaData&, std::byte*, const cuda::Queue&) {}

void run(const ValidatedDelta&, const GpuDeltaPlan&, std::byte*, const cuda::Queue&) {}

}  // namespace attentile
