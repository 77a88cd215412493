// Takes the ring sweep's results from shared memory to global memory, through the gate.
#pragma once

#include "linear/hopper/mapped_fragments.cuh"
#include "linear/hopper/ring_shared.cuh"
#include "linear/hopper/thread_rows.cuh"

namespace attentile::cuda::linear_kernels {

// `first` is a chunk's first row in the segment.
template <typename Block>
class RingResultWriter {
  using Shared = RingShared<Block::kPanels>;
  using Raw = RawPanel<BFloat16>;
  using Values = float[Raw::kPasses][Raw::kWidth];

 public:
  ATTENTILE_DEVICE RingResultWriter(const Block& block, int64_t gate_offset, int64_t result_offset)
      : block_(block),
        gate_(block.sweep.gate.view, gate_offset, sizeof(BFloat16), block.begin,
              block.tokens_before(block.x_end), block.first_u, block.sweep.u_columns),
        result_(block.sweep.result, result_offset + block.x_slice * block.sweep.result.part,
                block.rounds() ? sizeof(BFloat16) : sizeof(float), block.begin,
                block.tokens_before(block.end), block.first_u, block.sweep.u_columns) {}

  // As a group of its own, which a gate needs.
  ATTENTILE_DEVICE void run(Shared& shared) const {
    constexpr int kAhead = 3;
    for (int n = 0; n < block_.chunks; ++n) {
      Raw gate = {};
      if (block_.gated()) {
        gate_.for_each(block_.first_row(n),
                       [&](int, int pass, const std::byte* address, bool present) {
                         gate.vectors[pass] = stream_vector(address, present);
                       });
        gate_.prefetch(block_.first_row(n + kAhead));
      }
      write(shared, n, gate);
    }
  }

  ATTENTILE_DEVICE void write(Shared& shared, int n, const Raw& gate = {}) const {
    RingResult& result = shared.results[shared.finished.wait(n)];
    const int first = block_.first_row(n);
    if (block_.rounds_first()) {
      Raw rounded;
      rounded.load(result.rounded);
      write_rounded(rounded, first);
    } else {
      if (block_.gated()) apply_gate(result.wide, gate, first);
      if (!block_.rounds()) write_wide(result.wide, first);
    }
    release_after_loads(shared.finished, n);
  }

 private:
  // Writes the result if it is of bfloat16, and else leaves it in the tile.
  ATTENTILE_DEVICE void apply_gate(ResultTile& tile, const Raw& gate, int first) const {
    Values values;
    read(tile, values);
    multiply_by_slopes(values, gate);
    if (block_.rounds()) {
      Raw rounded;
#pragma unroll
      for (int pass = 0; pass < Raw::kPasses; ++pass) {
        const auto pair = [&](int i) {
          return pack_pair<BFloat16>(values[pass][i], values[pass][i + 1]);
        };
        rounded.vectors[pass] = {pair(0), pair(2), pair(4), pair(6)};
      }
      write_rounded(rounded, first);
    } else {
#pragma unroll
      for (int pass = 0; pass < Raw::kPasses; ++pass)
        store_vectors(&tile[Raw::row(pass)][Raw::column()], values[pass]);
      __syncwarp();
    }
  }

  ATTENTILE_DEVICE void write_rounded(Raw& rounded, int first) const {
    // Otherwise each vector is made behind the branch of its store, where they cannot overlap.
    for (uint4& vector : rounded.vectors) pin(vector.x);
    result_.for_each(first, [&](int panel, int pass, std::byte* address, bool present) {
      if (panel == 0 && present) *reinterpret_cast<uint4*>(address) = rounded.vectors[pass];
    });
  }

  static ATTENTILE_DEVICE void read(const ResultTile& tile, Values& values) {
#pragma unroll
    for (int pass = 0; pass < Raw::kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < Raw::kWidth; i += 4) {
        const auto four =
            *reinterpret_cast<const float4*>(&tile[Raw::row(pass)][Raw::column() + i]);
        values[pass][i] = four.x;
        values[pass][i + 1] = four.y;
        values[pass][i + 2] = four.z;
        values[pass][i + 3] = four.w;
      }
    }
  }

  ATTENTILE_DEVICE void multiply_by_slopes(Values& values, const Raw& gate) const {
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int pass = 0; pass < Raw::kPasses; ++pass) {
        const uint4& vector = gate.vectors[pass];
        const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(values[pass] + 2 * i, words[i]);
      }
    };
    if (block_.has_elu()) {
      for_each_pair([](float* pair, uint32_t word) {
        const float2 slopes = elu_slopes(word);
        pair[0] *= slopes.x;
        pair[1] *= slopes.y;
      });
    } else {
      for_each_pair([](float* pair, uint32_t word) {
        pair[0] = times_relu_slope(pair[0], unpack_pair<BFloat16>(word).x);
        pair[1] = times_relu_slope(pair[1], unpack_pair<BFloat16>(word).y);
      });
    }
  }

  // Each instruction fills whole cache lines. Halves of sectors take twice the time.
  ATTENTILE_DEVICE void write_wide(const ResultTile& tile, int first) const {
    result_.for_each(first, [&](int half, int pass, std::byte* address, bool present) {
      const auto four = *reinterpret_cast<const float4*>(
          &tile[Raw::row(pass)][(half * kSide + Raw::column()) / 2]);
      if (present) *reinterpret_cast<float4*>(address) = four;
    });
  }

  const Block& block_;
  ThreadRows<1> gate_;
  ThreadRows<2> result_;  // float32 takes both
};

}  // namespace attentile::cuda::linear_kernels
