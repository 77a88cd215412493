// How Hopper's latent kernel cuts up a forward call. See docs/internals/latent.md.
#pragma once

#include <cstdint>
#include <string>

#include "attention/problem.hpp"
#include "base/target.hpp"

namespace attentile {

// A row is one query of one head, and a group is the query heads that share a key head. A team of
// blocks takes the same keys at the same time, each block for its own rows of a group.
struct LatentPlan {
  static constexpr int kRows = 64;  // of a block
  static constexpr int kKeys = 64;  // of a tile
  static constexpr int kKeyFeatures = 576;
  static constexpr int kLeastKeyFeatures = 257;
  static constexpr int kValueFeatures = 512;
  // A partial result is a row's values, then its reference logit and its sum, and padding.
  static constexpr int kPartialPitch = kValueFeatures + 8;
  static constexpr int kReportBytes = 256;  // that each block leaves for the second kernel

  // Under batch_invariant, the parts into which a sequence's tiles of keys are cut. More parts
  // hasten a small batch, and their partial results slow down a large one; the square root is a
  // compromise. It never falls with more tiles, and never rises with more rows.
  ATTENTILE_HOST_DEVICE static int invariant_parts(int rows, int tiles) {
    const int block_rows = smaller(rows, kRows);
    const int weight = larger(block_rows * block_rows / 256, 2);
    int parts = 1;
    while (parts < kMostParts && (parts + 1) * (parts + 1) * weight <= tiles &&
           int64_t{parts + 1} * rows <= kMostPartRows) {
      ++parts;
    }
    return parts;
  }
  static constexpr int kMostParts = 64;
  static constexpr int kMostPartRows = 1024;  // in all the parts of one group

  // A partial result of many rows takes as long to write and read as a few tiles of keys do.
  static int least_share_of(int64_t rows) { return rows > kRows / 2 ? 3 : 2; }

  // Cutting costs less in a small call, whose few teams write few partial results.
  ATTENTILE_HOST_DEVICE static unsigned cutting_units(unsigned share) {
    return smaller(3 + share / 2, 8U);
  }

  int teams = 0;
  int team_blocks = 1;
  int cluster = 1;      // with 2, neighbours in a team each load half of the keys, for both
  int box_rows = 0;     // that the copy engine loads at a time; 0 if threads gather the keys
  int least_share = 1;  // in units of the schedule
  bool may_split = false;
  // The rows of partial results for half a team. Under batch_invariant they are those for one group
  // of a sequence, or of a packed token if that takes less room.
  int partial_rows = 0;
  bool partials_by_token = false;

  int64_t partials_offset = 0;  // the reports come first
  int64_t workspace_bytes = 0;

  int blocks() const { return teams * team_blocks; }
};

// Whether the values are the first of enough key features, and all rows are aligned vectors.
bool has_latent_shape(const AttentionProblem& problem);

// For a problem that has rows, and that the kernel takes.
LatentPlan plan_latent(const AttentionProblem& problem, const GpuInfo& gpu);

std::string describe(const LatentPlan& plan);

}  // namespace attentile
