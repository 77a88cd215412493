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

// Takes a piece of the chunk that this block has just computed. If the task is then complete,
// `total` is its sum. Otherwise the largest node that is complete goes to the workspace.
ATTENTILE_DEVICE void add_chunk(const Parameters& call, const DecodeTiles& tiles,
                                const Segment& segment, int row, int column, Partial& total) {
  const auto place = [&](Node node) {
    return partial_row(call, tiles, blockIdx.x, node.slot(), row);
  };
  Node node{0, segment.parts.begin};
#pragma unroll 1
  for (; node.is_right_child() && node.parent().first_chunk() >= segment.first_held;
       node = node.parent()) {
    total.add(Partial::read(place(node.sibling()), tiles.columns, column));
  }
  if (!segment.completes_task()) total.write(place(node), tiles.columns, column);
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

// The nodes that blocks left of a task that they shared.
class SharedChunks {
 public:
  ATTENTILE_DEVICE SharedChunks(const Parameters& call, const Runs& runs, const FirstTask& first)
      : call_(call), runs_(runs), first_(first) {}

  // If not, one block had them all, and has written the results.
  ATTENTILE_DEVICE bool need_joining() const { return owner_of(0) != owner_of(count() - 1); }
  ATTENTILE_DEVICE int count() const { return 1 << first_.cost.levels; }

  // A piece of `wanted`. Where a block left a larger node, that counts as its first part, and its
  // other parts as empty.
  ATTENTILE_DEVICE Partial sum_of(Node wanted, int row, int column) const {
    Partial left_children[DecodeChunks::kMaxLevels + 1];
    Partial total;
#pragma unroll 1
    for (int chunk = wanted.first_chunk(); chunk < wanted.first_chunk() + wanted.chunks();) {
      const int block = owner_of(chunk);
      const Range<int> held = chunks_of(block);
      Node node{0, chunk};
      while (held.covers(node.parent().first_chunk(), 2 * node.chunks())) node = node.parent();
      if (node.first_chunk() < chunk) break;
      chunk += node.chunks();
      total = Partial::read(partial_row(call_, call_.tiles, block, node.slot(), row),
                            call_.tiles.columns, column);
#pragma unroll 1
      for (; node.is_right_child() && node.level < wanted.level; node = node.parent())
        total.add(left_children[node.level]);
      left_children[node.level] = total;
    }
    return total;
  }

 private:
  ATTENTILE_DEVICE int owner_of(int chunk) const {
    return runs_.owner_of(first_.first_unit + chunk * first_.cost.chunk_units);
  }

  ATTENTILE_DEVICE Range<int> chunks_of(int block) const {
    const auto first_from = [&](int unit) {
      const unsigned within = clamped(unit - first_.first_unit, 0, first_.cost.units());
      return static_cast<int>(ceil_div<unsigned>(within, first_.cost.chunk_units));
    };
    const Range<int> run = runs_.of(block);
    return {first_from(run.begin), first_from(run.end)};
  }

  const Parameters& call_;
  const Runs& runs_;
  const FirstTask& first_;
};

}  // namespace attentile::cuda::decode
