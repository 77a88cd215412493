// Which keys a block keeps for dK and dV, which rows pass by, and where its results go.
#pragma once

#include "attention/sparse/gpu/key_terms.hpp"
#include "attention/sparse/portable/kernel.cuh"

namespace attentile::cuda::listed::portable {

// A long run of the inverse lists is cut into pieces of `entries`, and the last takes what is left.
// No piece is shorter, so each has a slot of its own: its place in the matrix divided by that.
struct Pieces {
  int entries;
  int slots;       // of each matrix
  int* owners;     // the block of keys of each slot; anything in a slot that has no piece
  float* results;  // for each slot: the rows of a block of keys, as in KeyTerms

  ATTENTILE_DEVICE int count(Range<int64_t> run) const {
    const uint32_t whole = static_cast<uint32_t>(run.size()) / entries;
    return whole > 1 ? whole : 0;
  }
};

struct Piece {
  int key_block;
  Range<int64_t> run;
  int index;
  int count;  // 0 if the slot has no piece
};

struct KeyInputs : RowInputs {
  GatherBlock block;
  Divisor key_tiles;
  Divisor list_rows;
  ResultRows grad_k;
  ResultRows grad_v;

  // If blocks keep the keys of one list. Without terms they add to the sums atomically.
  bool by_lists;
  KeySums sums;
  KeyTerms terms;

  InverseLists inverse;
  Pieces pieces;
  int all_slots;

  ATTENTILE_DEVICE int term_columns() const { return k.columns + v.columns; }

  ATTENTILE_DEVICE Range<int64_t> run_of(Matrix matrix, int key_block) const {
    return inverse.runs.at(matrix.item, lists.heads_served.divide(first_head(matrix)).quotient,
                           key_block);
  }

  ATTENTILE_DEVICE int first_slot(Range<int64_t> run) const {
    const int64_t matrix_entries = int64_t{lists.query_blocks} * lists.entries;
    return static_cast<uint32_t>(run.begin % matrix_entries) / pieces.entries;
  }

  // Slots are counted over all matrices. Nothing clears the owners, so each is checked.
  ATTENTILE_DEVICE Piece piece_in(int slot) const {
    const int key_block = pieces.owners[slot];
    if (!holds({0, lists.key_blocks}, key_block)) return {};
    const Range<int64_t> run = run_of(matrix_at(slot / pieces.slots), key_block);
    const int count = pieces.count(run);
    const int index = slot % pieces.slots - first_slot(run);
    return holds({0, count}, index) ? Piece{key_block, run, index, count} : Piece{};
  }

  ATTENTILE_DEVICE float* piece_results(int slot) const {
    return pieces.results + int64_t{slot} * lists.block_keys.value() * term_columns();
  }

  ATTENTILE_DEVICE Range<int> keys_of(int key_block) const {
    const int first = key_block * lists.block_keys.value();
    return {first, smaller(first + lists.block_keys.value(), geometry.keys)};
  }
};

// It lies in shared memory, and so spares the main loop its registers.
struct KeyWork {
  bool exists = false;
  Matrix matrix{};
  Range<int> kept;  // keys, or positions in the list

  // The rows of these blocks of queries pass by, or if that is null those of the list's own.
  const int32_t* query_blocks = nullptr;
  int own_query_block = 0;
  int passing_rows = 0;

  float* terms = nullptr;  // of the first kept key, if the results are stored as such

  // The pieces go first, as they take longest.
  ATTENTILE_DEVICE explicit KeyWork(const KeyInputs& inputs) {
    const auto [task, tile] = inputs.key_tiles.divide(blockIdx.x);
    const int first = tile * inputs.block.kept_rows();
    if (inputs.by_lists) {
      take_list(inputs, inputs.terms.lists.begin + task, first);
    } else if (task < inputs.all_slots) {
      take_piece(inputs, task, first);
    } else {
      const int number = task - inputs.all_slots;
      const int key_block = number % inputs.lists.key_blocks;
      matrix = inputs.matrix_at(number / inputs.lists.key_blocks);
      const Range<int64_t> run = inputs.run_of(matrix, key_block);
      if (inputs.pieces.count(run) == 0) take_run(inputs, key_block, run, first);
    }
  }

 private:
  ATTENTILE_DEVICE void take_list(const KeyInputs& inputs, int list, int first) {
    const auto [number, query_block] = inputs.query_blocks.divide(list);
    exists = true;
    matrix = inputs.matrix_at(number);
    kept = {first, inputs.lists.positions()};
    own_query_block = query_block;
    passing_rows = inputs.list_rows.value();
    if (inputs.terms.data != nullptr) terms = inputs.terms.row(list, first);
  }

  ATTENTILE_DEVICE void take_piece(const KeyInputs& inputs, int slot, int first) {
    const Piece piece = inputs.piece_in(slot);
    if (piece.count == 0) return;
    matrix = inputs.matrix_at(slot / inputs.pieces.slots);
    const int64_t begin = piece.run.begin + int64_t{piece.index} * inputs.pieces.entries;
    const bool last = piece.index == piece.count - 1;
    take_run(inputs, piece.key_block, {begin, last ? piece.run.end : begin + inputs.pieces.entries},
             first);
    terms = inputs.piece_results(slot) + int64_t{first} * inputs.term_columns();
  }

  ATTENTILE_DEVICE void take_run(const KeyInputs& inputs, int key_block, Range<int64_t> run,
                                 int first) {
    kept = inputs.keys_of(key_block);
    kept.begin += first;
    exists = !kept.empty();
    query_blocks = inputs.inverse.query_blocks + run.begin;
    passing_rows = static_cast<int>(run.size()) * inputs.list_rows.value();
  }
};
static_assert(sizeof(KeyWork) <= GatherBlock::kOwnBytes);

}  // namespace attentile::cuda::listed::portable
