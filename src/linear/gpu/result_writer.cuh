// Takes a chunk's result from the state group's registers to global memory.
#pragma once

#include <cstdint>

#include "linear/gpu/sweep_block.cuh"

namespace attentile::cuda::linear_kernels {

template <typename Element, typename Block>
class ResultWriter {
  using Raw = RawPanel<Element>;

 public:
  ATTENTILE_DEVICE ResultWriter(const Block& block, ResultPlace<Element>& place)
      : block_(block), sweep_(block.sweep), place_(place) {
    if (group_thread() == 0) {
      place = {
          block.template slice<Element>(sweep_.gate, block.x_end, block.first_u, sweep_.u_columns),
          sweep_.result.offset(block.head_id, block.x_slice) +
              block.begin * sweep_.result.layout.row + block.first_u};
    }
    state_group_sync();
  }

  ATTENTILE_DEVICE void prefetch(int first) const {
    if (gated()) place_.gate.template prefetch<1>(first);
  }

  // Turns the result through shared memory, so that each row leaves in whole cache lines.
  ATTENTILE_DEVICE void write(Square& transposed, int first, const float* factors,
                              ResultTile& tile) const {
    Raw inputs = {};
    if (gated()) inputs.load(place_.gate, first, 0);
    store_transposed(transposed, thread_row(0), tile);
    state_group_sync();

    float values[Raw::kPasses][Raw::kWidth];
#pragma unroll
    for (int pass = 0; pass < Raw::kPasses; ++pass) {
      const float factor = Block::kGeneral ? factors[Raw::row(pass)] : scale();
#pragma unroll
      for (int i = 0; i < Raw::kWidth; i += 4) {
        const auto four =
            *reinterpret_cast<const float4*>(&tile[Raw::row(pass)][Raw::column() + i]);
        values[pass][i] = four.x * factor;
        values[pass][i + 1] = four.y * factor;
        values[pass][i + 2] = four.z * factor;
        values[pass][i + 3] = four.w * factor;
      }
    }
    if (gated() && sweep_.gate.map == FeatureMap::relu) {
      apply_gate(values, inputs, [](float value, float x) { return times_relu_slope(value, x); });
    } else if (gated()) {
      apply_gate(values, inputs, [](float value, float x) { return times_elu_slope(value, x); });
    }
    const auto store_as = [&](auto* data) {
      for_each_row(first, [&](int pass, int64_t at) { store_vectors(data + at, values[pass]); });
    };
    if (sizeof(Element) == 4 || sweep_.result.layout.type == ElementType::float32) {
      store_as(reinterpret_cast<float*>(sweep_.result.data));
    } else {
      store_as(reinterpret_cast<Element*>(sweep_.result.data));
    }
  }

 private:
  ATTENTILE_DEVICE bool gated() const {
    return Block::kGeneral && sweep_.emits && sweep_.gate.map != FeatureMap::none;
  }

  ATTENTILE_DEVICE float scale() const {
    return sweep_.reversed() ? 1 : static_cast<float>(sweep_.scale);
  }

  // Calls visit(pass, offset) for each of this thread's vectors that the result has.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_row(int first, Visit visit) const {
    const int tokens = static_cast<int>(block_.end - block_.begin);
    const int rows = Raw::column() < place_.gate.columns ? tokens - first : 0;
    const int64_t stride = sweep_.result.layout.row;
    int64_t offset = place_.offset + (first + Raw::row(0)) * stride + Raw::column();
#pragma unroll
    for (int pass = 0; pass < Raw::kPasses; ++pass, offset += Raw::kPassRows * stride) {
      if (Raw::row(pass) < rows) visit(pass, offset);
    }
  }

  template <typename TimesSlope>
  static ATTENTILE_DEVICE void apply_gate(float (&values)[Raw::kPasses][Raw::kWidth],
                                          const Raw& inputs, TimesSlope times_slope) {
#pragma unroll
    for (int pass = 0; pass < Raw::kPasses; ++pass) {
      float input[Raw::kWidth];
      unpack_vector<Element>(inputs.vectors[pass], input);
#pragma unroll
      for (int i = 0; i < Raw::kWidth; ++i) {
        values[pass][i] = times_slope(values[pass][i], input[i]);
      }
    }
  }

  const Block& block_;
  const Sweep& sweep_;
  const ResultPlace<Element>& place_;
};

}  // namespace attentile::cuda::linear_kernels
