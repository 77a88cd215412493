// What every portable kernel is given, and how one is launched.
#pragma once

#include "attention/gpu/kernel_inputs.cuh"
#include "attention/plans/portable_plan.hpp"
#include "attention/plans/portable_tiles.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/tile_product.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::portable {

struct Inputs : KernelInputs {
  OperandTensor q, k, v;

  // Backward only.
  OperandTensor grad_out;
  Numbers grad_weights;

  Inputs(const LaunchArguments& args, const PortableAttentionPlan& plan);

  // All of these take the query's head, and give an item's rows from its first on.
  ATTENTILE_DEVICE OperandRows keys(int item, int head) const {
    return rows_from(k, item, head / heads_per_key_head, geometry.key_tokens(item).begin);
  }
  ATTENTILE_DEVICE OperandRows values(int item, int head) const {
    return rows_from(v, item, head / heads_per_value_head, geometry.key_tokens(item).begin);
  }
  ATTENTILE_DEVICE OperandRows query_rows(const OperandTensor& tensor, int item, int head) const {
    return rows_from(tensor, item, head, geometry.query_tokens(item).begin);
  }

  ATTENTILE_DEVICE int block_number(int item, int head, unsigned query) const {
    return first_block(item, head) + query / QueryBlock::kQueries;
  }

 private:
  static ATTENTILE_DEVICE OperandRows rows_from(const OperandTensor& tensor, int item, int head,
                                                int origin) {
    OperandRows rows = tensor.rows(item, head);
    rows.data += origin * rows.stride;
    rows.magnitudes += origin;
    return rows;
  }
};

// The shapes of the kIndex-th kernel of a list in portable_tiles.hpp.
template <const auto& kList, int kIndex>
struct Shape {
  static constexpr auto kTiles = kList[kIndex];
  static constexpr bool kGeneral = kTiles.general();
  static constexpr bool kWide = kTiles.wide();
  static constexpr int kFeatures = kTiles.features;
  static constexpr int kKept = kTiles.kept;
  static constexpr int kPassing = kTiles.passing;
  static constexpr int kThreads = kTiles.threads();
  using Grid = WarpGrid<kKept, kPassing, kTiles.warps, kTiles.slabs>;

  template <typename Element, int kWidth = kPanelColumns, bool kSwapped = false>
  using Panels = PanelProduct<Element, Grid, kKept, kPassing, kWidth, kThreads, kSwapped>;
  template <typename Element>
  using Resident = ResidentProduct<Element, Grid, kKept, kPassing, kFeatures, kThreads>;
};

template <typename Block>
inline constexpr int kResidentBlocksOf = 1;

// A Block has the types Shared and Parameters, is made from them, and has run().
template <typename Block, typename SpillPolicy>
__global__ void __launch_bounds__(Block::kThreads, kResidentBlocksOf<Block>)
    attention_portable(const __grid_constant__ typename Block::Parameters parameters) {
  Block(dynamic_shared_memory<typename Block::Shared>(), parameters).run();
}

// Launches Block<Element, Shape<kList, index>>.
template <template <typename, typename> class Block, const auto& kList,
          Products kProducts = Products::mma, typename Parameters>
void launch_listed(const LaunchArguments& args, int index, int64_t blocks,
                   const Parameters& parameters) {
  with_any_element(args.problem.type(), [&]<typename Element>() {
    with_index<kList.size()>(index, [&]<int kIndex>() {
      if constexpr (kList[kIndex].split() == kIsSplit<Element> &&
                    kList[kIndex].products() == kProducts) {
        using Chosen = Block<Element, Shape<kList, kIndex>>;
        constexpr size_t kBytes = sizeof(typename Chosen::Shared);
        static_assert(kBytes <= shared_bytes_of(kList[kIndex]));
        launch_kernel<attention_portable<Chosen, SpillPolicy<kList[kIndex].general()>>, kBytes>(
            blocks, Chosen::kThreads, args.stream, parameters);
      }
    });
  });
}

}  // namespace attentile::cuda::portable
