// Writes a warp's 16 rows of a result. They leave in strips through shared memory, so that stores
// fill whole lines of the cache whichever way the result lies.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/matrix.cuh"
#include "vnm/hopper/pipeline.cuh"

namespace attentile::cuda::vnm_kernels {

template <int kColumns>
struct ResultWriter {
  uint32_t words[kColumns / 4];  // as in Fragments
  uint4* strip;
  uint16_t* out;
  int warp;  // among those that multiply
  int rows;
  int columns;

  ATTENTILE_DEVICE void write(const HopperProduct& call) const {
    if (call.writes == vnm::Writes::along) {
      write_along(call.out.strides.row);
    } else if (call.writes == vnm::Writes::down) {
      write_down(call.out.column);
    } else {
      write_elements(call.out.strides.row, call.out.column);
    }
  }

 private:
  // Strips of 8 x 64. Here and below, a vector of padding spreads rows over the banks.
  ATTENTILE_DEVICE void write_along(int64_t stride) const {
    const int lane = lane_index();
    const int column = lane % 8 * 8;
#pragma unroll
    for (int first = 0; first < kColumns; first += 64) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t* const own = words + first / 4 + half * 8 + r;
          const uint32_t four[] = {own[0], own[2], own[4], own[6]};
          store_matrices(shared_address(strip + lane % 8 * 9 + half * 4 + lane / 8), four);
        }
        __syncwarp();
#pragma unroll
        for (int down = 0; down < 8; down += 4) {
          const uint4 vector = strip[(down + lane / 8) * 9 + lane % 8];
          const int row = r * 8 + down + lane / 8;
          if (row < rows && first + column < columns) {
            *reinterpret_cast<uint4*>(out + row * stride + first + column) = vector;
          }
        }
      }
    }
  }

  // A warpgroup joins its strips into one of 64 x 32, which it holds transposed.
  ATTENTILE_DEVICE void write_down(int64_t stride) const {
    const int lane = lane_index();
    const int member = warp % kGroupWarps;
    uint4* const joint = strip - member * kStripVectors;
    const uint32_t target =
        shared_address(joint + (lane / 16 * 8 + lane % 8) * 9 + member * 2 + lane / 8 % 2);
    const int row = lane % 8 * 8 - member * kSlabRows;
    const auto wait_for_group = [&] { named_barrier_sync(1 + warp / kGroupWarps, kGroupThreads); };
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      wait_for_group();
      store_transposed_matrices(target, words + first / 4);
      store_transposed_matrices(target + 16 * 9 * sizeof(uint4), words + first / 4 + 4);
      wait_for_group();
#pragma unroll
      for (int across = 0; across < 32; across += 16) {
        const int column = across + member * 4 + lane / 8;
        const uint4 vector = joint[column * 9 + lane % 8];
        if (row < rows && first + column < columns) {
          *reinterpret_cast<uint4*>(out + (first + column) * stride + row) = vector;
        }
      }
    }
  }

  // Strips of 16 x 32.
  ATTENTILE_DEVICE void write_elements(int64_t row_stride, int64_t column_stride) const {
    const uint32_t target = shared_address(strip + lane_index() % 16 * 5 + lane_index() / 16);
    const bool down = row_stride == 1;
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      __syncwarp();
      store_matrices(target, words + first / 4);
      store_matrices(target + 32, words + first / 4 + 4);
      __syncwarp();
#pragma unroll 1
      for (unsigned at = lane_index(); at < kSlabRows * 32; at += kWarpThreads) {
        const int row = down ? at % kSlabRows : at / 32;
        const int column = down ? at / kSlabRows : at % 32;
        if (row >= rows || first + column >= columns) continue;
        out[row * row_stride + (first + column) * column_stride] =
            reinterpret_cast<const uint16_t*>(strip + row * 5)[column];
      }
    }
  }
};

}  // namespace attentile::cuda::vnm_kernels
