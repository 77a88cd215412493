// What the GPU's exact route keeps of each query while it redoes gradients.
#pragma once

#include "base/key_range.hpp"

namespace attentile {

struct QueryRecord {
  static constexpr int kGroup = 32;  // a warp takes this many neighbouring queries together

  Range<int> keys;
  // A weight is exp(logit - reference) * normaliser.
  float reference = 0;
  float normaliser = 0;
  double delta = 0;  // as in a QueryBlock
};

}  // namespace attentile
