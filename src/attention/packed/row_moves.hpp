// Moves rows between the caller's packed tensors and their padded copies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "attention/packed/tile_map.hpp"

namespace attentile::varlen {

struct RowMove {
  std::byte* packed = nullptr;
  std::byte* padded = nullptr;  // [rows, heads, units]; null if the tensor stays in place
  int64_t token_bytes = 0;      // the packed tensor's strides
  int64_t head_bytes = 0;
  int64_t unit_stride_bytes = 0;
  int unit_bytes = 0;  // an element, or a vector of 16 bytes
  int units = 0;
  int heads = 0;
  int logarithm = -1;  // the column that is -inf, and not 0, in a row that sees no key
  bool of_keys = false;
};

struct RowMoves {
  static constexpr int kCapacity = 7;

  int count = 0;
  RowMove moves[kCapacity];
};

// A worker takes some of the rows, and a lane some of each row's units.
struct Share {
  int worker;
  int workers;
  int lane;
  int lanes;
};

namespace detail {

struct alignas(16) Vector {
  uint64_t low;
  uint64_t high;
};

enum class Step { gather, pad, scatter, blank, spoil };

template <typename Unit>
ATTENTILE_HOST_DEVICE Unit filler(Step step, bool is_logarithm) {
  if constexpr (sizeof(Unit) == sizeof(Vector)) {
    return step == Step::spoil ? Vector{~uint64_t{0}, ~uint64_t{0}} : Vector{0, 0};
  } else {
    if (step == Step::spoil) return std::numeric_limits<Unit>::max();  // NaN in every type
    constexpr uint64_t kMinusInfinity = sizeof(Unit) == 8 ? uint64_t{0xfff} << 52 : 0xff800000;
    return is_logarithm ? static_cast<Unit>(kMinusInfinity) : 0;
  }
}

template <typename Unit>
ATTENTILE_HOST_DEVICE void move_units(const RowMove& move, Step step, int row, int token,
                                      const Share& share) {
  const int units = move.heads * move.units;
  for (int index = share.lane; index < units; index += share.lanes) {
    const int column = index % move.units;
    const auto packed = [&]() -> Unit& {
      return *reinterpret_cast<Unit*>(move.packed + token * move.token_bytes +
                                      index / move.units * move.head_bytes +
                                      column * move.unit_stride_bytes);
    };
    const auto padded = [&]() -> Unit& {
      return reinterpret_cast<Unit*>(move.padded)[int64_t{row} * units + index];
    };
    const Unit value = step == Step::gather    ? packed()
                       : step == Step::scatter ? padded()
                                               : filler<Unit>(step, column == move.logarithm);
    (step == Step::gather || step == Step::pad ? padded() : packed()) = value;
  }
}

ATTENTILE_HOST_DEVICE void move_row(const RowMove& move, Step step, int row, int token,
                                    const Share& share) {
  switch (move.unit_bytes) {
    case 2:
      return move_units<uint16_t>(move, step, row, token, share);
    case 4:
      return move_units<uint32_t>(move, step, row, token, share);
    case 8:
      return move_units<uint64_t>(move, step, row, token, share);
    default:
      return move_units<Vector>(move, step, row, token, share);
  }
}

ATTENTILE_HOST_DEVICE void move_padded_rows(const PackedTileMap& tile_map, const RowMove& move,
                                            Step step, const Share& share) {
  const Side& side = move.of_keys ? tile_map.keys : tile_map.queries;
  for (int row = share.worker; row < side.tiles * side.tile_rows; row += share.workers) {
    const Sequence& owner = side.owners[row / side.tile_rows];
    const Range<int> token = (move.of_keys ? owner.keys : owner.queries).tokens_in(row, 1);
    if (token.empty() && step == Step::scatter) continue;
    move_row(move, token.empty() ? Step::pad : step, row, token.begin, share);
  }
}

}  // namespace detail

ATTENTILE_HOST_DEVICE void gather_inputs(const PackedTileMap& tile_map, const RowMoves& inputs,
                                         const Share& share) {
  for (int index = 0; index < inputs.count; ++index) {
    detail::move_padded_rows(tile_map, inputs.moves[index], detail::Step::gather, share);
  }
}

// Also fills the rows that no good sequence owns.
ATTENTILE_HOST_DEVICE void deliver_results(const PackedTileMap& tile_map, const RowMoves& results,
                                           const Share& share) {
  using detail::Step;
  const Outcome outcome = *tile_map.outcome;
  for (int index = 0; index < results.count; ++index) {
    const RowMove& move = results.moves[index];
    if (move.padded != nullptr) detail::move_padded_rows(tile_map, move, Step::scatter, share);
    const Range<int> owned = move.of_keys ? outcome.keys : outcome.queries;
    const int spare = (move.of_keys ? tile_map.keys : tile_map.queries).tokens - owned.size();
    for (int at = share.worker; at < spare; at += share.workers) {
      const bool leading = at < owned.begin;
      detail::move_row(move, outcome.spoiled && !leading ? Step::spoil : Step::blank, 0,
                       leading ? at : at + owned.size(), share);
    }
  }
}

}  // namespace attentile::varlen
