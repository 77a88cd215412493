// The kernels of sparse scores.
#pragma once

#include <cstdint>

#include "scores/problem.hpp"

namespace attentile::cuda::scores_kernels {

// Rows of 16-bit elements in whole, aligned vectors. Split rows have magnitudes, which are
// negative where a row has elements so far below its largest that the halves lose their bits.
struct ReadyRows {
  MatrixBatch rows;
  MatrixBatch magnitudes;
};

struct Mapping {
  MatrixItems items;
  MatrixBatch source;
  ReadyRows target;
  int64_t rows;
  int features;
  int padded_features;
  FeatureMap map;
};

struct Search {
  scores::Problem problem;
  ReadyRows q;
  ReadyRows k;
  int padded_features;
  int64_t tiles;        // of queries, over all items
  float scales[2];      // the problem's two
  bool stores_vectors;  // straight to a result whose arrays are packed and aligned
  void* candidates;
};

void launch_mapping(const Mapping& mapping, void* stream);

// A count leaves each row's own in the offset that starts the row.
void launch_portable_search(const Search& search, int64_t blocks, void* stream);
void launch_hopper_search(const Search& search, int64_t blocks, void* stream);

void launch_top_k_offsets(const scores::Problem& problem, void* stream);

}  // namespace attentile::cuda::scores_kernels
