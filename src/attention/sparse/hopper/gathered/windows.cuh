// Which keys a key-major block keeps, and which rows pass by.
#pragma once

#include "attention/sparse/hopper/gathered/tiles.cuh"

namespace attentile::cuda::listed::gathered {

struct Window {
  Matrix matrix;
  int first_list;
};

// A window's entries are numbered by their list, and then by their place in it.
struct WindowInputs : RowInputs {
  Divisor list_rows;
  Divisor list_entries;
  Divisor parts;
  Divisor window_lists;
  Divisor matrix_windows;
  Divisor window_tasks;
  int window_entries;
  int* sorted_entries;
  KeyMajorTask* tasks;
  Range<int> windows;  // of this launch

  WindowInputs(const Arguments& args, const KeyMajorSparsePlan& plan)
      : RowInputs(args),
        list_rows(static_cast<int>(attentile::list_rows(args.problem))),
        list_entries(lists.entries),
        parts(plan.parts),
        window_lists(plan.window_lists),
        matrix_windows(plan.matrix_windows),
        window_tasks(plan.window_tasks),
        window_entries(plan.window_lists * lists.entries),
        sorted_entries(args.dense.scratch<int>(plan.entries_offset)),
        tasks(args.dense.scratch<KeyMajorTask>(plan.tasks_offset)),
        windows{0, plan.windows} {}

  int64_t count_blocks() const {
    return int64_t{windows.size()} * window_tasks.value() * parts.value();
  }

  ATTENTILE_DEVICE Window window_at(int number) const {
    const auto [matrix, rank] = matrix_windows.divide(number);
    return {matrix_at(matrix), rank * window_lists.value()};
  }
};

struct PassingRow : Row {
  int slot;  // among the partial results of the launch
  int in_list;
};

// It lies in shared memory, and so spares the main loop its registers.
struct KeyWork {
  Window window;
  Range<int> keys;
  const int* entries;
  int rows;
  int first_slot;  // of the partial results for the window's first entry

  ATTENTILE_DEVICE KeyWork(const WindowInputs& inputs, int tile_keys) {
    const auto [number, part] = inputs.parts.divide(blockIdx.x);
    const auto [rank, index] = inputs.window_tasks.divide(number);
    const int64_t at = inputs.windows.begin + rank;
    const KeyMajorTask task = inputs.tasks[at * inputs.window_tasks.value() + index];
    const int block_keys = inputs.lists.block_keys.value();
    const int first = task.key_block * block_keys;
    window = inputs.window_at(static_cast<int>(at));
    keys = Range<int>{first + part * tile_keys, first + (part + 1) * tile_keys}.intersect(
        {0, smaller(first + block_keys, inputs.geometry.keys)});
    entries = inputs.sorted_entries + at * inputs.window_entries + task.first;
    rows = task.entries * inputs.list_rows.value();
    first_slot = rank * inputs.window_entries * inputs.parts.value() + part;
  }

  ATTENTILE_DEVICE int item() const { return window.matrix.item; }

  static ATTENTILE_DEVICE int own_row(int step) { return step * kRows + followed_row(); }

  // A kernel asks for this a step before it needs the row.
  ATTENTILE_DEVICE int own_entry(const WindowInputs& inputs, int step) const {
    return entries[inputs.list_rows.divide(smaller(own_row(step), rows - 1)).quotient];
  }

  ATTENTILE_DEVICE PassingRow own_row(const WindowInputs& inputs, int step, int entry) const {
    const int in_list = inputs.list_rows.divide(own_row(step)).remainder;
    Row row = inputs.row_at(
        window.matrix, window.first_list + inputs.list_entries.divide(entry).quotient, in_list);
    if (own_row(step) >= rows || row.query >= inputs.geometry.queries) row.query = -1;
    return {row, first_slot + entry * inputs.parts.value(), in_list};
  }
};

// For a warpgroup: the work's keys or values.
template <typename Element, int kKeys>
ATTENTILE_DEVICE void copy_keys(uint32_t tile, int panels, const GlobalRows& tensor, int head,
                                const KeyWork& work) {
#pragma unroll 1
  for (int first = 0; first < kKeys; first += kRows) {
    gather_keys<Element, kKeys>(
        tile, first, panels, tensor, tensor.row<Element>(work.item(), head, 0),
        [&](int row) { return row < work.keys.size() ? work.keys.begin + row : Lists::kVoid; },
        copy_vector);
  }
}

}  // namespace attentile::cuda::listed::gathered
