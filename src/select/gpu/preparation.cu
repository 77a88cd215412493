// Copies a slab's heads and weights into the order of their slots, scaled as scaling.hpp describes.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "select/gpu/score_tile.cuh"
#include "select/scaling.hpp"

namespace attentile::cuda::select_kernels {
namespace {

using selection::kNoShift;
using selection::Problem;

constexpr int kThreads = 256;
constexpr int kSlotLanes = 8;  // take one slot
constexpr int kSlotsAtOnce = kThreads / kSlotLanes;

// A block takes whole queries.
ATTENTILE_HOST_DEVICE int block_slots(const Scoring& scoring) {
  return larger(scoring.slots.count, kSlotsAtOnce);
}

// The head that a slot holds. The queries that pad a tile have zeros.
template <typename Element>
class SlotSource {
 public:
  static constexpr int kWidth = Vector<Element>::kWidth;

  ATTENTILE_DEVICE SlotSource(const Scoring& scoring, int slot) : problem_(scoring.problem) {
    const selection::HeadSlots& slots = scoring.slots;
    const int padded_queries = scoring.slab.tiles(slots) * slots.tile_queries();
    const int heads = static_cast<int>(problem_.heads);
    const int head = slot % slots.count % slots.period % heads;
    const int query = slot / slots.count % padded_queries;
    if (query >= scoring.slab.queries) return;
    const auto offset_in = [&](const selection::Operand& of) {
      return problem_.offset(of, scoring.slab.first_item + slot / slots.count / padded_queries,
                             scoring.slab.first_query + query) +
             head * of.layout.head;
    };
    row_ = static_cast<const Element*>(problem_.q.data) + offset_in(problem_.q);
    features_ = static_cast<int>(problem_.features);
    weight = read_number(
        {.data = problem_.weights.data, .strides = {}, .type = problem_.weights.layout.type},
        offset_in(problem_.weights));
    copies = slots.count / slots.period * (head + heads < slots.period ? 2 : 1);
  }

  ATTENTILE_DEVICE Vector<Element> read(int first) const {
    const int64_t step = problem_.q.layout.column;
    if (step == 1 && first + kWidth <= features_ && reinterpret_cast<uintptr_t>(row_) % 16 == 0)
      return *reinterpret_cast<const Vector<Element>*>(row_ + first);
    Vector<Element> vector;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      vector.elements[i] = first + i < features_ ? row_[(first + i) * step] : Element(0.0F);
    }
    return vector;
  }

  float weight = 0;
  int copies = 1;  // how many slots hold this head

 private:
  const Problem& problem_;
  const Element* row_ = nullptr;
  int features_ = 0;
};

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
    for (const Element element : vector.elements) {
      const float size = fabsf(static_cast<float>(element));
      if (size < kInfinity) largest = fmaxf(largest, size);
    }
  }
  largest = warp_maximum(largest, kSlotLanes);
  // float16 has no room for a shift, and its products need none.
  const int shift = std::is_same_v<Element, Float16> || largest == 0
                        ? 0
                        : selection::head_shift(ilogbf(largest), scoring.problem.scale_exponent);
  const float factor = ldexpf(static_cast<float>(scoring.problem.sign()), shift);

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
  return largest == 0 ? kNoShift : shift;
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
  if (leads && own % scoring.slots.count == 0) top = kNoShift;
  __syncthreads();
#pragma unroll 1
  for (int slot = begin; slot < end; slot += kSlotsAtOnce) {
    const SlotSource<Element> source(scoring, slot);
    const int shift = copy_head(scoring, source, slot);
    if (!leads) continue;
    // The shift waits in the weight's place until the query's top is known.
    scoring.weights[slot] = static_cast<float>(shift);
    if (shift != kNoShift && source.weight != 0 && fabsf(source.weight) < kInfinity)
      atomicMax(&top, ilogbf(source.weight) - shift);
  }
  __syncthreads();
  const int log2_slots = 32 - __clz(scoring.slots.count - 1);
#pragma unroll 1
  for (int slot = begin; leads && slot < end; slot += kSlotsAtOnce) {
    const SlotSource<Element> source(scoring, slot);
    const int shift = static_cast<int>(scoring.weights[slot]);
    scoring.weights[slot] = ldexpf(source.weight, selection::weight_shift(shift, top, log2_slots)) /
                            static_cast<float>(source.copies);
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
