// The panel kernels in which a block keeps 64 keys. For dV the weights are P and multiply dO, and
// for dK they are dS and multiply Q. A block has registers for only one of those gradients.
#include "attention/hopper/kept_weights.cuh"
#include "attention/hopper/key_major_scores.cuh"
#include "attention/hopper/panel_pipeline.cuh"

namespace attentile::cuda::hopper {
namespace {

using hopper_tiles::Gradients;

struct PanelKeyParameters {
  KeyMajorInputs inputs;
  PanelCounts panels;
};

template <Gradients kResult>
struct PanelKeyShared {
  static constexpr bool kForKeys = kResult == hopper_tiles::kDK;
  static constexpr int kWorkStages = 4;
  static constexpr int kBlockStages = 4;
  using Pipeline = PanelPipeline<kForKeys ? 2 : 1>;
  using Work = KeyWork<kGroupRows, kGroupRows>;

  Pipeline pipeline;
  QueryBlock blocks[kBlockStages];
  QueryHeader headers[kBlockStages];
  Work works[kWorkStages];
  Ring<kBlockStages> block_ring;
  Ring<kWorkStages> work_ring;
  Barrier nearly_done;  // the query loader asks for the next work

  ATTENTILE_DEVICE void init() {
    pipeline.init();
    block_ring.init(1, kGroupWarps);
    work_ring.init(1, kGroupWarps + 3);
    nearly_done.init(1);
  }

  ATTENTILE_DEVICE void load(const PanelKeyParameters& parameters, int warp) {
    if (warp == 0) {
      pick_key_work(works, work_ring, nearly_done, parameters.inputs, kResult);
    } else if (warp == 1) {
      load_keys(parameters);
    } else {
      load_queries(parameters, warp == 2);
    }
  }

 private:
  ATTENTILE_DEVICE void load_keys(const PanelKeyParameters& parameters) {
    const KeyMajorInputs& inputs = parameters.inputs;
    follow_work(works, work_ring, [&](const Work& work, uint32_t round) {
      const auto tokens = [&](int groups_per_head) {
        return RowSpan{work.item, work.head_group / groups_per_head,
                       work.key_origin + work.keys.begin, kGroupRows};
      };
      const PanelSource k{inputs.maps.k, tokens(inputs.groups_per_key_head),
                          parameters.panels.keys};
      const PanelSource v{inputs.maps.v, tokens(inputs.groups_per_value_head),
                          parameters.panels.values};
      if (round > 0) pipeline.prefetch_kept(k);
      if (round > 0 && kForKeys) pipeline.prefetch_kept(v);
      pipeline.load_kept(0, round, k);
      if constexpr (kForKeys) pipeline.load_kept(1, round, v);
    });
  }

  ATTENTILE_DEVICE void load_queries(const PanelKeyParameters& parameters, bool for_scores) {
    // Claiming work any earlier than this would unbalance the end of the grid.
    constexpr int kStepsOfNotice = 2;
    const KeyMajorInputs& inputs = parameters.inputs;
    typename Pipeline::Counts counts;
    uint32_t step = 0;
    follow_work(works, work_ring, [&](const Work& work, uint32_t) {
      const uint32_t notice_step = step + larger(work.steps - kStepsOfNotice, 0);
      work.for_each_tile(inputs, 0, [&](int head, int query, int flags) {
        const RowSpan tokens{work.item, head, work.query_origin + query, kGroupRows};
        const PanelSource q{inputs.maps.q, tokens, parameters.panels.keys};
        const PanelSource grad_out{inputs.maps.grad_out, tokens, parameters.panels.values};
        if (!for_scores) return pipeline.stream_for_sums(kForKeys ? q : grad_out, counts);
        if (step == notice_step && lane_index() == 0) nearly_done.arrive();
        load_block(inputs, {head, query, inputs.block_of(work.item, head, query), flags}, step++);
        pipeline.stream_for_scores(q, counts);
        if constexpr (kForKeys) pipeline.stream_for_scores(grad_out, counts);
        if ((flags & kTileBiased) == 0) return;
        pipeline.stream_bias(inputs.maps.bias, inputs.modifiers.bias,
                             {work.item, head, query, work.keys.begin}, counts);
      });
    });
  }

  ATTENTILE_DEVICE void load_block(const KeyMajorInputs& inputs, const QueryHeader& header,
                                   uint32_t step) {
    const int slot = block_ring.acquire(step);
    if (elect_one()) {
      headers[slot] = header;
      copy_bytes(blocks + slot, inputs.blocks + header.first_block, sizeof(QueryBlock),
                 block_ring.expect(step, sizeof(QueryBlock)));
    }
    __syncwarp();
  }
};

// The warpgroup that makes the weights.
template <typename Element, typename Shared>
class KeyScorer {
 public:
  ATTENTILE_DEVICE KeyScorer(Shared& shared, const PanelKeyParameters& parameters)
      : shared_(shared), parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    for (;; ++round_) {
      shared_.work_ring.wait(round_);
      const int steps = warp_uniform(work().steps);
      if (steps == 0) return shared_.pipeline.send_end(counts_);
      for (int left = steps; left > 0; --left) take_tile(left == 1);
      const auto row = [&](int r) {
        // Keys that no query sees may be garbage.
        return RowFactor{kForKeys ? modifiers().scale : modifiers().dropout.gain,
                         !work().seen.covers(work().keys.begin + thread_row(r), 1)};
      };
      const RowSpan tokens{work().item, work().head_group, work().key_origin + work().keys.begin,
                           work().keys.size()};
      shared_.pipeline.send_results(tokens, {row(0), row(1)}, counts_);
      shared_.work_ring.release(round_);
    }
  }

 private:
  static constexpr bool kForKeys = Shared::kForKeys;

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return parameters_.inputs.modifiers; }
  ATTENTILE_DEVICE const auto& work() const {
    return shared_.works[shared_.work_ring.slot(round_)];
  }

  ATTENTILE_DEVICE void take_tile(bool last) {
    const int slot = shared_.block_ring.wait(step_);
    const QueryHeader& header = shared_.headers[slot];
    const QueryBlock& block = shared_.blocks[slot];
    const int first_key = work().keys.begin;
    const KeyMajorScores<kGroupRows> tile{header, &block, work().item, first_key};
    const bool drops = parameters_.inputs.dropout_rows != nullptr;
    KeptWeights kept;
    if (drops)
      kept.draw(modifiers().dropout, parameters_.inputs.dropout_rows, header.first_block,
                first_key);

    PanelScores weights;
    PanelScores gradients;
    multiply(weights, 0, parameters_.panels.keys, last);
    if constexpr (kForKeys) multiply(gradients, 1, parameters_.panels.values, last);
    if (kForKeys && tile.has_blind_queries()) [[unlikely]] {
      tile.zero_blind_columns(weights);
      tile.zero_blind_columns(gradients);
    }
    SoftcapTile<kGroupRows> softcap;
    tile.template to_weights<true>(weights, parameters_.inputs, tile.is_edge(), [&] {
      softcap.apply(weights, modifiers());
      if ((warp_uniform(header.flags) & kTileBiased) != 0)
        shared_.pipeline.template add_bias<Element, true>(weights, modifiers(), counts_);
      apply_alibi<true>(weights, modifiers(), parameters_.inputs.geometry,
                        {work().item, header.head, header.first_query, first_key});
    });
    PanelScores& result = kForKeys ? gradients : weights;
    // dV gets dropout's gain at the end.
    if (drops) kept.apply(result, kForKeys ? modifiers().dropout.gain : 1);
    if constexpr (kForKeys) {
      tile.differentiate(gradients, weights);
      softcap.differentiate(gradients, modifiers());
    }
    Fragments<Element, kGroupRows> rounded;
    rounded.round_from(result);
    shared_.pipeline.send_weights(rounded, block.blind, false, {}, counts_);
    shared_.block_ring.release(step_++);
  }

  ATTENTILE_DEVICE void multiply(PanelScores& result, int product, int panels, bool last) {
    shared_.pipeline.template multiply<Element>(result, product, panels, round_, last, counts_);
  }

  Shared& shared_;
  const PanelKeyParameters& parameters_;
  typename Shared::Pipeline::Counts counts_;
  uint32_t round_ = 0;  // work items before this one
  uint32_t step_ = 0;   // query tiles before this one, in all rounds
};

template <typename Element, Gradients kResult, typename = MaySpill>
__global__ void __launch_bounds__(PanelKeyShared<kResult>::Pipeline::Roles::kThreads, 1)
    attention_panel_key_major(const __grid_constant__ PanelKeyParameters parameters) {
  using Shared = PanelKeyShared<kResult>;
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Pipeline::Roles::run(
      shared, [&](int warp) { shared.load(parameters, warp); },
      [&](int warp) {
        if (warp < kGroupWarps) {
          KeyScorer<Element, Shared>(shared, parameters).run();
        } else {
          shared.pipeline.template sum<Element>(
              warp / kGroupWarps - 1,
              Shared::kForKeys ? parameters.inputs.grad_k : parameters.inputs.grad_v);
        }
      });
}

template <Gradients kResult>
void launch(const LaunchArguments& args, const HopperLaunch& launch) {
  const PanelKeyParameters parameters{{args, launch, hopper_tiles::kPanelKeyTiles},
                                      PanelCounts(args.problem)};
  using Shared = PanelKeyShared<kResult>;
  with_element(args.problem.type(), [&]<typename Element>() {
    launch_kernel<attention_panel_key_major<Element, kResult>, sizeof(Shared)>(
        {.blocks = launch.blocks, .threads = Shared::Pipeline::Roles::kThreads, .early = true},
        args.stream, parameters);
  });
}

}  // namespace

void launch_panel_key_gradient(const LaunchArguments& args, const HopperLaunch& planned) {
  launch<hopper_tiles::kDK>(args, planned);
}

void launch_panel_value_gradient(const LaunchArguments& args, const HopperLaunch& planned) {
  launch<hopper_tiles::kDV>(args, planned);
}

}  // namespace attentile::cuda::hopper
