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

// Calls move(caller, packed, count) for each vector, of which `count` elements are no padding.
template <typename Element, typename Move>
ATTENTILE_DEVICE void for_each_vector(const CopyParameters& parameters, Move move) {
  const StridedCopy& copy = parameters.copy;
  for_each_thread_task(parameters.vectors, [&](int64_t index) {
    auto* caller = static_cast<Element*>(parameters.caller);
    auto* packed = static_cast<Element*>(parameters.packed);
    int64_t count = 0;
    for (int axis = 0; axis < copy.axis_count; ++axis) {
      const int64_t digit = take_digit(index, copy.axes[axis].size);
      caller += digit * copy.axes[axis].caller_stride;
      packed += digit * copy.axes[axis].packed_stride;
      if (axis == copy.vector_axis) count = copy.columns - digit * Vector<Element>::kWidth;
    }
    move(caller, packed, count);
  });
}

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    gather(const __grid_constant__ CopyParameters parameters) {
  for_each_vector<Element>(parameters, [&](const Element* caller, Element* packed, int64_t count) {
    Vector<Element> vector;
#pragma unroll
    for (int i = 0; i < vector.kWidth; ++i) {
      vector.elements[i] = i < count ? caller[i * parameters.copy.column_stride] : Element(0.0F);
    }
    *reinterpret_cast<Vector<Element>*>(packed) = vector;
  });
}

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    sum_and_scatter(const __grid_constant__ CopyParameters parameters) {
  constexpr int kWidth = Vector<Element>::kWidth;
  const StridedCopy& copy = parameters.copy;
  for_each_vector<Element>(parameters, [&](Element* caller, const Element* packed, int64_t count) {
    float sums[kWidth] = {};
    for (int64_t term = 0; term < parameters.terms; ++term) {
      const Element* part = packed;
      int64_t index = term;
      for (int axis = 0; axis < copy.summed_axis_count; ++axis) {
        part +=
            take_digit(index, copy.summed_axes[axis].size) * copy.summed_axes[axis].packed_stride;
      }
      const Vector<Element> vector = *reinterpret_cast<const Vector<Element>*>(part);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i] += static_cast<float>(vector.elements[i]);
    }
    store_strided(caller, copy.column_stride, count, sums);
  });
}

template <auto kKernel>
void launch_copy(const StridedCopy& copy, void* caller, void* packed, void* stream) {
  const CopyParameters parameters{copy, caller, packed, copy.vectors(), copy.terms()};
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
    launch_copy<sum_and_scatter<Element>>(copy, caller, packed, stream);
  });
}

}  // namespace attentile::cuda
