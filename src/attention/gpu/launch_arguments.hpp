// An attention call as one launch sees it: a single batch axis, and plain pointers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/dropout.hpp"
#include "attention/geometry.hpp"
#include "attention/gpu/alarm.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/plans/gpu_common_plan.hpp"
#include "attention/problem.hpp"
#include "attention/query_block.hpp"
#include "base/layout.hpp"
#include "base/strided.hpp"

namespace attentile::cuda {

// What turns a product into a logit, and a weight into the one that is used. The arithmetic is in
// modifiers.cuh.
struct ScoreModifiers {
  float scale;    // NaN if every result is to take the exact route
  float softcap;  // 0: none
  float inverse_softcap;
  Numbers bias;
  Numbers alibi_slopes;
  Numbers sinks;

  const int64_t* dropout_seed;  // null: no dropout
  uint32_t dropout_threshold;
  float dropout_gain;  // 1 without dropout
  // Item i of this launch is item first_item + i * item_step of the whole batch.
  int64_t first_item;
  int64_t item_step;

  double exact_scale;
  bool weights_sum_to_one;  // over the call's keys: there is no sink, and rows are whole
};

struct LaunchArguments {
  const AttentionProblem& problem;
  const CommonGpuPlan& plan;
  AttentionData data;  // at this slice's first item
  std::byte* workspace;
  void* stream;
  BatchShape outer;  // the batch, with the launch's own axis cut to 1
  int64_t index;     // of this slice in `outer`
  const varlen::PackedTileMap* packed_map;
  PageTable pages = {};  // of k and v; only the Hopper forward kernel takes one

  int items() const { return static_cast<int>(plan.items); }
  int query_heads() const { return static_cast<int>(problem.query_heads); }

  RowStrides strides(const Layout& layout) const {
    return {layout.batch[plan.batch_axis], layout.head, layout.row};
  }

  template <typename T>
  Strided<T> view(void* pointer, const Layout& layout) const {
    if (!layout.present()) return {};
    return {static_cast<T*>(pointer), strides(layout), layout.column};
  }

  Numbers numbers(void* pointer, const Layout& layout) const {
    if (!layout.present()) return {};
    return {pointer, strides(layout), layout.column, layout.type};
  }

  GlobalRows rows(void* pointer, const Layout& layout, int64_t columns) const {
    if (!layout.present()) return {};
    return {pointer, strides(layout), static_cast<int>(columns)};
  }

  ResultRows result_rows(void* pointer, const Layout& layout, int64_t columns) const {
    return {rows(pointer, layout, columns), alarm()};
  }

  Alarm alarm() const { return {scratch<unsigned long long>(plan.alarm_offset)}; }

  template <typename T>
  T* scratch(int64_t offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }

  // Block b of a head is number (item * query_heads + head) * blocks_per_head + b.
  QueryBlock* query_blocks() const { return scratch<QueryBlock>(plan.query_blocks_offset); }
  int query_block_count() const {
    return items() * query_heads() * static_cast<int>(plan.blocks_per_head);
  }

  DropoutRow<uint32_t>* dropout_rows() const {
    return plan.dropout_rows_offset ? scratch<DropoutRow<uint32_t>>(*plan.dropout_rows_offset)
                                    : nullptr;
  }

  // The sequence in each tile of the tile map; null unless tiles follow one.
  const varlen::Sequence* query_owners() const {
    return problem.packed_sequences > 0 ? packed_map->queries.owners : nullptr;
  }

  Geometry geometry() const;
  ScoreModifiers modifiers() const;
};

}  // namespace attentile::cuda
