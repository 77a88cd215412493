// Breaks a linear attention call into steps, which a back end then runs in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/planning.hpp"
#include "linear/problem.hpp"
#include "linear/sweep.hpp"

namespace attentile {

// A state's rounding error grows with the number of chunks added to it, while the scan over
// segments is in float64. Kernels also count a segment's tokens in 32 bits.
inline constexpr int64_t kLongestSegment = 1024;

// What a back end's sweeps can hold, and how many it runs at once.
struct SweepTiling {
  int64_t x_width = 0;
  int64_t u_width = 0;
  int64_t workers = 1;
  int64_t longest_segment = kLongestSegment;  // in chunks
  bool writes_vectors = false;                // a result must have rows of whole, aligned vectors
  bool compact_traces = false;
  bool packs = false;  // whether one sweep takes all the sequences of a packed call
};

// As it stands it ignores every step, which is how planning sizes the workspace.
class StepRunner {
 public:
  virtual ~StepRunner();
  virtual void run(const Sweep& /*sweep*/) {}
  virtual void run(const SegmentScan& /*scan*/) {}
  virtual void run(const PartSum& /*sum*/) {}
  virtual void run(const RowFactors& /*factors*/) {}
  virtual void run(const DecayGradient& /*gradient*/) {}
  // Not inline: the CPU's runner inherits them, and each instruction set would compile its own.
  virtual void run(const PackedLayout& layout);
  virtual void run(const PackedLeftovers& step);
};

struct LinearSteps {
  LinearProblem problem;  // with the layouts of stand-ins, where there are any
  SweepTiling tiling;
  WorkspaceLayout reserved;  // what lies before the steps' own buffers
  int64_t workspace_bytes = 0;

  // Gives the runner each step, of which none is empty, and returns the size of the workspace. The
  // steps depend on no address, so planning calls this with null pointers.
  int64_t visit(const LinearData& data, std::byte* workspace, StepRunner& runner) const;
};

// Decides into how many segments a sweep cuts each sequence. Everything else in it must be set.
void choose_segments(Sweep& sweep, const SweepTiling& tiling);

// The first and last steps of a packed call. `dense` is one of its sweeps, as if it were not
// packed.
PackedLayout lay_out_packed(const LinearProblem& problem, const LinearData& data, Sweep dense,
                            const SweepTiling& tiling, WorkspaceBuffers& buffers);
PackedLeftovers leftovers_of(const LinearProblem& problem, const LinearData& data);

}  // namespace attentile
