// What the panel kernels share. They take rows of up to 512 features, of which a block has room for
// only 64 sums, so the warpgroups divide the work by product rather than by row. The first makes a
// tile of weights from 64 kept rows and 64 streamed ones. The other two each hold half of the sums'
// columns, and add the weights times more streamed rows. Streamed rows pass through shared memory a
// panel or two at a time, so the number of features is only the length of a loop.
//
// A score takes so many features that testing for each modifier at run time costs nothing, so
// these kernels have only one tier.
#pragma once

#include <cstdint>

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/logits.cuh"
#include "attention/hopper/tile_loader.cuh"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper {

using hopper_tiles::kGroupRows;
using PanelScores = Accumulator<kGroupRows>;

// 64 rows of a tensor.
struct PanelSource {
  const CUtensorMap& map;
  RowSpan rows;
  int panels;
  const PageTable* pages = nullptr;
};

// The panels in a row of q or k, and in one of v.
struct PanelCounts {
  int keys;
  int values;

  explicit PanelCounts(const AttentionProblem& problem)
      : keys(static_cast<int>(ceil_div<int64_t>(problem.key_features, kPanelColumns))),
        values(static_cast<int>(ceil_div<int64_t>(problem.value_features, kPanelColumns))) {}
};

// How to finish one row of sums.
struct RowFactor {
  float factor;
  bool blank;  // the row becomes zeros, whatever it holds
};

// kProducts is the number of products that a tile of weights needs: S, or S and dP.
template <int kProducts>
class PanelPipeline {
 public:
  using Roles = WarpRoles<3>;

  // Where one side has got to in the rings. Each warp uses only the counts of its own role.
  struct Counts {
    uint32_t panels = 0;
    uint32_t chunks[2] = {};
    uint32_t messages = 0;
    bool holds_message = false;  // the last one is written, and not yet sent
  };

  ATTENTILE_DEVICE void init() {
    for (auto& ring : kept_rings_) ring.init(1, kGroupWarps);
    panel_ring_.init(1, kGroupWarps);
    for (auto& ring : chunk_rings_) ring.init(1, kGroupWarps);
    message_ring_.init(kGroupWarps, kSumGroups * kGroupWarps);
  }

  // ---- For the loading warps ----

  // The slot comes free only at the last moment, so the rows should be waiting in L2 by then.
  static ATTENTILE_DEVICE void prefetch_kept(const PanelSource& source) {
    if (!elect_one()) return;
#pragma unroll 1
    for (int panel = 0; panel < source.panels; ++panel)
      prefetch_box(source.map, origin(source.rows, panel));
  }

  ATTENTILE_DEVICE void load_kept(int product, uint32_t round, const PanelSource& source) {
    load(kept_[product], kept_rings_[product], round, source, 0);
  }

  ATTENTILE_DEVICE void stream_for_scores(const PanelSource& source, Counts& counts) {
#pragma unroll 1
    for (int panel = 0; panel < source.panels; ++panel)
      load(panels_, panel_ring_, counts.panels++, source, panel);
  }

  // A tile of the bias follows the step's rows through their ring.
  ATTENTILE_DEVICE void stream_bias(const CUtensorMap& map, const Numbers& bias,
                                    const Corner& corner, Counts& counts) {
    const int first = corner.key / kPanelColumns * panels_in(bias);
    const PanelSource source{
        map, {corner.item, corner.head, corner.query, kGroupRows}, first + panels_in(bias)};
    if (skips_slot(bias, counts)) {
      panel_ring_.acquire(counts.panels);
      panel_ring_.publish(counts.panels++);
    }
#pragma unroll 1
    for (int panel = first; panel < source.panels; ++panel)
      load(panels_, panel_ring_, counts.panels++, source, panel);
  }

  // The two groups take the chunks in turn.
  ATTENTILE_DEVICE void stream_for_sums(const PanelSource& source, Counts& counts) {
#pragma unroll 1
    for (int first = 0; first < source.panels; first += kSumGroups * Chunk::kPanels) {
#pragma unroll
      for (int group = 0; group < kSumGroups; ++group) {
        const int panel = first + group * Chunk::kPanels;
        if (panel < source.panels)
          load(chunks_[group], chunk_rings_[group], counts.chunks[group]++, source, panel);
      }
    }
  }

  // ---- For the warpgroup that makes the weights ----

  // The kept rows of a round times the next streamed ones. The `last` step frees the kept rows.
  // The weights of the step before are sent only as these products end, so that the other groups
  // have the tensor cores while this one takes exponentials.
  template <typename Element>
  ATTENTILE_DEVICE void multiply(PanelScores& result, int product, int panels, uint32_t round,
                                 bool last, Counts& counts) {
    const auto start = [&](int panel, Into into) {
      start_product<Element>(result, into, panel_of(kept_[product][0], panel).over_columns(),
                             panels_[panel_ring_.wait(counts.panels)].over_columns());
    };
    kept_rings_[product].wait(round);
    start(0, Into::overwrite);
#pragma unroll 1
    for (int panel = 1; panel < panels; ++panel) {
      ++counts.panels;
      start(panel, Into::add);
      if (product == 1 && 2 * panel >= panels) send_held_message(counts);
      wgmma_wait<1>();
      panel_ring_.release(counts.panels - 1);
    }
    if (product == kProducts - 1) send_held_message(counts);
    result.finish();
    panel_ring_.release(counts.panels++);
    if (last) kept_rings_[product].release(round);
  }

  template <typename Element, bool kKeyMajor>
  ATTENTILE_DEVICE void add_bias(PanelScores& logits, const ScoreModifiers& modifiers,
                                 Counts& counts) {
    const uint32_t first = counts.panels + skips_slot(modifiers.bias, counts);
    const uint32_t end = first + panels_in(modifiers.bias);
#pragma unroll 1
    for (uint32_t item = counts.panels; item != end; ++item) panel_ring_.wait(item);
    reinterpret_cast<const BiasTile<kGroupRows, kGroupRows>&>(panels_[panel_ring_.slot(first)])
        .template add_to<Element, kKeyMajor>(logits, 0, modifiers);
    logits.pin_all();
    __syncwarp();
#pragma unroll 1
    while (counts.panels != end) panel_ring_.release(counts.panels++);
  }

  // Has the weights times the next streamed rows added to the sums. `garbage` has a bit for each of
  // those rows that may hold NaN, which a weight of zero would not silence. If a warp `rescales`,
  // its sums are first multiplied by `factors`.
  template <typename Element>
  ATTENTILE_DEVICE void send_weights(const Fragments<Element, kGroupRows>& weights,
                                     uint64_t garbage, bool rescales,
                                     const float (&factors)[kThreadRows], Counts& counts) {
    const int slot = message_ring_.acquire(counts.messages);
    weights.store(weights_[slot], 0);
    if (rescales) [[unlikely]]
      messages_[slot].write_rows({{factors[0], false}, {factors[1], false}});
    fence_shared_writes();
    write_order({garbage, rescales ? Action::rescale_and_add : Action::add}, counts);
  }

  ATTENTILE_DEVICE void send_results(const RowSpan& tokens, const RowFactor (&rows)[kThreadRows],
                                     Counts& counts) {
    send_held_message(counts);
    Message& message = messages_[message_ring_.acquire(counts.messages)];
    message.write_rows(rows);
    if (threadIdx.x % kGroupThreads == 0) message.tokens = tokens;
    write_order({0, Action::store}, counts);
    send_held_message(counts);
  }

  ATTENTILE_DEVICE void send_end(Counts& counts) {
    message_ring_.acquire(counts.messages);
    write_order({0, Action::end}, counts);
    send_held_message(counts);
  }

  // ---- For the other two ----

  template <typename Element>
  ATTENTILE_DEVICE void sum(int group, const ResultRows& target) {
    uint32_t chunk = 0;
    const auto first_column = [&](int part) { return (part * kSumGroups + group) * kChunkColumns; };
    for (uint32_t item = 0;; ++item) {
      Accumulator<kChunkColumns> sums[kParts];
      for (auto& part : sums) part.clear();
      Order order = receive(item);
      for (; order.action <= Action::rescale_and_add; order = receive(++item)) {
        const int slot = message_ring_.slot(item);
        if (order.action == Action::rescale_and_add) [[unlikely]] {
          const float factors[] = {messages_[slot].row(0).factor, messages_[slot].row(1).factor};
          for (auto& part : sums) part.for_each([&](float& sum, int r, int) { sum *= factors[r]; });
        }
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          if (first_column(part) < target.columns)
            add<Element>(sums[part], weights_[slot], order.garbage, group, chunk++);
        }
        __syncwarp();
        message_ring_.release(item);
      }
      if (order.action == Action::end) return;

      const Message& message = messages_[message_ring_.slot(item)];
      const RowSpan tokens = message.tokens;
      const RowFactor rows[] = {message.row(0), message.row(1)};
      __syncwarp();
      message_ring_.release(item);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (first_column(part) >= target.columns) break;
        clear_rows(sums[part], rows[0].blank, rows[1].blank);
        store_rows<Element>(target, tokens, sums[part], {rows[0].factor, rows[1].factor},
                            first_column(part));
      }
    }
  }

 private:
  static constexpr int kSumGroups = 2;
  static constexpr int kChunkColumns = 2 * kPanelColumns;
  static constexpr int kParts = hopper_tiles::kMostPanelFeatures / kChunkColumns / kSumGroups;
  // The forward pass takes queries and keys of one more panel.
  static constexpr int kKeptColumns =
      hopper_tiles::kMostPanelFeatures + (kProducts == 1 ? kPanelColumns : 0);
  // The rings get what the kept rows leave of shared memory.
  static constexpr int kPanelStages = kProducts == 1 ? 8 : 6;
  static constexpr int kStages = kProducts == 1 ? 2 : 1;

  using Panel = SharedTile<kGroupRows, kPanelColumns>;
  using Chunk = SharedTile<kGroupRows, kChunkColumns>;

  enum class Action { add, rescale_and_add, store, end };

  struct alignas(16) Order {
    uint64_t garbage;
    Action action;
  };

  // A warp has the same 16 rows in every group, and so can be given an order of its own.
  struct Message {
    Order orders[kGroupWarps];
    RowSpan tokens;
    RowFactor rows[kGroupRows];

    ATTENTILE_DEVICE RowFactor row(int r) const { return rows[thread_row(r)]; }

    ATTENTILE_DEVICE void write_rows(const RowFactor (&own)[kThreadRows]) {
      if (thread_first_column() != 0) return;
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) rows[thread_row(r)] = own[r];
    }
  };

  static ATTENTILE_DEVICE BoxOrigin origin(const RowSpan& rows, int panel) {
    return {panel * kPanelColumns, rows.first, rows.head, rows.item};
  }

  static ATTENTILE_DEVICE int panels_in(const Numbers& bias) {
    return bias.type == ElementType::float32 ? 2 : 1;
  }

  // The two panels of a float32 bias must lie side by side, so they start at an even slot.
  static ATTENTILE_DEVICE bool skips_slot(const Numbers& bias, const Counts& counts) {
    static_assert(kPanelStages % 2 == 0);
    return counts.panels % panels_in(bias) != 0;
  }

  template <typename Tile>
  static ATTENTILE_DEVICE Panel& panel_of(Tile& tile, int panel) {
    return reinterpret_cast<Panel&>(tile.panels[panel]);
  }

  // For a whole warp: loads the source's panels from `first` on, as many as a slot holds.
  template <typename Tile, int kSlots>
  static ATTENTILE_DEVICE void load(Tile (&slots)[kSlots], Ring<kSlots>& ring, uint32_t item,
                                    const PanelSource& source, int first) {
    Tile& tile = slots[ring.acquire(item)];
    if (elect_one()) {
      const int count = Tile::kPanels == 1 ? 1 : smaller(source.panels - first, Tile::kPanels);
      Barrier& done = ring.expect(item, count * sizeof(Panel));
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (source.pages != nullptr && source.pages->present()) [[unlikely]] {
          load_pages(panel_of(tile, i), source.map, source.rows, *source.pages, done, first + i);
        } else {
          copy_box(tile.panels[i], source.map, origin(source.rows, first + i), done);
        }
      }
    }
    __syncwarp();
  }

  ATTENTILE_DEVICE Order& own_order(int slot) {
    return messages_[slot].orders[fresh_thread_index() / kWarpThreads % kGroupWarps];
  }

  ATTENTILE_DEVICE void write_order(const Order& order, Counts& counts) {
    if (lane_index() == 0) own_order(message_ring_.slot(counts.messages)) = order;
    counts.holds_message = true;
  }

  ATTENTILE_DEVICE void send_held_message(Counts& counts) {
    if (counts.holds_message) message_ring_.publish(counts.messages++);
    counts.holds_message = false;
  }

  ATTENTILE_DEVICE Order receive(uint32_t item) {
    const Order order = own_order(message_ring_.wait(item));
    return {order.garbage, static_cast<Action>(warp_uniform(static_cast<int>(order.action)))};
  }

  template <typename Element>
  ATTENTILE_DEVICE void add(Accumulator<kChunkColumns>& sums, const Panel& weights,
                            uint64_t garbage, int group, uint32_t item) {
    Chunk& chunk = chunks_[group][chunk_rings_[group].wait(item)];
    if (__any_sync(kWholeWarp, garbage != 0)) [[unlikely]] {
      constexpr int kShare = kGroupRows / kGroupWarps;
      const int first = fresh_thread_index() % kGroupThreads / kWarpThreads * kShare;
      chunk.zero_rows({first, first + kShare}, [&](int row) { return (garbage >> row & 1) != 0; });
      share_writes_in_group(group);
    }
    start_product<Element>(sums, Into::add, weights.over_columns(), chunk.over_rows());
    sums.finish();
    chunk_rings_[group].release(item);
  }

  SharedTile<kGroupRows, kKeptColumns> kept_[kProducts][1];
  Panel panels_[kPanelStages];
  Chunk chunks_[kSumGroups][kStages];
  Panel weights_[kStages];
  Message messages_[kStages];
  Ring<1> kept_rings_[kProducts];
  Ring<kPanelStages> panel_ring_;
  Ring<kStages> chunk_rings_[kSumGroups];
  Ring<kStages> message_ring_;
};

}  // namespace attentile::cuda::hopper
