// Cuts sequences into segments, where that keeps more workers busy than it costs.
#include <limits>

#include "linear/steps.hpp"

namespace attentile {
namespace {

// Times, in units of one chunk of a causal sweep.
constexpr double kTaskStart = 2;
constexpr double kStatesPassChunk = 0.55;
constexpr double kExtraSteps = 6;

// More rounds of tasks than this even out by themselves.
constexpr int64_t kMostRounds = 4;

}  // namespace

void choose_segments(Sweep& sweep, const SweepTiling& tiling) {
  const int64_t workers = tiling.workers;
  const int64_t chunks = larger<int64_t>(ceil_div<int64_t>(sweep.tokens, kChunkTokens), 1);
  sweep.segments = 1;
  const int64_t tasks = larger<int64_t>(sweep.tasks(), 1);
  const int64_t fewest = ceil_div(chunks, tiling.longest_segment);

  double best_time = std::numeric_limits<double>::infinity();
  for (int64_t rounds = 0; rounds <= kMostRounds; ++rounds) {
    const int64_t wanted = larger(rounds * workers / tasks, fewest);
    const int64_t length = wanted > 1 ? ceil_div(chunks, wanted) : chunks;
    const int64_t segments = ceil_div(chunks, length);
    double time = static_cast<double>(ceil_div(tasks * segments, workers)) *
                  (static_cast<double>(length) + kTaskStart);
    // To cut a causal sweep takes a pass over the keys first, and a scan.
    if (sweep.emits && sweep.absorbs && segments > 1) time += time * kStatesPassChunk + kExtraSteps;
    if (time >= best_time) continue;
    best_time = time;
    sweep.segments = segments;
    sweep.segment_tokens = length * kChunkTokens;
  }
}

}  // namespace attentile
