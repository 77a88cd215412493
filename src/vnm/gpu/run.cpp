#include "vnm/gpu/run.hpp"

#include <deque>

#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "vnm/gpu/launches.hpp"

namespace attentile::cuda {
namespace {

class LaunchVnmSteps final : public vnm::Runner {
 public:
  explicit LaunchVnmSteps(void* stream) : stream_(stream) {}

 private:
  void run(const vnm::CellWalk& pass) override { vnm_kernels::launch_pass(pass, stream_); }

  void run(const vnm::Mending& step) override { vnm_kernels::launch_mending(step, stream_); }

  void run(const StridedCopy& copy, void* caller, void* packed) override {
    copy_in(copy, caller, packed, stream_);
  }

  void run(const vnm::Product& product, std::byte* /*scratch*/, int64_t /*workers*/) override {
    using namespace vnm_kernels;
    if (product.tile < vnm::kFirstPortableTile) return launch_hopper_product(product, stream_);
    if (product.kind == vnm::ProductKind::sparse) launch_preparation(product, stream_);
    if (product.tile == vnm::kFloat32Tile) return launch_float32_product(product, stream_);
    launch_portable_product(product, stream_);
  }

  void* stream_;
};

void check_patterns_on_host(const vnm::Validated& call, const Queue& queue) {
  std::deque<HostCopy> copies;
  call.check_patterns([&](const Argument& tensor) { return copies.emplace_back(queue)(tensor); });
}

}  // namespace

void run_vnm(const vnm::Validated& call, const vnm::GpuPlan& plan, std::byte* workspace,
             const Queue& queue) {
  const DeviceScope scope(queue.device);
  if (checks_asked_for(queue)) check_patterns_on_host(call, queue);
  LaunchVnmSteps launches(queue.stream);
  plan.visit(call.operands(), workspace, launches);
  check_if_asked(queue);
}

}  // namespace attentile::cuda
