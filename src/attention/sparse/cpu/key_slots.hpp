// Which row of a gradient group's sums belongs to which key. Usually each key has its own. A group
// that lists few blocks of keys numbers them as it meets them, and has rows for those *slots* only.
#pragma once

#include <cstdint>

#include "attention/cpu/operands.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

class KeySlots {
 public:
  // `buffer` picks one of the plan's tables.
  KeySlots(const AttentionCall& call, int64_t buffer) : call_(call) {
    if (call.lists == nullptr || call.lists->plan.table_bits == 0) return;
    const CpuListsPlan& plan = call.lists->plan;
    block_keys_ = call.lists->shape.block_keys;
    bits_ = plan.table_bits;
    table_ = workspace_at<int64_t>(call, plan.tables + buffer * plan.table_bytes);
    blocks_ = table_ + (int64_t{1} << bits_);
  }

  bool present() const { return table_ != nullptr; }

  // Numbers the blocks in the lists of each visit(item, query head) that for_each_head(visit)
  // makes.
  template <typename ForEachHead>
  void fill(const ForEachHead& for_each_head) const {
    const GivenLists& lists = *call_.lists;
    for (int64_t* at = table_; at < blocks_ + lists.plan.slots; ++at) *at = kNone;
    int64_t used = 0;
    for_each_head([&](int64_t item, int64_t head) {
      for (int64_t list = 0; list * lists.shape.block_queries < call_.problem.queries; ++list) {
        const int64_t start = lists.start_of(call_.problem, item, head, list);
        for (int64_t index = 0; index < lists.shape.entries; ++index) {
          const int64_t block = lists.entry(start, index);
          if (block < 0) continue;
          if (int64_t& slot = slot_of(block); slot == kNone) {
            slot = used++;
            blocks_[slot] = block;
          }
        }
      }
    });
  }

  // Of a listed key.
  int64_t row_of(int64_t key) const {
    return present() ? slot_of(key / block_keys_) * block_keys_ + key % block_keys_ : key;
  }

  // Negative if the row has no key.
  int64_t key_of(int64_t row) const {
    if (!present()) return row;
    const int64_t key = blocks_[row / block_keys_] * block_keys_ + row % block_keys_;
    return key < call_.problem.keys ? key : kNone;
  }

 private:
  static constexpr int64_t kNone = -1;

  // By linear probing, in a table that is at most half full.
  int64_t& slot_of(int64_t block) const {
    uint64_t at = hash_of(block, bits_);
    while (table_[at] != kNone && blocks_[table_[at]] != block) {
      at = (at + 1) & ((uint64_t{1} << bits_) - 1);
    }
    return table_[at];
  }

  const AttentionCall& call_;
  int64_t block_keys_ = 1;
  int bits_ = 0;
  int64_t* table_ = nullptr;   // of slots
  int64_t* blocks_ = nullptr;  // of each slot
};

}  // namespace attentile::cpu::ATTENTILE_ISA
