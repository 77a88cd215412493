// Where a work's keys lie: in a run of a sequence's rows, contiguous or in pages.
#pragma once

#include "attention/hopper/latent/block.cuh"

namespace attentile::cuda::hopper::latent {

// One lane's key of each tile in turn. Pages are asked for early, so that no copy waits for them.
class KeySource {
 public:
  ATTENTILE_DEVICE KeySource(const Parameters& call, const Work& work, int row)
      : call_(call),
        segment_(work.segment),
        key_(work.first_key + row),
        outer_(outer_of(key_)),
        next_outer_(outer_of(key_ + kKeys)) {}

  // Whether all the tile's keys are wanted.
  ATTENTILE_DEVICE bool suits_boxes() const { return segment_.keys.covers(key_ & -kKeys, kKeys); }

  // Of the key in the tensor map. One that is not wanted, or whose page is bad, lies outside it.
  ATTENTILE_DEVICE BoxOrigin origin() const { return {0, row(), segment_.task.group, outer_}; }

  // Null for such a key.
  ATTENTILE_DEVICE const char* address() const {
    const char* const found =
        call_.k.data + call_.k.strides.offset(outer_, segment_.task.group, row());
    return exists() ? found : nullptr;
  }

  ATTENTILE_DEVICE bool is_missing() const { return segment_.keys.covers(key_, 1) && !exists(); }

  ATTENTILE_DEVICE void advance() {
    key_ += kKeys;
    outer_ = next_outer_;
    next_outer_ = outer_of(key_ + kKeys);
  }

 private:
  ATTENTILE_DEVICE bool exists() const { return static_cast<unsigned>(outer_) < call_.outer_size; }

  ATTENTILE_DEVICE int outer_of(int key) const {
    if (!segment_.keys.covers(key, 1)) return -1;
    if (!call_.cache.paged()) return segment_.task.item;
    return call_.cache.page(segment_.task.item, call_.page_size.divide(key).quotient);
  }

  ATTENTILE_DEVICE int row() const { return call_.page_size.divide(key_).remainder; }

  const Parameters& call_;
  const Segment& segment_;
  int key_;
  int outer_;  // its page, or its batch item
  int next_outer_;
};

}  // namespace attentile::cuda::hopper::latent
