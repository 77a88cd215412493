// What the kernels of the forward pass are given, and what they hand to each other.
#pragma once

#include <cuda.h>

#include "base/cuda/runtime/launch.cuh"
#include "base/divisor.hpp"
#include "delta/gpu/call.hpp"
#include "delta/hopper/inverse.cuh"
#include "delta/hopper_forward_plan.hpp"

namespace attentile::cuda::delta_kernels::forward {

using Plan = HopperForwardPlan;
using Prepared = Plan::Prepared;
using RowNumbers = float[kThreadRows];
using Square = Accumulator<kChunkTokens>;
using SquareTile = SharedTile<kChunkTokens, kPanelColumns>;

inline constexpr int kSliceColumns = Plan::kSliceColumns;

// A number for each column of an accumulator, in an order that lets a thread load its four of each
// block of 16 at once.
template <int kColumns>
struct ColumnNumbers {
  float4 fours[kColumns / 4];

  // This thread's, by the columns that Accumulator::for_each names.
  struct Own {
    float4 fours[kColumns / kBlockSide];

    ATTENTILE_DEVICE float operator[](int column) const {
      const float4& four = fours[column / kBlockSide];
      return column % kBlockSide < 8 ? (column % 2 == 0 ? four.x : four.y)
                                     : (column % 2 == 0 ? four.z : four.w);
    }

    template <int kWidth>
    ATTENTILE_DEVICE void scale(Accumulator<kWidth>& matrix) const {
      matrix.for_each([&](float& value, int, int column) { value *= (*this)[column]; });
    }
  };

  ATTENTILE_DEVICE float& operator[](int column) {
    return reinterpret_cast<float*>(fours)[(column & ~14) | (column & 6) << 1 | (column & 8) >> 2];
  }

  ATTENTILE_DEVICE Own read(Place place) const {
    Own own;
#pragma unroll
    for (int block = 0; block < kColumns / kBlockSide; ++block)
      own.fours[block] = fours[4 * block + place.lane % 4];
    return own;
  }
};

// How a chunk acts. None of it depends on the state S or on the values:
//
//   R   = V - diag(key_factors) K S
//   out = scale (diag(query_factors) Q S + to_outputs^T R)
//   S   = diag(decays) S + to_state^T R
template <int kFeatures>
struct Weights {
  ColumnNumbers<kChunkTokens> key_factors;
  ColumnNumbers<kChunkTokens> query_factors;
  ColumnNumbers<Plan::kMostFeatures> decays;
  SquareTile to_outputs;
  SquareTile to_state[kFeatures / kPanelColumns];
};

struct Parameters {
  CUtensorMap q, k, v, out;
  Call call;
  Plan plan;
  std::byte* workspace;
  Divisor value_heads;
  Divisor group;

  ATTENTILE_DEVICE RowSpan key_rows(const RowSpan& of_value_head) const {
    RowSpan rows = of_value_head;
    rows.head = group.divide(rows.head).quotient;
    return rows;
  }

  // T is Weights or Stage, as the plan says.
  template <typename T>
  ATTENTILE_DEVICE std::byte* prepared(int chunk, int head) const {
    return workspace + plan.prepared_chunks + sizeof(T) * (chunk * call.value_heads + head);
  }
};

// With a decay for each feature, the sweep gets them multiplied by their decays since the chunk
// began.
template <int kFeatures>
struct ChunkRows {
  SharedTile<kChunkTokens, kFeatures> q;
  SharedTile<kChunkTokens, kFeatures> k;

  ATTENTILE_DEVICE void load(const Parameters& parameters, const RowSpan& of_value_head,
                             Barrier& done) {
    const RowSpan rows = parameters.key_rows(of_value_head);
    k.load(parameters.k, rows, done);
    q.load(parameters.q, rows, done);
  }
};

template <int kFeatures>
struct Stage {
  ChunkRows<kFeatures> rows;
  Weights<kFeatures> weights;
};
static_assert(sizeof(Weights<64>) == Plan::weight_bytes(64));
static_assert(sizeof(Stage<128>) == Plan::weight_bytes(128) + Plan::row_bytes(128));

// Calls run<Element, features>().
template <typename Run>
void with_tile(const Parameters& parameters, Run run) {
  with_element(parameters.call.q.type, [&]<typename Element>() {
    with_flag(parameters.plan.tile_features > 64,
              [&]<bool kWide>() { run.template operator()<Element, kWide ? 128 : 64>(); });
  });
}

void launch_head_weights(const Parameters& parameters, void* stream);
void launch_feature_weights(const Parameters& parameters, void* stream);
void launch_prepared_sweep(const Parameters& parameters, void* stream);
void launch_fused_sweep(const Parameters& parameters, void* stream);

}  // namespace attentile::cuda::delta_kernels::forward
