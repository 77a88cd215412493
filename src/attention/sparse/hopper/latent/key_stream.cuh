// One lane's key of each tile of a list in turn.
#pragma once

#include <cstdint>

#include "attention/hopper/latent/task.cuh"
#include "attention/sparse/hopper/latent/key_list.cuh"

namespace attentile::cuda::hopper::latent {

// A load returns only after the copies that its warp started before it. So each entry, and each
// byte of the mask, is loaded one tile before it is looked at, and the loader never waits for its
// copies.
class KeyStream {
 public:
  ATTENTILE_DEVICE KeyStream(const ListedKeys& call, const ListOwner& owner, int position, int end)
      : list_(call, owner), position_(position), end_(end), entry_(list_.entry_at(position, end)) {
    look_ahead();
    advance();
  }

  ATTENTILE_DEVICE bool is_missing() const { return key_ == listed::Lists::kPastTheEnd; }
  ATTENTILE_DEVICE const char* address() const { return list_.address(key_); }
  ATTENTILE_DEVICE const char* value_address() const { return list_.value_address(key_); }

  ATTENTILE_DEVICE void advance() {
    key_ = next_shown_ != 0 ? next_key_ : listed::Lists::kVoid;
    look_ahead();
  }

 private:
  ATTENTILE_DEVICE void look_ahead() {
    next_key_ = list_.within_range(list_.key_of(entry_, position_));
    next_shown_ = list_.mask_at(next_key_);
    position_ += kKeys;
    entry_ = list_.entry_at(position_, end_);
  }

  KeyList list_;
  int position_;  // of entry_
  int end_;
  KeyList::Entry entry_;
  int next_key_ = 0;
  uint32_t next_shown_ = 0;
  int key_ = 0;  // one that the query sees, kVoid or kPastTheEnd
};

}  // namespace attentile::cuda::hopper::latent
