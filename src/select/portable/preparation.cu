// Copies a slab's heads and weights into the order of their slots, for the portable kernel.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "select/gpu/score_writer.cuh"
#include "select/gpu/slot_source.cuh"

namespace attentile::cuda::select_kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kSlotLanes = 8;  // take one slot
constexpr int kSlotsAtOnce = kThreads / kSlotLanes;

// A block takes whole queries.
ATTENTILE_HOST_DEVICE int block_slots(const Scoring& scoring) {
  return larger(scoring.slots.count, kSlotsAtOnce);
}

template <typename Element>
ATTENTILE_DEVICE SlotSource<Element> source_of(const Scoring& scoring, int slot) {
  const int padded_queries = scoring.slab.tiles(scoring.slots) * scoring.slots.tile_queries();
  const int row = slot / scoring.slots.count;
  return {scoring, row / padded_queries, row % padded_queries, slot % scoring.slots.count};
}

// For a whole warp. Returns the head's shift.
template <typename Element>
ATTENTILE_DEVICE int copy_head(const Scoring& scoring, const SlotSource<Element>& source,
                               int slot) {
  constexpr int kWidth = Vector<Element>::kWidth;
  const int first = threadIdx.x % kSlotLanes * kWidth;
  float largest = 0;
#pragma unroll 1
  for (int feature = first; feature < scoring.padded_features; feature += kSlotLanes * kWidth) {
    const Vector<Element> vector = source.read(feature);
#pragma unroll
    for (const Element element : vector.elements)
      largest = fmaxf(largest, fabsf(static_cast<float>(element)));
  }
  const int shift = source.shift_for(warp_maximum(largest, kSlotLanes));
  const float factor = source.head_factor(shift);

  const int columns = scoring.slots.tile_columns;
  const int64_t row = slot / columns * columns + column_of_slot(slot % columns, columns);
  Element* const target = static_cast<Element*>(scoring.heads) + row * scoring.padded_features;
#pragma unroll 1
  for (int feature = first; feature < scoring.padded_features; feature += kSlotLanes * kWidth) {
    Vector<Element> vector = source.read(feature);
#pragma unroll
    for (Element& element : vector.elements)
      element = Element(static_cast<float>(element) * factor);
    *reinterpret_cast<Vector<Element>*>(target + feature) = vector;
  }
  return shift;
}

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    select_preparation(const __grid_constant__ Scoring scoring) {
  __shared__ int tops[kSlotsAtOnce / selection::kLeastSlots];
  const int own = threadIdx.x / kSlotLanes;
  const int begin = blockIdx.x * block_slots(scoring) + own;
  const int end = (blockIdx.x + 1) * block_slots(scoring);
  const bool leads = threadIdx.x % kSlotLanes == 0;
  int& top = tops[own / scoring.slots.count];
  if (leads && own % scoring.slots.count == 0) top = selection::kNoShift;
  __syncthreads();
#pragma unroll 1
  for (int slot = begin; slot < end; slot += kSlotsAtOnce) {
    const auto source = source_of<Element>(scoring, slot);
    const int shift = copy_head(scoring, source, slot);
    if (!leads) continue;
    // The shift waits in the weight's place until the query's top is known.
    scoring.weights[slot] = static_cast<float>(shift);
    source.raise_top(top, shift);
  }
  __syncthreads();
#pragma unroll 1
  for (int slot = begin; leads && slot < end; slot += kSlotsAtOnce) {
    scoring.weights[slot] =
        source_of<Element>(scoring, slot).weight(top, static_cast<int>(scoring.weights[slot]));
  }
}

}  // namespace

void launch_preparation(const Scoring& scoring, void* stream) {
  const int slots = scoring.tiles() * scoring.slots.tile_queries() * scoring.slots.count;
  with_any_element(scoring.problem.type(), [&]<typename Element>() {
    launch_kernel<select_preparation<Element>>(slots / block_slots(scoring), kThreads, stream,
                                               scoring);
  });
}

}  // namespace attentile::cuda::select_kernels
