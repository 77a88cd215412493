// The sweep for float16 and float32 with wgmma, which reads the right operand once for four warps.
#include "base/cuda/ptx/wgmma.cuh"
#include "linear/gpu/launches.hpp"
#include "linear/gpu/synchronous_sweep.cuh"

namespace attentile::cuda::linear_kernels {
namespace {

struct GroupProducts {
  static constexpr bool kHopper = true;

  static ATTENTILE_DEVICE void publish() { fence_shared_writes(); }

  template <Over kOver, int kPieces>
  static ATTENTILE_DEVICE Square multiply(SplitFragments<kPieces>& a,
                                          const SplitPanel<kPieces>& b) {
    constexpr bool kOverRows = kOver == Over::rows;
    Square result;
#pragma unroll
    for (auto& piece : a.pieces) piece.pin_all();
    wgmma_fence();
    bool started = false;
    for_each_term<kPieces>([&](int right, int step, int first_left, int end_left) {
      const SharedOperand<kSide, kSide, kOverRows> operand{b.pieces[right].address()};
#pragma unroll
      for (int left = first_left; left < end_left; ++left) {
        Wgmma<kSide>::from_registers<BFloat16, kOverRows>(
            result.values, a.pieces[left].words + 4 * step, operand.descriptor(step), started);
        started = true;
      }
    });
    wgmma_commit();
    result.finish();
    return result;
  }

  template <int kPieces, typename Meanwhile>
  static ATTENTILE_DEVICE Square multiply_shared(const SplitPanel<kPieces>& a,
                                                 const SplitPanel<kPieces>& b,
                                                 Meanwhile meanwhile) {
    Square result;
    wgmma_fence();
    bool started = false;
    for_each_term<kPieces>([&](int right, int step, int first_left, int end_left) {
#pragma unroll
      for (int left = first_left; left < end_left; ++left) {
        Wgmma<kSide>::from_shared<BFloat16, false, false>(
            result.values, a.pieces[left].over_columns().descriptor(step),
            b.pieces[right].over_columns().descriptor(step), started);
        started = true;
      }
    });
    wgmma_commit();
    meanwhile();
    result.finish();
    return result;
  }
};

}  // namespace

void launch_group_sweep(const Sweep& sweep, void* stream) {
  with_any_element(sweep.x.view.layout.type, [&]<typename Element>() {
    if constexpr (!std::is_same_v<Element, BFloat16>) {
      launch_synchronous_sweep<GroupProducts, Element>(sweep, stream);
    }
  });
}

}  // namespace attentile::cuda::linear_kernels
