// The head and the weight that a slot holds, scaled as scaling.hpp describes.
#pragma once

#include "base/cuda/tile/numbers.cuh"
#include "select/gpu/launches.hpp"
#include "select/scaling.hpp"

namespace attentile::cuda::select_kernels {

template <typename Element>
class SlotSource {
 public:
  static constexpr int kWidth = Vector<Element>::kWidth;

  // The item and the query count within the slab. The queries that pad a tile have zeros.
  ATTENTILE_DEVICE SlotSource(const Scoring& scoring, int item, int query, int slot)
      : scoring_(scoring) {
    const SlabProblem& problem = scoring.problem;
    const selection::HeadSlots& slots = scoring.slots;
    const int heads = static_cast<int>(problem.heads);
    const int place = slots.count > slots.period ? slot & slots.period - 1 : slot;
    const int head = place < heads ? place : place - heads;
    const auto offset_in = [&](const selection::Operand& of) {
      return problem.offset(of, item, smaller(query, scoring.slab.queries - 1)) +
             head * of.layout.head;
    };
    row = static_cast<const Element*>(problem.q.data) + offset_in(problem.q);
    features = query < scoring.slab.queries ? static_cast<int>(problem.features) : 0;
    weight_ = read_number(
        {.data = problem.weights.data, .strides = {}, .type = problem.weights.layout.type},
        offset_in(problem.weights));
    log2_copies_ = __clz(slots.period) - __clz(slots.count) + (head + heads < slots.period ? 1 : 0);
  }

  ATTENTILE_DEVICE bool in_vectors() const {
    return scoring_.problem.q.layout.column == 1 && reinterpret_cast<uintptr_t>(row) % 16 == 0;
  }

  // Zeros follow the last feature.
  ATTENTILE_DEVICE Vector<Element> read(int first) const {
    if (in_vectors() && first + kWidth <= features)
      return *reinterpret_cast<const Vector<Element>*>(row + first);
    const int64_t step = scoring_.problem.q.layout.column;
    Vector<Element> vector;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      vector.elements[i] = first + i < features ? row[(first + i) * step] : Element(0.0F);
    }
    return vector;
  }

  // For a head whose largest magnitude is this. float16 has no room for a shift, and its products
  // need none.
  ATTENTILE_DEVICE int shift_for(float largest) const {
    if (largest == 0 || !(largest < kInfinity)) return selection::kNoShift;
    if (std::is_same_v<Element, Float16>) return 0;
    return selection::head_shift(ilogbf(largest), scoring_.problem.scale_exponent);
  }

  ATTENTILE_DEVICE float head_factor(int shift) const {
    return ldexpf(static_cast<float>(scoring_.problem.sign()),
                  shift == selection::kNoShift ? 0 : shift);
  }

  // `top` is the query's, and starts as kNoShift.
  ATTENTILE_DEVICE void raise_top(int& top, int shift) const {
    if (shift != selection::kNoShift && weight_ != 0 && fabsf(weight_) < kInfinity)
      atomicMax(&top, ilogbf(weight_) - shift);
  }

  ATTENTILE_DEVICE float weight(int top, int shift) const {
    const int log2_slots = 32 - __clz(scoring_.slots.count - 1);
    return ldexpf(weight_, selection::weight_shift(shift, top, log2_slots) - log2_copies_);
  }

  const Element* row;
  int features;

 private:
  const Scoring& scoring_;
  float weight_;
  int log2_copies_;  // of how many slots hold this head
};

}  // namespace attentile::cuda::select_kernels
