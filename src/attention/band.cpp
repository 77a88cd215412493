#include "attention/band.hpp"

#include <algorithm>

#include "base/failure.hpp"

namespace attentile {
namespace {

// One side of the band, after the offset has moved `inward` towards that side.
int64_t side_of(const char* name, std::optional<int64_t> given, int64_t inward) {
  if (!given) return Band::kUnbounded;
  if (*given < 0) {
    fail(Fault::invalid_argument, "window has a ", name, " side of ", *given,
         "; expected 0 or more, or none for no bound");
  }
  // No position is this far from any key.
  constexpr int64_t kBeyondEveryKey = 2 * Band::kMaxPosition;
  const int64_t side = std::max<int64_t>(*given - inward, 0);
  return side >= kBeyondEveryKey ? Band::kUnbounded : side;
}

}  // namespace

PlacedBand place_band(const WindowOptions& window, int64_t query_offset) {
  // An offset at either limit still puts all queries on one side of all keys. Only the band's edge
  // on that side can cut the keys, and it stays where it was.
  const int64_t offset = std::clamp(query_offset, -Band::kMaxPosition, Band::kMaxPosition);
  const int64_t excess = query_offset - offset;
  const int64_t left = side_of("left", window.left, std::max<int64_t>(excess, 0));
  const int64_t right = side_of("right", window.right, std::max<int64_t>(-excess, 0));
  return {.query_offset = offset, .band = {.left = left, .right = window.causal ? 0 : right}};
}

Band without_idle_sides(const PlacedBand& placed, int64_t queries, int64_t keys) {
  Band band = placed.band;
  if (band.left >= placed.query_offset + queries - 1) band.left = Band::kUnbounded;
  if (band.right >= keys - 1 - placed.query_offset) band.right = Band::kUnbounded;
  return band;
}

}  // namespace attentile
