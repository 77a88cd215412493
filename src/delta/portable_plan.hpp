// The plan of the delta rule's chunked kernels for every card from Ampere on.
#pragma once

#include <cstdint>
#include <string>

#include "base/device_info.hpp"
#include "base/workspace.hpp"
#include "delta/problem.hpp"

namespace attentile {
namespace delta {

// These kernels cut every matrix into tiles of 16 x 16, and so the features into steps of 16. The
// tensor cores get a tile as the sum of one to three pieces of bfloat16.
inline constexpr int kTileSize = 16;
inline constexpr int kPieceBytes = 512;
inline constexpr int kChunkTiles = 4;
inline constexpr int kTriangleTiles = 10;  // on and below the diagonal of a chunk's square

// The sizes in bytes, and counts, that follow from the inputs' type.
struct TileFormat {
  int plain;  // this many pieces hold an input exactly
  int fine;   // for the terms of sums that cancel when keys repeat

  constexpr explicit TileFormat(ElementType type)
      : plain(type == ElementType::float32   ? 3
              : type == ElementType::float16 ? 2
                                             : 1),
        fine(larger(plain, 2)) {}

  constexpr int plain_bytes() const { return plain * kPieceBytes; }
  constexpr int fine_bytes() const { return fine * kPieceBytes; }

  // How many steps a warp works on at once. The key features are padded to a multiple of that.
  constexpr int steps_together() const { return plain == 1 ? 2 : 1; }

  // The parts of a record.
  constexpr int read_step_bytes() const { return 2 * kChunkTiles * plain_bytes(); }
  constexpr int write_step_bytes() const { return kChunkTiles * plain_bytes() + kTileSize * 4; }
  constexpr int scores_bytes() const { return kTriangleTiles * plain_bytes(); }
  static constexpr int betas_bytes() { return kChunkTiles * kTileSize * 4; }
  constexpr int feedback_bytes() const { return kTriangleTiles * fine_bytes(); }
};

// A record holds all that a sweep needs of one chunk of one head, apart from its values. The reads
// come first, and these are the offsets of the rest. portable/prepare.cu says what they are.
struct RecordLayout {
  int scores = 0;
  int betas = 0;
  int feedback = 0;  // only in a backward pass
  int writes = 0;
  int bytes = 0;
};

inline constexpr int kPortableSharedBytes = 99 * 1024;

// A sweep's shared memory holds its state, and a ring of slots. Each slot costs a barrier, so they
// are as large as lets two of them fit beside the largest state.
inline constexpr int kStateStepBytes = kChunkTiles * kTileSize * kTileSize * 4;
inline constexpr int kSlotBytes = 8 * TileFormat(ElementType::bfloat16).write_step_bytes();
inline constexpr int kMostSlots = 4;

}  // namespace delta

struct PortableDeltaPlan {
  int round_heads = 0;  // so many value heads at a time share the workspace
  int key_steps = 0;
  int value_steps = 0;
  int slots = 0;        // of a sweep's ring
  int sweep_warps = 0;  // that have columns, out of four; any others make all the copies
  delta::RecordLayout record;
  int64_t records_offset = 0;

  // What the backward pass's sweeps leave for each chunk.
  int64_t states_offset = 0;
  int64_t grad_states_offset = 0;
  int64_t errors_offset = 0;
  int64_t grad_updates_offset = 0;
};

// They take every call.
PortableDeltaPlan plan_portable_delta(const DeltaProblem& problem, const GpuInfo& gpu,
                                      WorkspaceLayout& workspace);

std::string describe(const PortableDeltaPlan& plan);

}  // namespace attentile
