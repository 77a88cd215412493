#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "vnm/gpu/launches.hpp"
#include "vnm/plan.hpp"
#include "vnm/validate.hpp"

namespace attentile::vnm {
namespace {

using namespace cuda::vnm_kernels;

class LaunchSteps final : public Runner {
 public:
  explicit LaunchSteps(void* stream) : stream_(stream) {}

 private:
  void run(const CellWalk& walk) override { launch_walk(walk, stream_); }

  void run(const NanRedo& step) override { launch_nan_redo(step, stream_); }

  void run(const StridedCopy& copy, void* caller, void* packed) override {
    cuda::copy_in(copy, caller, packed, stream_);
  }

  void run(const Product& product, std::byte* /*scratch*/, int64_t /*workers*/) override {
    if (product.tile < kFirstPortableTile) return launch_hopper_product(product, stream_);
    if (product.kind == ProductKind::sparse) launch_preparation(product, stream_);
    if (product.tile == kFloat32Tile) return launch_float32_product(product, stream_);
    launch_portable_product(product, stream_);
  }

  void* stream_;
};

}  // namespace

void run(const Validated& call, const GpuPlan& plan, std::byte* workspace,
         const cuda::Queue& queue) {
  if (checks_asked_for(queue)) call.check_values(cuda::HostCopy(queue));
  LaunchSteps launches(queue.stream);
  plan.visit(call.data(), workspace, launches);
}

}  // namespace attentile::vnm
