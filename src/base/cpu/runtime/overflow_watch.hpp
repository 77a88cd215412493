// Notices overflows at no cost to the arithmetic, by the flag that the processor keeps for them.
#pragma once

namespace attentile::cpu {

// An input that is NaN or infinite does not count as an overflow.
class OverflowWatch {
 public:
  OverflowWatch();

  // Whether this thread has had one since the watch began.
  bool noticed() const;
};

}  // namespace attentile::cpu
