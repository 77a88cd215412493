// Many queries over a cache: the forward kernel's loop, with a group's heads in the rows of a tile
// and loaders that gather. See docs/internals/prefill.md.
#include "attention/gpu/prefill/rows.cuh"
#include "attention/hopper/forward_loop.cuh"
#include "attention/hopper/prefill_pipeline.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::prefill {
namespace {

template <typename Element, typename Shared>
class Consumer : public hopper::ForwardLoop<Consumer<Element, Shared>, Element, Shared> {
  using Loop = hopper::ForwardLoop<Consumer, Element, Shared>;
  friend Loop;
  using Loop::group_, Loop::round_, Loop::shared_, Loop::softmax_, Loop::step_, Loop::work;
  using typename Loop::Scores, typename Loop::Weights;
  using Shown = ShownColumns<Shared::kKeys>;

 public:
  ATTENTILE_DEVICE Consumer(Shared& shared, const Call& call, int warp)
      : Loop(shared, warp), call_(call) {}

 private:
  struct Header {
    bool edge;
    float scale;

    ATTENTILE_DEVICE bool is_edge() const { return edge; }
  };

  // The loaders write with cp.async and ordinary stores, which the tensor cores might not see yet.
  static ATTENTILE_DEVICE void see_copies() { fence_shared_writes(); }

  static ATTENTILE_DEVICE void prepare_queries() {}

  ATTENTILE_DEVICE const auto& own_steps() const { return work(round_).of_warps[this->warp_]; }
  ATTENTILE_DEVICE int first_key(uint32_t step) const {
    return own_steps().key_origin + step * Shared::kKeys;
  }

  ATTENTILE_DEVICE Header own_header() const {
    const auto steps = own_steps();
    return {__any_sync(kWholeWarp, step_ - steps.first_plain >= steps.plain) != 0, steps.scale};
  }

  ATTENTILE_DEVICE Shown shown_keys(const Header&) const {
    Shown shown;
    shown.find(call_, work(round_), group_ * kGroupRows, first_key(step_));
    return shown;
  }

  ATTENTILE_DEVICE void pass_over(uint32_t step) {
    shared_.value_ring.wait(step);
    hopper::release(shared_.key_ring, step);
    hopper::release(shared_.value_ring, step);
  }

  ATTENTILE_DEVICE void begin(Scores& scores, const Header& header) {
    const float scale = to_logits(scores, header, this->template finish_scores<0>(scores, header));
    softmax_.begin(scores, scale, this->weights_);
  }

  template <typename Await>
  ATTENTILE_DEVICE void weigh(Scores& scores, const Header& header, const Shown& shown,
                              Weights& weights, Await await_output) {
    this->exponentiate(scores, to_logits(scores, header, shown), weights, await_output, [] {});
  }

  // Returns the factor that is still missing.
  ATTENTILE_DEVICE float to_logits(Scores& scores, const Header& header, const Shown& shown) {
    float scale = header.scale;
    if (call_.modified) [[unlikely]] {
      scale = modify_scores(scores, call_, work(round_), group_ * kGroupRows, first_key(step_ - 1),
                            [](float x) { return fast_tanh(x); });
    }
    if (header.is_edge()) [[unlikely]]
      shown.hide_others(scores);
    return scale;
  }

  ATTENTILE_DEVICE void store_results(uint32_t round) {
    prefill::store_results<Element>(call_, work(round), group_ * kGroupRows, this->output_,
                                    {softmax_.reference(0), softmax_.reference(1)},
                                    {softmax_.sum(0), softmax_.sum(1)});
    __syncwarp();
    hopper::release(shared_.work_ring, round);
  }

  const Call& call_;
};

// The decode kernel starts as soon as every block has seen the prologue end, and takes the
// multiprocessors of the blocks that leave.
template <typename Element, int kIndex>
__global__ void __launch_bounds__(Pipeline<kIndex>::Roles::kThreads, 1)
    attention_prefill(const __grid_constant__ Call call) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (static_cast<int>(blockIdx.x) >= warp_uniform(call.list.totals->blocks)) return;
  using Shared = Pipeline<kIndex>;
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Roles::run(
      shared, [&](int warp) { Loader<Element, Shared>(shared, call).run(warp); },
      [&](int warp) { Consumer<Element, Shared>(shared, call, warp).run(); });
}

}  // namespace

void launch_hopper(const Call& call, const PrefillPlan& plan, void* stream) {
  with_kernel<prefill_tiles::kHopper.size()>(
      call.type, plan.tiles, [&]<typename Element, int kIndex>() {
        using Shared = Pipeline<kIndex>;
        launch_kernel<attention_prefill<Element, kIndex>, sizeof(Shared)>(
            {.blocks = plan.blocks, .threads = Shared::Roles::kThreads, .early = true}, stream,
            call);
      });
}

}  // namespace attentile::cuda::prefill
