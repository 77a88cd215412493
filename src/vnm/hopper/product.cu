// V:N:M x dense with wgmma.sp: persistent blocks of a warpgroup that loads and two that multiply.
#include <algorithm>
#include <utility>

#include "base/cuda/ptx/cluster.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/runtime/tensor_map.hpp"
#include "base/cuda/tile/warp_roles.cuh"
#include "vnm/gpu/launches.hpp"
#include "vnm/hopper/consumer.cuh"
#include "vnm/hopper/left_loader.cuh"
#include "vnm/hopper/right_loader.cuh"

namespace attentile::cuda::vnm_kernels {
namespace {

constexpr int kThreads = 3 * kGroupThreads;
constexpr int kHalfGroup = kGroupThreads / 2;
constexpr int kSetUpBarrier = 3;  // after those of ResultWriter
constexpr int kLoaderRegisters = 104;
constexpr int kConsumerRegisters = 200;

// For the warps that multiply, which have nothing else to do at the start.
template <typename Shape>
ATTENTILE_DEVICE void set_up_rings(const HopperProduct& call, HopperMemory<Shape>& shared,
                                   int warp) {
  static_assert(Shape::kLeftStages <= Shape::kStages && Shape::kStages <= kConsumerWarps);
  if (warp >= Shape::kStages || !elect_one()) return;
  shared.right[warp].full.init(call.gathers() ? kGroupThreads : 1);
  shared.right[warp].empty.init(kConsumerWarps * call.sharers);
  if (warp < Shape::kLeftStages) {
    const int copying = call.gathers() ? kGroupThreads : kHalfGroup;
    shared.left[warp].full.init(copying + (call.values_by_words ? 0 : 1));
    shared.left[warp].empty.init(kConsumerWarps);
  }
  fence_shared_writes();
}

ATTENTILE_DEVICE void wait_for_rings(const HopperProduct& call) {
  call.sharers > 1 ? share_in_cluster() : named_barrier_sync(kSetUpBarrier, kThreads);
}

template <typename Shape, typename Work>
ATTENTILE_DEVICE void for_each_tile(const HopperProduct& call, Work work) {
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < call.order.count; index += gridDim.x) {
    work(HopperTile<Shape>(call, index));
  }
}

// Gathering takes the whole warpgroup. Its first lists are on their way while the rings are set up.
template <typename Shape>
ATTENTILE_DEVICE void load_by_gathering(const HopperProduct& call, HopperMemory<Shape>& shared) {
  LeftLoader<Shape, kGroupThreads> left(call, shared);
  RightLoader<Shape> right(call, shared);
  bool first = true;
  for_each_tile<Shape>(call, [&](const auto& tile) {
    const SourceRows sources = right.look_up(tile);
    left.start(tile);
    if (first) named_barrier_sync(kSetUpBarrier, kThreads);
    first = false;
    right.gather(tile, sources, [&](int step) { left.load(step); });
  });
}

// Each operand has warps of its own, as one warp could not issue both in the time of a step.
template <typename Shape>
ATTENTILE_DEVICE void load_by_boxes(const HopperProduct& call, HopperMemory<Shape>& shared,
                                    int warp) {
  wait_for_rings(call);
  if (warp == 0) {
    RightLoader<Shape> right(call, shared);
    for_each_tile<Shape>(call, [&](const auto& tile) { right.copy(tile); });
  } else if (warp * kWarpThreads >= kHalfGroup) {
    LeftLoader<Shape, kHalfGroup> left(call, shared);
    for_each_tile<Shape>(call, [&](const auto& tile) {
      left.start(tile);
#pragma unroll 1
      for (int step = 0; step < call.steps; step += call.sparse ? 2 : 1) left.load(step);
    });
  }
}

template <typename Element, int kTile>
__global__ void __launch_bounds__(kThreads, 1)
    vnm_hopper_product(const __grid_constant__ HopperProduct call) {
  using Shape = TileShape<kTile>;
  auto& shared = dynamic_shared_memory<HopperMemory<Shape>>();
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    shrink_registers<kLoaderRegisters>();
    call.gathers() ? load_by_gathering(call, shared) : load_by_boxes(call, shared, warp);
    wait_for_all_copies();
  } else {
    set_up_rings(call, shared, warp - kGroupWarps);
    __syncwarp();
    wait_for_rings(call);
    grow_registers<kConsumerRegisters>();
    Consumer<Element, Shape> consumer(call, shared, warp - kGroupWarps);
    for_each_tile<Shape>(call, [&](const auto& tile) { consumer.multiply(tile); });
  }
  // A block must outlive the arrivals that the other sends it.
  if (call.sharers > 1) wait_for_cluster();
}

// The heads and the longest batch axis, at one index of the other axes.
class Slice {
 public:
  explicit Slice(const MatrixItems& items) : outer_(items.batch), heads_(items.heads) {
    axis_ = std::max_element(outer_.sizes, outer_.sizes + outer_.axes) - outer_.sizes;
    items_ = std::exchange(outer_.sizes[axis_], 1);
  }

  int64_t items() const { return items_ * heads_; }
  bool advance() { return ++index_ < outer_.count(); }

  template <typename T>
  Strided<T> view(const MatrixBatch& matrix) const {
    const Layout& layout = matrix.layout;
    if (!layout.present()) return {};
    return {static_cast<T*>(matrix.data) + layout.batch_offset(outer_, index_),
            {layout.batch[axis_], layout.head, layout.row},
            layout.column};
  }

  CUtensorMap map(const MatrixBatch& matrix, int64_t rows, int64_t columns, int box_rows) const {
    const auto [data, strides, column] = view<uint16_t>(matrix);
    return encode_tensor_map(
        data, RowMap(strides.batch != 0 ? items_ : 1, strides.head != 0 ? heads_ : 1, rows, columns,
                     strides, sizeof(uint16_t), box_rows));
  }

 private:
  BatchShape outer_;
  int64_t heads_;
  ptrdiff_t axis_;
  int64_t items_;
  int64_t index_ = 0;
};

template <typename Shape>
HopperProduct describe_launch(const vnm::Product& product, const Slice& slice) {
  const vnm::Format& format = product.first.format;
  const vnm::Operand& listed = product.listed();
  HopperProduct call{};
  call.order = TileOrder::of<Shape>(product, slice.items());
  call.sparse = product.kind == vnm::ProductKind::sparse;
  call.sharers = product.sharers;
  call.heads = product.items.heads;
  call.v = listed.format.v;
  call.m = listed.format.m;
  call.width = listed.format.width;
  call.gathered = listed.sparse() ? listed.format.gathered : format.width;
  call.kept = format.kept();
  call.words = format.words();
  call.steps = call.sparse ? format.steps() : ceil_div(call.kept, kStepColumns);
  call.values_by_words = product.values_by_words;
  call.dense_load = product.dense_load;
  call.positions_by_words = product.positions_by_words;
  call.box_bytes = kPanelColumns * kPanelRowBytes;
  call.read_once = product.read_once;
  call.writes = product.writes;
  if (listed.format.gathers()) call.lists = slice.view<const int32_t>(listed.columns);
  call.dense = slice.view<const uint16_t>(product.dense);
  call.values = slice.view<const uint16_t>(product.first.values);
  call.positions = slice.view<const uint32_t>(product.first.positions);
  call.out = slice.view<uint16_t>(product.other);
  if (!product.values_by_words) {
    call.values_map = slice.map(product.first.values, format.rows, call.kept, Shape::kRows);
  }
  if (product.dense_load == vnm::DenseLoad::rows) {
    call.dense_map = slice.map(product.dense, format.width, product.columns, kStepColumns);
  } else if (product.dense_load == vnm::DenseLoad::columns) {
    const auto box_rows = static_cast<int>(smaller<int64_t>(product.columns, kPanelColumns));
    call.box_bytes = box_rows * kPanelRowBytes;
    call.dense_map = slice.map(product.dense.transposed(), product.columns, format.width, box_rows);
  }
  return call;
}

}  // namespace

void launch_hopper_product(const vnm::Product& product, void* stream) {
  const auto launch = [&]<typename Element, int kTile>() {
    constexpr size_t kBytes = sizeof(HopperMemory<TileShape<kTile>>);
    Slice slice(product.items);
    do {
      const HopperProduct call = describe_launch<TileShape<kTile>>(product, slice);
      const int64_t blocks = smaller<int64_t>(call.order.count, product.multiprocessors);
      launch_kernel<vnm_hopper_product<Element, kTile>, kBytes>(
          {.blocks = blocks - blocks % call.sharers, .threads = kThreads, .cluster = call.sharers},
          stream, call);
    } while (slice.advance());
  };
  with_kernel<vnm::kFirstPortableTile>(product.dense.layout.type, product.tile, launch);
}

}  // namespace attentile::cuda::vnm_kernels
