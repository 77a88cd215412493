// The rows of a block in the backward pass, which are up to 64 heads of one query.
#pragma once

#include "attention/hopper/latent/task.cuh"
#include "attention/sparse/hopper/latent/parameters.hpp"
#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda::hopper::latent {

struct HeadRows {
  int list;
  int row_block;
  ListOwner owner;
  int count;

  ATTENTILE_DEVICE HeadRows(const ListedBackward& call, int of_list, int of_block)
      : list(of_list),
        row_block(of_block),
        owner(call.keys.owner(list)),
        count(smaller(call.keys.group_heads - row_block * kRows, kRows)) {}

  ATTENTILE_DEVICE int head(int row) const { return owner.first_head + row_block * kRows + row; }

  // Null past the last row.
  ATTENTILE_DEVICE const char* address(const RowSource& source, int row) const {
    return row < count ? source.data + source.strides.offset(owner.item, head(row), owner.query)
                       : nullptr;
  }

  ATTENTILE_DEVICE BoxOrigin parked(const ListedBackward& call, int kind, int tile) const {
    return {0, tile * kRows, row_block * ListedBackward::kParkedKinds + kind,
            list - call.first_of_chunk};
  }
};

}  // namespace attentile::cuda::hopper::latent
