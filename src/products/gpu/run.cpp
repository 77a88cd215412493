#include "products/gpu/run.hpp"

#include "products/gpu/launches.hpp"
#include "products/gpu/overflows.hpp"

namespace attentile::cuda {

void run_products(const products::CallData& data, const products::GpuPlan& plan,
                  std::byte* workspace, const Queue& queue) {
  const DeviceScope scope(queue.device);
  for (size_t i = 0; i < plan.problem.count; ++i) {
    const products::Product& product = plan.problem.storage[i].product;
    if (const std::optional<products::HopperKernel>& hopper = plan.hopper_kernels[i]) {
      launch_hopper_product(product, *hopper, data[i], queue.stream);
    } else {
      launch_portable_product(product, plan.schedules[i], data[i], workspace, queue.stream);
    }
    if (needs_overflow_redo(product.type, product.scale * product.second_scale)) {
      launch_overflow_redo(product, data[i], queue.stream);
    }
  }
  check_if_asked(queue);
}

}  // namespace attentile::cuda
