// How the threads of the first kernel share out the joining of a task's partial results.
#pragma once

#include "attention/decode/partial.cuh"

namespace attentile::cuda::decode {

// The pieces of a task that one thread joins. A piece is the columns of one Partial.
class Pieces {
 public:
  ATTENTILE_DEVICE static Pieces in_block(const DecodeTiles& tiles) {
    return {tiles, threadIdx.x, kThreads};
  }

  // The blocks take turns at eight pieces.
  ATTENTILE_DEVICE static Pieces in_cluster(const Parameters& call, const DecodeTiles& tiles) {
    constexpr unsigned kRun = 8;
    const unsigned rank = blockIdx.x & (call.cluster - 1);
    const unsigned first = (threadIdx.x / kRun * call.cluster + rank) * kRun;
    return {tiles, first + threadIdx.x % kRun, static_cast<unsigned>(kThreads * call.cluster)};
  }

  ATTENTILE_DEVICE Piece piece() const {
    return {static_cast<int>(piece_ / row_pieces_),
            static_cast<int>(piece_ % row_pieces_ * Partial::kWidth)};
  }
  ATTENTILE_DEVICE bool within(const Task& task) const { return piece_ < task.rows * row_pieces_; }
  ATTENTILE_DEVICE void advance() { piece_ += step_; }

 private:
  ATTENTILE_DEVICE Pieces(const DecodeTiles& tiles, unsigned first, unsigned step)
      : row_pieces_(tiles.columns / Partial::kWidth), piece_(first), step_(step) {}

  unsigned row_pieces_;
  unsigned piece_;
  unsigned step_;
};

}  // namespace attentile::cuda::decode
