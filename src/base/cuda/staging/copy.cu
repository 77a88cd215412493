#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/staging/copy.hpp"
#include "base/cuda/tile/float_vectors.cuh"

namespace attentile::cuda {
namespace {

struct CopyParameters {
  StridedCopy copy;
  void* caller;
  void* packed;
  int64_t vectors;
  int64_t terms;
};

// Takes the next digit off a mixed-radix index. A 64-bit division costs several times as much.
ATTENTILE_DEVICE int64_t take_digit(int64_t& index, int64_t radix) {
  const int64_t rest = (index | radix) >> 32 == 0
                           ? static_cast<uint32_t>(index) / static_cast<uint32_t>(radix)
                           : index / radix;
  const int64_t digit = index - rest * radix;
  index = rest;
  return digit;
}

// One vector, of which `count` elements are no padding.
template <typename Element>
struct Places {
  Element* caller;
  Element* packed;
  int64_t count;
};

template <typename Element>
ATTENTILE_DEVICE Places<Element> places_of(const CopyParameters& parameters, int64_t index) {
  const StridedCopy& copy = parameters.copy;
  Places<Element> places{static_cast<Element*>(parameters.caller),
                         static_cast<Element*>(parameters.packed), 0};
  for (int axis = 0; axis < copy.axis_count; ++axis) {
    const bool last = axis == copy.axis_count - 1;
    const int64_t digit = last ? index : take_digit(index, copy.axes[axis].size);
    places.caller += digit * copy.axes[axis].caller_stride;
    places.packed += digit * copy.axes[axis].packed_stride;
    if (axis == copy.vector_axis) places.count = copy.columns - digit * Vector<Element>::kWidth;
  }
  return places;
}

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    gather(const __grid_constant__ CopyParameters parameters) {
  for_each_thread_task(parameters.vectors, [&](int64_t index) {
    const auto [caller, packed, count] = places_of<Element>(parameters, index);
    Vector<Element> vector;
#pragma unroll
    for (int i = 0; i < vector.kWidth; ++i) {
      vector.elements[i] = i < count ? caller[i * parameters.copy.column_stride] : Element(0.0F);
    }
    *reinterpret_cast<Vector<Element>*>(packed) = vector;
  });
}

template <typename Element>
ATTENTILE_DEVICE void add_parts(const CopyParameters& parameters, const Element* packed,
                                float (&sums)[Vector<Element>::kWidth]) {
  const StridedCopy& copy = parameters.copy;
  for (int64_t term = 0; term < parameters.terms; ++term) {
    const Element* part = packed;
    int64_t index = term;
    for (int axis = 0; axis < copy.summed_axis_count; ++axis) {
      part += take_digit(index, copy.summed_axes[axis].size) * copy.summed_axes[axis].packed_stride;
    }
    const Vector<Element> vector = *reinterpret_cast<const Vector<Element>*>(part);
#pragma unroll
    for (int i = 0; i < vector.kWidth; ++i) sums[i] += static_cast<float>(vector.elements[i]);
  }
}

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    sum_and_scatter(const __grid_constant__ CopyParameters parameters) {
  for_each_thread_task(parameters.vectors, [&](int64_t index) {
    const auto [caller, packed, count] = places_of<Element>(parameters, index);
    float sums[Vector<Element>::kWidth] = {};
    add_parts(parameters, packed, sums);
    store_strided(caller, parameters.copy.column_stride, count, sums);
  });
}

// For contiguous rows that are not whole vectors. If each lane stored its own vector's elements,
// every store would fill a small part of many sectors, so the warp first transposes them.
template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    sum_into_unaligned_rows(const __grid_constant__ CopyParameters parameters) {
  constexpr int kWidth = Vector<Element>::kWidth;
  struct alignas(16) Target {
    Element* first;
    int64_t count;
  };
  __shared__ Target targets[kLoopThreads];
  __shared__ uint4 vectors[kLoopThreads];
  const int lane = lane_index();
  const int first_thread = static_cast<int>(threadIdx.x) - lane;
  for_each_warp_task(ceil_div<int64_t>(parameters.vectors, kWarpThreads), [&](int64_t task) {
    const int64_t index = task * kWarpThreads + lane;
    float sums[kWidth] = {};
    Places<Element> places{};
    if (index < parameters.vectors) {
      places = places_of<Element>(parameters, index);
      add_parts(parameters, places.packed, sums);
    }
    __syncwarp();
    targets[threadIdx.x] = {places.caller, places.count};
    store_vectors(reinterpret_cast<Element*>(vectors + threadIdx.x), sums);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int element = i * kWarpThreads + lane;
      const Target target = targets[first_thread + element / kWidth];
      const Element value = reinterpret_cast<const Element*>(vectors + first_thread)[element];
      if (lane % kWidth < target.count) target.first[lane % kWidth] = value;
    }
  });
}

// Merges the axes that both tensors allow, since each costs a division. If the caller's tensor is
// transposed, neighbouring threads take two vectors of a row, which fill a sector of the stand-in.
StridedCopy arranged(const StridedCopy& copy) {
  StridedCopy result = copy;
  result.axis_count = 0;
  const int64_t width = kVectorBytes / size_of(copy.type);
  const bool in_pairs = copy.vector_axis > 0 && copy.columns > 0 &&
                        copy.columns % (2 * width) == 0 && copy.axis_count < StridedCopy::kMaxAxes;
  if (in_pairs) result.axes[result.axis_count++] = {2, copy.column_stride * width, width};
  for (int index = 0; index < copy.axis_count; ++index) {
    StridedCopy::Axis axis = copy.axes[index];
    if (index == copy.vector_axis) {
      if (in_pairs) axis = {axis.size / 2, 2 * axis.caller_stride, 2 * axis.packed_stride};
      result.vector_axis = result.axis_count;
    } else if (index > 0 && index - 1 != copy.vector_axis) {
      StridedCopy::Axis& inner = result.axes[result.axis_count - 1];
      if (axis.caller_stride == inner.size * inner.caller_stride &&
          axis.packed_stride == inner.size * inner.packed_stride) {
        inner.size *= axis.size;
        continue;
      }
    }
    result.axes[result.axis_count++] = axis;
  }
  return result;
}

template <auto kKernel>
void launch_copy(const StridedCopy& copy, void* caller, void* packed, void* stream) {
  const CopyParameters parameters{arranged(copy), caller, packed, copy.vectors(), copy.terms()};
  launch_for<kKernel, kLoopThreads>(parameters.vectors, stream, parameters);
}

}  // namespace

void copy_in(const StridedCopy& copy, void* caller, void* packed, void* stream) {
  with_any_element(copy.type, [&]<typename Element>() {
    launch_copy<gather<Element>>(copy, caller, packed, stream);
  });
}

void copy_out(const StridedCopy& copy, void* caller, void* packed, void* stream) {
  with_any_element(copy.type, [&]<typename Element>() {
    if (copy.column_stride == 1 && copy.columns % Vector<Element>::kWidth != 0) {
      return launch_copy<sum_into_unaligned_rows<Element>>(copy, caller, packed, stream);
    }
    launch_copy<sum_and_scatter<Element>>(copy, caller, packed, stream);
  });
}

}  // namespace attentile::cuda
