#include "base/small_scale.hpp"
#include "products/gpu/launches.hpp"
#include "products/plan.hpp"
#include "products/validate.hpp"

namespace attentile::products {

using namespace cuda::products_kernels;

void run(const Validated& call, const GpuPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  for (size_t i = 0; i < plan.problem.count; ++i) {
    const Product& product = plan.problem.storage[i].product;
    const ProductData& data = call.data()[i];
    if (const std::optional<HopperKernel>& hopper = plan.hopper_kernels[i]) {
      launch_hopper_product(product, *hopper, data, queue.stream);
    } else {
      launch_portable_product(product, plan.schedules[i], data, workspace, queue.stream);
    }
    if (needs_overflow_redo(product.type, product.scale * product.second_scale)) {
      launch_overflow_redo(product, data, queue.stream);
    }
  }
}

}  // namespace attentile::products
