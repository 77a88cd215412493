// An attention call as one launch sees it: a single batch axis, and plain pointers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/geometry.hpp"
#include "attention/gpu/alarm.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/plans/gpu_common_plan.hpp"
#include "attention/problem.hpp"
#include "attention/query_block.hpp"
#include "attention/score_modifiers.hpp"
#include "base/layout.hpp"
#include "base/strided.hpp"

namespace attentile::cuda {

struct DeviceMath;
using Softcap = modifier::Softcap<float, DeviceMath>;
using Dropout = modifier::Dropout<float, DeviceMath>;

// What turns a product into a logit, and a weight into the one that is used.
struct ScoreModifiers {
  float scale;  // NaN if every result is to take the exact route
  Softcap softcap;
  Numbers bias;
  Numbers alibi_slopes;
  Numbers sinks;

  const int64_t* dropout_seed;  // null: no dropout
  Dropout dropout;
  // Item i of this launch is item first_item + i * item_step of the whole batch.
  int64_t first_item;
  int64_t item_step;

  double exact_scale;
  bool weights_sum_to_one;  // over the call's keys: there is no sink, and rows are whole
};

// Where the forward pass leaves each row's statistics. Either tensor may be absent.
struct RowStatistics {
  Strided<float> lse;
  Strided<float> row_stats;

  ATTENTILE_HOST_DEVICE void write(int item, int head, int query, float reference,
                                   float log_sum) const {
    if (lse.present()) lse.at(item, head, query) = reference + log_sum;
    if (row_stats.present()) {
      row_stats.at(item, head, query, 0) = reference;
      row_stats.at(item, head, query, 1) = log_sum;
    }
  }
};

// Kernels see one batch axis. A slice is the part of the batch with one index on each other axis,
// and has launches of its own.
struct LaunchArguments {
  const AttentionProblem& problem;
  const CommonGpuPlan& plan;
  AttentionData data;  // at this slice's first item
  std::byte* workspace;
  void* stream;
  BatchShape outer;                       // the batch, with the launch's own axis cut to 1
  int64_t index;                          // of this slice in `outer`
  const varlen::PackedTileMap* tile_map;  // null unless the sequences are packed
  PageTable pages = {};                   // of k and v; only the Hopper forward kernel takes one

  // Packed sequences are items too. Their tensors' batch stride is 0.
  int items() const {
    return static_cast<int>(problem.packed_sequences > 0 ? problem.packed_sequences : plan.items);
  }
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

  ResultRows out() const { return result(data.out, problem.layouts.out, problem.value_features); }
  ResultRows grad_q() const {
    return result(data.grad_q, problem.layouts.grad_q, problem.key_features);
  }
  ResultRows grad_k() const {
    return result(data.grad_k, problem.layouts.grad_k, problem.key_features);
  }
  ResultRows grad_v() const {
    return result(data.grad_v, problem.layouts.grad_v, problem.value_features);
  }

  RowStatistics statistics() const {
    return {view<float>(data.lse, problem.layouts.lse),
            view<float>(data.row_stats, problem.layouts.row_stats)};
  }

  Alarm alarm() const { return {scratch<unsigned long long>(plan.alarm_offset)}; }

  template <typename T>
  T* scratch(int64_t offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }

  QueryBlock* query_blocks() const { return scratch<QueryBlock>(plan.query_blocks_offset); }
  int query_block_count() const {
    return static_cast<int>(plan.items * problem.query_heads * plan.blocks_per_head);
  }

  BlockNumbering block_numbering() const {
    return {query_owners(), static_cast<int>(plan.blocks_per_head), query_heads(),
            static_cast<int>(problem.queries)};
  }

  DropoutRow<uint32_t>* dropout_rows() const {
    return plan.dropout_rows_offset ? scratch<DropoutRow<uint32_t>>(*plan.dropout_rows_offset)
                                    : nullptr;
  }

  varlen::TileOwners query_owners() const {
    return tile_map != nullptr ? tile_map->queries : varlen::TileOwners{};
  }
  varlen::TileOwners key_owners() const {
    return tile_map != nullptr ? tile_map->keys : varlen::TileOwners{};
  }

  Geometry geometry() const;
  ScoreModifiers modifiers() const;

 private:
  ResultRows result(void* pointer, const Layout& layout, int64_t columns) const {
    return {rows(pointer, layout, columns), alarm()};
  }
};

}  // namespace attentile::cuda
