// How chunks reach a block of the sweeps, and results leave it: two warps load, and one for each
// slice stores.
#pragma once

#include "base/cuda/ptx/bulk_store.cuh"
#include "base/cuda/tile/ring.cuh"
#include "delta/hopper/backward/panels.cuh"

namespace attentile::cuda::delta_kernels::backward {

inline constexpr int kSweepGroups = 2;

// One direction of one sequence and value head, for one or two slices.
struct SweepTask {
  bool reverse;
  int number;  // of the sequence
  int head;
  int first_slice;
  int slices;
  Sequence sequence;

  static ATTENTILE_HOST_DEVICE int parts(const Round& round) {
    return round.layout.slices / round.block_slices;
  }

  // The reverse sweeps take longer, so they start first.
  ATTENTILE_DEVICE explicit SweepTask(const Round& round) {
    const unsigned each_way = gridDim.x / 2;
    reverse = blockIdx.x < each_way;
    const unsigned index = reverse ? blockIdx.x : blockIdx.x - each_way;
    const unsigned state = index / parts(round);
    first_slice = index % parts(round) * round.block_slices;
    slices = round.block_slices;
    number = state / round.value_heads();
    head = state % round.value_heads();
    sequence = round.call.sequence(number);
  }

  ATTENTILE_DEVICE int chunks() const { return ceil_div(sequence.length, kChunkTokens); }
  // The chunk of the sequence that the sweep takes n-th.
  ATTENTILE_DEVICE int place(int n) const { return reverse ? chunks() - 1 - n : n; }
  ATTENTILE_DEVICE int index(const Round& round, int n) const {
    return round.index(sequence.first_chunk + place(n), head);
  }
};

// A ring whose slots are as large as the task needs, and as many as then fit.
struct SweepShared {
  static constexpr int kMostSlots = 4;
  static constexpr int kPanels = 27;

  Panel panels[kPanels];  // each slice's buffers for its results, and then the slots
  SweepNumbers numbers[kMostSlots];
  Barrier full[kMostSlots];
  Barrier empty[kMostSlots];
  Ring<1> results[kSweepGroups][2];  // of the errors, and of the state

  ATTENTILE_DEVICE void init(int slices) {
    for (Barrier& barrier : full) barrier.init(kLoaderThreads + 1);
    for (Barrier& barrier : empty) barrier.init(slices * kGroupWarps);
    for (auto& rings : results) {
      for (Ring<1>& ring : rings) ring.init(kGroupWarps, 1);
    }
  }

  ATTENTILE_DEVICE uint32_t result(int group, int key_panels, bool of_state) const {
    return panels[group * (1 + key_panels) + (of_state ? 1 : 0)].address();
  }
};

// Offsets in a slot, in bytes. The inverse comes first, and then v or the output's gradient.
struct SlotLayout {
  int read_keys;
  int written_keys;  // the same tile, unless each feature has a decay
  int scores;        // the last two are for the reverse sweep
  int queries;
  int bytes;
  int first;  // the first slot's offset
  int slots;

  ATTENTILE_DEVICE SlotLayout(const RecordLayout& record, const SweepTask& task) {
    read_keys = values(task.slices);
    written_keys = read_keys + (record.feature_decay ? record.key_bytes : 0);
    scores = written_keys + record.key_bytes;
    queries = scores + kPanelBytes;
    bytes = task.reverse ? queries + record.key_bytes : scores;
    first = task.slices * (kPanelBytes + record.key_bytes);
    slots = smaller((SweepShared::kPanels * kPanelBytes - first) / bytes, SweepShared::kMostSlots);
  }

  static ATTENTILE_DEVICE int values(int slice) { return (1 + slice) * kPanelBytes; }
  ATTENTILE_DEVICE int offset(int slot) const { return first + slot * bytes; }
};

struct SlotCursor {
  int slot = 0;
  uint32_t parity = 0;

  ATTENTILE_DEVICE void advance(const SlotLayout& layout) {
    if (++slot < layout.slots) return;
    slot = 0;
    parity ^= 1;
  }
};

// For a warp: calls visit(n, index of its record, whether it is split) for each chunk in turn. The
// flags come 32 at a time, since a load for each would set the pace.
template <typename Visit>
ATTENTILE_DEVICE void for_each_chunk(const Round& round, const SweepTask& task, Visit visit) {
  unsigned split = 0;
#pragma unroll 1
  for (int n = 0; n < task.chunks(); ++n, split >>= 1) {
    if (n % kWarpThreads == 0) {
      const int own = smaller(n + lane_index(), task.chunks() - 1);
      split = __ballot_sync(kWholeWarp, round.numbers(task.index(round, own))->sweep.split);
    }
    visit(n, task.index(round, n), static_cast<int>(split % 2));
  }
}

// For a warp. A group hands over the state and then the errors, each with its second piece first.
ATTENTILE_DEVICE void store_results(const Round& round, const SweepTask& task, SweepShared& shared,
                                    int group) {
  const RecordLayout& layout = round.layout;
  const int slice = task.first_slice + group;
  uint32_t stored = 0;
  for_each_chunk(round, task, [&](int /*n*/, int index, int split) {
#pragma unroll
    for (const bool of_state : {true, false}) {
      const int offset =
          of_state ? layout.state(slice, task.reverse) : layout.errors(slice, task.reverse);
      Ring<1>& ring = shared.results[group][of_state];
#pragma unroll 1
      for (int piece = split; piece >= 0 && lane_index() == 0; --piece) {
        std::byte* const target = round.record(index, piece) + offset;
        ring.wait(stored + split - piece);
        fence_shared_writes();
        store_bytes(target, shared.result(group, layout.key_panels, of_state),
                    of_state ? layout.key_bytes : kPanelBytes);
        commit_bulk_stores();
        wait_for_bulk_reads();
        ring.release_alone(0);
      }
    }
    stored += 1 + split;
  });
}

// The second pieces of a split chunk take a slot of their own, with the same layout.
template <typename Element>
class SweepLoader {
 public:
  ATTENTILE_DEVICE SweepLoader(const Round& round, const SweepTask& task, SweepShared& shared)
      : round_(round), task_(task), shared_(shared), layout_(round.layout, task) {}

  ATTENTILE_DEVICE void run() {
    SlotCursor cursor;
    for_each_chunk(round_, task_, [&](int n, int index, int split) {
#pragma unroll 1
      for (int piece = 0; piece <= split; ++piece, cursor.advance(layout_)) {
        shared_.empty[cursor.slot].wait(cursor.parity ^ 1);
        if (threadIdx.x == 0) copy_record(index, piece, cursor.slot);
        if (piece == 0) copy_inputs(n, cursor.slot);
        arrive_after_copies(shared_.full[cursor.slot]);
      }
    });
    wait_for_all_copies();
  }

 private:
  ATTENTILE_DEVICE void copy_record(int index, int piece, int slot) const {
    const RecordLayout& layout = round_.layout;
    const bool reverse = task_.reverse;
    const std::byte* const record = round_.record(index, piece);
    auto* const target = reinterpret_cast<std::byte*>(shared_.panels) + layout_.offset(slot);
    const int tile_bytes = layout.feature_decay ? layout.key_bytes : 0;
    Barrier& full = shared_.full[slot];
    full.arrive_expecting(sizeof(SweepNumbers) + tile_bytes +
                          (reverse ? 2 : 1) * (kPanelBytes + tile_bytes));
    copy_bytes(&shared_.numbers[slot], round_.numbers(index), sizeof(SweepNumbers), full);
    copy_bytes(target, record + layout.inverse(reverse), kPanelBytes, full);
    if (reverse) copy_bytes(target + layout_.scores, record + layout.scores(), kPanelBytes, full);
    if (!layout.feature_decay) return;
    copy_bytes(target + (reverse ? layout_.written_keys : layout_.read_keys),
               record + layout.keys_in(), tile_bytes, full);
    copy_bytes(target + (reverse ? layout_.read_keys : layout_.written_keys),
               record + layout.keys_out(), tile_bytes, full);
    if (reverse)
      copy_bytes(target + layout_.queries, record + layout.queries_in(), tile_bytes, full);
  }

  ATTENTILE_DEVICE void copy_inputs(int n, int slot) const {
    const Call& call = round_.call;
    const uint32_t target = shared_.panels[0].address() + layout_.offset(slot);
    const int before = task_.place(n) * kChunkTokens;
    const Chunk chunk{task_.number, task_.sequence.item, task_.sequence.first + before,
                      task_.sequence.length - before};
    constexpr auto copy = start_panel_copies<Element, kLoaderThreads>;
    copy(target + SlotLayout::values(0), task_.reverse ? call.grad_out : call.v, call.value_columns,
         round_.value_rows(chunk, task_.head), task_.first_slice, task_.slices);
    if (round_.layout.feature_decay) return;
    const RowSpan rows = round_.key_rows(chunk, round_.by_group.divide(task_.head).quotient);
    const int panels = round_.layout.key_panels;
    copy(target + layout_.read_keys, call.k, call.key_columns, rows, 0, panels);
    if (task_.reverse) copy(target + layout_.queries, call.q, call.key_columns, rows, 0, panels);
  }

  const Round& round_;
  const SweepTask& task_;
  SweepShared& shared_;
  SlotLayout layout_;
};

}  // namespace attentile::cuda::delta_kernels::backward
