// Adds up a task's chunks in the order of a binary tree, whichever blocks computed them. That order
// gives a sequence the same bits in any batch.
//
// A node at level n is the sum of 2^n aligned chunks. A block adds up the nodes that lie wholly
// among its own chunks, and leaves the largest in the workspace: at most a left child and a right
// child of each level. The joining kernel adds up the rest.
#pragma once

#include "attention/decode/partial.cuh"
#include "attention/decode/schedule.cuh"

namespace attentile::cuda::decode {

struct Node {
  int level;
  int index;  // within its level

  ATTENTILE_DEVICE int first_chunk() const { return index << level; }
  ATTENTILE_DEVICE int chunks() const { return 1 << level; }
  ATTENTILE_DEVICE bool is_right_child() const { return (index & 1) != 0; }
  ATTENTILE_DEVICE Node parent() const { return {level + 1, index >> 1}; }
  ATTENTILE_DEVICE Node sibling() const { return {level, index ^ 1}; }
  ATTENTILE_DEVICE int slot() const { return 2 * level + (index & 1); }
};

// Takes some pieces of the chunk that this block has just computed, so that their loads are in
// flight at once. Each becomes that of the largest node that is now complete, which it returns.
template <int kCount>
ATTENTILE_DEVICE Node add_chunk(const Parameters& call, const DecodeTiles& tiles,
                                const Segment& segment, int chunk, const Piece (&pieces)[kCount],
                                Partial (&totals)[kCount]) {
  Node node{0, chunk};
#pragma unroll 1
  for (; node.is_right_child() && node.parent().first_chunk() >= segment.first_held;
       node = node.parent()) {
    Partial siblings[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      siblings[i] =
          Partial::read(partial_row(call, tiles, blockIdx.x, node.sibling().slot(), pieces[i].row),
                        tiles.columns, pieces[i].column);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i].add(siblings[i]);
  }
  return node;
}

// The sum of chunk(first) and the kCount - 1 that follow it. From `count` on they are empty.
template <int kCount, typename Chunk>
ATTENTILE_DEVICE Partial sum_of_chunks(int first, int count, Chunk chunk) {
  if constexpr (kCount == 1) {
    // Without a branch, all the loads are in flight at once.
    const Partial loaded = chunk(first < count ? first : 0);
    return first < count ? loaded : Partial{};
  } else {
    Partial total = sum_of_chunks<kCount / 2>(first, count, chunk);
    total.add(sum_of_chunks<kCount / 2>(first + kCount / 2, count, chunk));
    return total;
  }
}

// Whether a task that blocks shared has chunks in more than one of them.
ATTENTILE_DEVICE bool has_scattered_chunks(const Runs& runs, const FirstTask& first) {
  const int last_chunk = first.first_unit + first.cost.units() - first.cost.chunk_units;
  return runs.owner_of(first.first_unit) != runs.owner_of(last_chunk);
}

// One node of such a task, as the sum of those that blocks left in the workspace. Where a block
// left a larger node, that counts as its first part, and its other parts as empty.
class ScatteredNode {
 public:
  ATTENTILE_DEVICE ScatteredNode(const Parameters& call, const Runs& runs, const FirstTask& first,
                                 Node wanted)
      : call_(call), runs_(runs), first_(first), wanted_(wanted) {
    first_block_ = runs.owner_of(first.first_unit + wanted.first_chunk() * first.cost.chunk_units);
    first_held_ = chunks_of(first_block_);
  }

  ATTENTILE_DEVICE Partial sum(int row, int column) const {
    Partial left_children[DecodeChunks::kMaxLevels + 1];
    Partial total;
    int block = first_block_;
    Range<int> held = first_held_;
#pragma unroll 1
    for (int chunk = wanted_.first_chunk(); chunk < wanted_.first_chunk() + wanted_.chunks();) {
      while (chunk >= held.end) held = chunks_of(++block);
      Node node{0, chunk};
      while (held.covers(node.parent().first_chunk(), 2 * node.chunks())) node = node.parent();
      if (node.first_chunk() < chunk) break;
      chunk += node.chunks();
      total = Partial::read(partial_row(call_, call_.tiles, block, node.slot(), row),
                            call_.tiles.columns, column);
#pragma unroll 1
      for (; node.is_right_child() && node.level < wanted_.level; node = node.parent())
        total.add(left_children[node.level]);
      left_children[node.level] = total;
    }
    return total;
  }

 private:
  ATTENTILE_DEVICE Range<int> chunks_of(int block) const {
    const auto first_from = [&](int unit) {
      return first_.cost.first_chunk_from(
          clamped(unit - first_.first_unit, 0, first_.cost.units()));
    };
    const Range<int> run = runs_.of(block);
    return {first_from(run.begin), first_from(run.end)};
  }

  const Parameters& call_;
  Runs runs_;
  const FirstTask& first_;
  Node wanted_;
  int first_block_;
  Range<int> first_held_;
};

}  // namespace attentile::cuda::decode
