// The tensors and buffers of a call, as the kernels address them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/cpu/kernels.hpp"
#include "base/cpu/simd/tensor_rows.hpp"
#include "base/key_range.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

using Span = Range<int64_t>;

#define ATTENTILE_OPERAND(call, name, item) \
  TensorRows((call).problem.layouts.name, (call).data.name, (call).problem.batch, item)

template <typename T>
T* workspace_at(const AttentionCall& call, int64_t offset) {
  return static_cast<T*>(static_cast<void*>(call.workspace + offset));
}

// `offset` is a member of the plan's CpuScratchLayout.
template <typename T>
T* scratch_at(const AttentionCall& call, int64_t worker, int64_t offset) {
  return workspace_at<T>(call, worker * call.plan.scratch.bytes + offset);
}

// `offset` is a member of the CpuListsPlan.
template <typename T>
T* list_scratch_at(const AttentionCall& call, int64_t worker, int64_t offset) {
  const CpuListsPlan& plan = call.lists->plan;
  return workspace_at<T>(call, plan.scratch + worker * plan.scratch_bytes + offset);
}

// Null in a call without lists. In one with lists, what the kernels call a key is a position in
// this array (sparse/cpu/listed_keys.hpp), whose last element is repeated kRowsAhead times.
inline int64_t* listed_keys_of(const AttentionCall& call, int64_t worker) {
  if (call.lists == nullptr) return nullptr;
  return list_scratch_at<int64_t>(call, worker, call.lists->plan.listed_keys);
}

// The keys that one visit to a block is concerned with.
struct KeyShare {
  Span window;  // of the keys, or of the places in a list that is not merged with others
  // Listed keys are also dealt into parts, whatever their places. The visit takes one of those.
  int64_t part = 0;
  int64_t parts = 1;
};

inline KeyShare all_keys(const AttentionCall& call) {
  return {{0, call.lists == nullptr ? call.problem.keys : call.lists->plan.places}};
}

// Tiles start at multiples of their size, so a row's result does not depend on its block.
inline Span tiles_of(Span keys, int64_t first_key = 0) {
  if (keys.empty()) return {};
  return {(keys.begin - first_key) / kCpuTileKeys, ceil_div(keys.end - first_key, kCpuTileKeys)};
}

inline Span keys_of_tiles(Span tiles, int64_t first_key = 0) {
  return {first_key + tiles.begin * kCpuTileKeys, first_key + tiles.end * kCpuTileKeys};
}

inline int64_t start_of_tile(int64_t key, int64_t first_key) {
  return key - (key - first_key) % kCpuTileKeys;
}

// As with_stored_type, for k or v, which may be a float8 cache.
template <typename Real, typename Visit>
ATTENTILE_INLINE void with_key_type(ElementType type, const Visit& visit) {
  type == ElementType::float8 ? visit.template operator()<Float8>()
                              : with_stored_type<Real>(type, visit);
}

// Consecutive rows of k or v, with contiguous features that fill whole vectors.
struct Tile {
  Run first_row;
  int64_t pitch;
  int64_t first_key;

  template <typename Real>
  static Tile in_buffer(Real* buffer, int64_t pitch, int64_t first_key) {
    const ElementType type = sizeof(Real) == 8 ? ElementType::float64 : ElementType::float32;
    return {{static_cast<std::byte*>(static_cast<void*>(buffer)), type, 1}, pitch, first_key};
  }

  template <typename Stored>
  const Stored* row(int64_t key) const {
    return first_row.as<Stored>() + (key - first_key) * pitch;
  }
};

// The same as a list of addresses, so that the rows may lie anywhere. Decoding takes them in steps.
struct RowList {
  static constexpr int64_t kStep = 16;
  static_assert(kCpuTileKeys % kStep == 0);

  const std::byte* rows[kCpuTileKeys];  // the last is repeated to the end of its step
  ElementType type;
  Span keys;
  int64_t head_bytes;  // from a row to that of the next head

  void assign(Tile tile, Span some_keys) {
    const Run first = tile.first_row;
    for (int64_t key = some_keys.begin; key < some_keys.end; ++key) {
      rows[key - some_keys.begin] = first.from((key - tile.first_key) * tile.pitch).data;
    }
    finish(first.type, some_keys, 0);
  }

  void finish(ElementType of_rows, Span some_keys, int64_t to_next_head) {
    type = of_rows;
    keys = some_keys;
    head_bytes = to_next_head;
    for (int64_t index = keys.size(); index % kStep != 0; ++index) rows[index] = rows[index - 1];
  }
};

// How far ahead of the row that it reads a copy prefetches.
inline constexpr int64_t kRowsAhead = 16;

// Makes tiles of one sequence and one head of k or v.
template <typename Real>
class TileReader {
 public:
  TileReader(const AttentionCall& call, const Layout& layout, void* data, int64_t item,
             int64_t head, int64_t features, Real* buffer, int64_t pitch, BFloat16* halves,
             const int64_t* listed)
      : cache_(call.cache),
        listed_(listed),
        first_key_(call.plan.first_key),
        layout_(layout),
        item_(item),
        first_(
            TensorRows(layout, data, call.problem.batch, cache_.paged() ? 0 : item).row(head, 0)),
        features_(features),
        buffer_(buffer),
        pitch_(pitch),
        halves_(halves) {}

  const Layout& layout() const { return layout_; }
  int64_t features() const { return features_; }
  Real* buffer() const { return buffer_; }
  int64_t pitch() const { return pitch_; }

  int64_t first_key() const { return first_key_; }
  BFloat16* halves() const { return halves_; }

  // Where each key's row starts, and how far from there one lies that is worth prefetching.
  template <typename Stored>
  void locate(Span keys, const Stored** rows, int64_t* aheads) const {
    for_each_row(keys, [&](int64_t index, int64_t offset, int64_t ahead) {
      rows[index] = first_.as<Stored>() + offset;
      aheads[index] = ahead;
    });
  }

  // Converted to Real, at a pitch that suits the processor's cache.
  Tile copy(Span keys) const {
    with_key_type<Real>(first_.type, [&]<typename Stored>() {
      for_each_row(keys, [&](int64_t index, int64_t offset, int64_t ahead) {
        widen(first_.as<Stored>() + offset, first_.stride, features_, buffer_ + index * pitch_,
              ahead);
      });
    });
    return Tile::in_buffer(buffer_, pitch_, keys.begin);
  }

  bool reads_in_place() const { return layout_.column == 1 && features_ % kLanes<Real> == 0; }

  // In place if the layout allows it. The keys are those of at most one tile, and not none.
  void list(Span keys, RowList& list) const {
    if (!reads_in_place()) return list.assign(copy(keys), keys);
    const int64_t bytes = size_of(first_.type);
    for_each_row(keys, [&](int64_t index, int64_t offset, int64_t /*ahead*/) {
      list.rows[index] = first_.data + offset * bytes;
    });
    list.finish(first_.type, keys, layout_.head * bytes);
  }

 private:
  // Calls visit(index among the keys, offset from first_, distance to a later row).
  template <typename Visit>
  ATTENTILE_INLINE void for_each_row(Span keys, const Visit& visit) const {
    if (listed_ != nullptr) {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        visit(key - keys.begin, listed_[key] * layout_.row,
              (listed_[key + kRowsAhead] - listed_[key]) * layout_.row);
      }
      return;
    }
    for (int64_t key = keys.begin; key < keys.end;) {
      int64_t end = keys.end;
      int64_t offset = key * layout_.row;
      if (cache_.paged()) {
        const int64_t index = key / cache_.page_size;
        end = smaller(end, (index + 1) * cache_.page_size);
        offset = cache_.page(item_, index) * layout_.batch[0] +
                 (key - index * cache_.page_size) * layout_.row;
      }
      for (; key < end; ++key, offset += layout_.row) {
        visit(key - keys.begin, offset, kRowsAhead * layout_.row);
      }
    }
  }

  const GivenCacheIndex& cache_;
  const int64_t* listed_;
  int64_t first_key_;
  const Layout& layout_;
  int64_t item_;
  Run first_;
  int64_t features_;
  Real* buffer_;
  int64_t pitch_;
  BFloat16* halves_;  // a tile's room, if pairs are made of float8
};

}  // namespace attentile::cpu::ATTENTILE_ISA
