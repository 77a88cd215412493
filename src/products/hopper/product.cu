// The tile product on Hopper. The shapes that it is meant for are bound by reading or writing a
// score matrix, so a persistent block spends its shared memory on copies in flight, which run on
// from one task into the next.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/runtime/tensor_map.hpp"
#include "base/cuda/tile/warp_roles.cuh"
#include "products/gpu/launches.hpp"
#include "products/hopper/consumer.cuh"
#include "products/hopper/loader.cuh"
#include "products/hopper/transform_warps.cuh"

namespace attentile::cuda::products_kernels {
namespace {

// Every thread starts with 168.
constexpr int kConsumerRegisters = 208;
constexpr int kProducerRegisters = 88;

template <typename Block, bool kRightTransposed>
__global__ void __launch_bounds__(kBlockThreads, 1)
    hopper_product(const __grid_constant__ HopperParameters parameters) {
  Block& block = dynamic_shared_memory<Block>();
  const int warp = warp_index();
  Loader<Block> loader(parameters, block);
  if (warp == kLoadingWarp) {
    loader.write_batch(0);
  } else if (threadIdx.x == 0) {
    block.init(parameters);
    fence_shared_writes();
  } else if (threadIdx.x == kWarpThreads) {
    if (!Block::kUnalignedLeft) prefetch_tensor_map(parameters.left_map);
    prefetch_tensor_map(parameters.right_map);
    if (parameters.stores_boxes) prefetch_tensor_map(parameters.result_map);
  }
  __syncthreads();
  if (warp < kConsumerWarps) {
    grow_registers<kConsumerRegisters>();
    Consumer<Block, kRightTransposed>(parameters, block, warp).run();
    return;
  }
  shrink_registers<kProducerRegisters>();
  if (warp == kLoadingWarp) {
    loader.run();
  } else if constexpr (Block::kUnalignedLeft) {
    LeftCopier<Block>(parameters, block).run();
  } else if (Block::transforms(parameters)) {
    TransformWarps<Block>(parameters, block).run(warp - kLoadingWarp - 1);
  }
}

template <typename Block>
void launch(const HopperParameters& parameters, int blocks, void* stream) {
  static_assert(sizeof(Block) <= products::kHopperSharedBytes);
  with_flag(parameters.right.transposed, [&]<bool kTransposed>() {
    // float32 is transposed as it is transformed, and the plan takes an unaligned left factor only
    // with a transposed right one.
    constexpr bool kRight = Block::kUnalignedLeft || (kTransposed && !Block::kFloat32);
    launch_kernel<hopper_product<Block, kRight>, sizeof(Block)>(blocks, kBlockThreads, stream,
                                                                parameters);
  });
}

HopperParameters parameters_of(const products::Product& product,
                               const products::HopperKernel& kernel,
                               const products::ProductData& data) {
  const products::BoxMaps& maps = kernel.maps;
  HopperParameters parameters{};
  if (maps.left) parameters.left_map = encode_tensor_map(data.left, *maps.left);
  parameters.right_map = encode_tensor_map(data.right, maps.right);
  if (maps.result) {
    const auto stride = [&](int axis) {
      return static_cast<int64_t>(maps.result->stride_bytes[axis]) / size_of(product.type);
    };
    parameters.stores_boxes = true;
    parameters.result_map = encode_tensor_map(data.result, *maps.result);
    parameters.result_strides = {.batch = stride(2), .head = stride(1), .row = stride(0)};
  }
  parameters.schedule = kernel.schedule;
  parameters.left = {product.layouts.left.map, product.layouts.left.transposed};
  parameters.right = {product.layouts.right.map, product.layouts.right.transposed};
  parameters.streams_left = kernel.streams_left;
  parameters.streams_result = kernel.streams_result;
  parameters.scale = static_cast<float>(product.scale);
  parameters.fill = static_cast<float>(product.fill);
  parameters.result = data.result;
  const MatrixLayout& left = product.layouts.left;
  parameters.left_stride = left.transposed ? left.inner : left.outer;
  parameters.item_boxes = maps.items;
  parameters.summand_boxes = maps.summands;
  parameters.data = data;
  parameters.product = product;
  return parameters;
}

}  // namespace

void launch_hopper_product(const products::Product& product, const products::HopperKernel& kernel,
                           const products::ProductData& data, void* stream) {
  using products::kTileColumns;
  using products::kWideTileColumns;
  const HopperParameters parameters = parameters_of(product, kernel, data);
  with_any_element(product.type, [&]<typename Element>() {
    if constexpr (!std::is_same_v<Element, float>) {
      with_flag(kernel.schedule.tile_columns == kWideTileColumns, [&]<bool kWide>() {
        with_flag(!kernel.maps.left, [&]<bool kUnaligned>() {
          using Chosen = Block<Element, kWide ? kWideTileColumns : kTileColumns, kUnaligned>;
          launch<Chosen>(parameters, kernel.blocks, stream);
        });
      });
    } else {
      launch<Block<Element, kTileColumns>>(parameters, kernel.blocks, stream);
    }
  });
}

}  // namespace attentile::cuda::products_kernels
