// Selecting keys on the CPU. A block of queries stays in the L2 cache while tiles of keys pass by,
// and each tile's scores go straight to the queries' lists of candidates.
#include "select/cpu/kernels.hpp"

#include "base/cpu/simd/tensor_rows.hpp"
#include "select/cpu/candidates.hpp"
#include "select/cpu/factors.hpp"
#include "select/scaling.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

using namespace select_kernels;
using selection::kCpuMostQueries;
using selection::kNoShift;
using selection::Problem;

// Some neighbouring queries of one item.
struct Block {
  int64_t item;
  int64_t first;
  int64_t count;
};

// The last queries come first, since under `causal` they see the most.
Block block_at(const SelectCall& call, int64_t index) {
  const int64_t size = call.plan.block_queries;
  const int64_t blocks = ceil_div(call.problem.queries, size);
  const int64_t first = (blocks - 1 - index % blocks) * size;
  return {index / blocks, first, smaller(size, call.problem.queries - first)};
}

template <typename Real>
Candidates<Real> list_at(const SelectCall& call, int64_t owner, int64_t query) {
  const selection::CpuPlan& plan = call.plan;
  return {
      call.workspace + plan.lists_offset + (owner * plan.block_queries + query) * plan.list_bytes,
      plan.list_capacity, call.problem.top_k};
}

// Of a row that is padded to whole vectors with zeros.
template <typename Real>
Real largest_finite(const Real* row, int64_t count) {
  Vector<Real> largest{};
  for (int64_t at = 0; at < count; at += kLanes<Real>) {
    const Vector<Real> size = absolute(load(row + at));
    largest = is_finite(size) && size > largest ? size : largest;
  }
  Real result = 0;
  for (int64_t lane = 0; lane < kLanes<Real>; ++lane) result = larger(result, largest[lane]);
  return result;
}

// One block against one part of its keys. It leaves each query's best in the lists of `owner`.
template <typename Factors>
class Task {
 public:
  Task(const SelectCall& call, const Block& block, int64_t owner, std::byte* scratch)
      : call_(call),
        problem_(call.problem),
        block_(block),
        owner_(owner),
        scratch_(scratch),
        weights_(array_at<Real>(scratch + call.plan.weights_offset)),
        factors_(call, scratch) {}

  void run(int64_t part) {
    Range<int> all;
    for (int64_t query = 0; query < block_.count; ++query) {
      ranges_[query] = problem_.scored(problem_.visible(block_.item, block_.first + query));
      all = all.bounding_range(ranges_[query]);
      list(query).clear();
      if (!ranges_[query].empty()) read_query(query);
    }
    const int64_t tiles = ceil_div<int64_t>(all.size(), kKeys);
    const int64_t parts = call_.plan.parts;
    for (int64_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile) {
      take_tile(all.begin + tile * kKeys);
    }
    for (int64_t query = 0; query < block_.count; ++query) list(query).cut_back();
  }

 private:
  using Real = typename Factors::Real;
  static constexpr int64_t kKeys = kTileKeys<Real>;

  Candidates<Real> list(int64_t query) const { return list_at<Real>(call_, owner_, query); }

  // Scales it as scaling.hpp describes.
  void read_query(int64_t query) {
    const TensorRows q(problem_.q.layout, problem_.q.data, problem_.batch, block_.item);
    const TensorRows given(problem_.weights.layout, problem_.weights.data, problem_.batch,
                           block_.item);
    Real* const line = array_at<Real>(scratch_ + call_.plan.line_offset);
    int* const shifts = array_at<int>(scratch_ + call_.plan.shifts_offset);
    Real* const weights = weights_ + query * problem_.heads;
    fill_zeros(line, 2 * call_.plan.pitch);
    int top = kNoShift;
    for (int64_t head = 0; head < problem_.heads; ++head) {
      read_run(q.row(head, block_.first + query), problem_.features, line);
      const Real weight = weights[head] = read_first<Real>(given.row(head, block_.first + query));
      const Real largest = largest_finite(line, problem_.features);
      double factor = problem_.sign();
      shifts[head] = kNoShift;
      if (largest > 0) {
        shifts[head] = selection::head_shift(__builtin_ilogb(largest), problem_.scale_exponent);
        factor = __builtin_ldexp(factor, shifts[head]);
        if (weight != 0 && __builtin_isfinite(weight) != 0)
          top = larger(top, __builtin_ilogb(weight) - shifts[head]);
      }
      factors_.set_row(query * problem_.heads + head, line, static_cast<Real>(factor));
    }
    for (int64_t head = 0; head < problem_.heads; ++head) {
      const int shift = selection::weight_shift(shifts[head], top, call_.plan.log2_heads);
      weights[head] = static_cast<Real>(__builtin_ldexp(weights[head], shift));
    }
  }

  // Keys past the last repeat it, and are never visible.
  void read_keys(int64_t first_key) {
    const TensorRows k(problem_.k.layout, problem_.k.data, problem_.batch, block_.item);
    for (int64_t first = 0; first < kKeys; first += kLanes<Real>) {
      Run keys[kLanes<Real>];
      for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
        keys[lane] = k.at(smaller(first_key + first + lane, problem_.keys - 1));
      }
      factors_.set_keys(first, keys);
    }
  }

  // A bit for each key of the tile that the query sees.
  uint32_t visible_bits(int64_t query, int64_t first_key) const {
    const auto below = [&](int64_t key) {
      return (uint64_t{1} << clamped<int64_t>(key - first_key, 0, kKeys)) - 1;
    };
    return static_cast<uint32_t>(below(ranges_[query].end) & ~below(ranges_[query].begin));
  }

  // Each run of queries that see the tile is one product.
  void take_tile(int64_t first_key) {
    bool has_keys = false;
    for (int64_t begin = 0; begin < block_.count; ++begin) {
      int64_t end = begin;
      while (end < block_.count && visible_bits(end, first_key) != 0) ++end;
      if (end == begin) continue;
      if (!has_keys) read_keys(first_key);
      has_keys = true;
      factors_.score({begin * problem_.heads, end * problem_.heads},
                     weights_ + begin * problem_.heads, scores_ + begin * kKeys);
      for (; begin < end; ++begin) {
        list(begin).offer(scores_ + begin * kKeys, first_key, visible_bits(begin, first_key));
      }
    }
  }

  alignas(kCacheLineBytes) Real scores_[kCpuMostQueries * kKeys];
  Range<int> ranges_[kCpuMostQueries];
  const SelectCall& call_;
  const Problem& problem_;
  Block block_;
  int64_t owner_;
  std::byte* scratch_;
  Real* weights_;
  Factors factors_;
};

// Joins a query's lists, which belong to `owner` and those after it, and writes its keys.
template <typename Real>
void finish_query(const SelectCall& call, const Block& block, int64_t query, int64_t owner) {
  const Problem& problem = call.problem;
  const Range<int> visible = problem.visible(block.item, block.first + query);
  int32_t* const indices = static_cast<int32_t*>(problem.indices.data) +
                           problem.offset(problem.indices, block.item, block.first + query);
  const int64_t step = problem.indices.layout.column;
  if (!problem.needs_scores(visible.size())) {
    for (int index = 0; index < problem.top_k; ++index) {
      indices[index * step] = index < visible.size() ? visible.begin + index : -1;
    }
    return;
  }
  Candidates<Real> best = list_at<Real>(call, owner, query);
  for (int64_t part = 1; part < call.plan.parts; ++part) {
    best.append(list_at<Real>(call, owner + part, query));
  }
  for (int64_t index = 0; index < problem.top_k; ++index) indices[index * step] = best.key(index);
}

template <typename Factors>
void select_with(const SelectCall& call) {
  using Real = typename Factors::Real;
  const selection::CpuPlan& plan = call.plan;
  const int64_t blocks =
      call.problem.batch.count() * ceil_div(call.problem.queries, plan.block_queries);
  for_each_item(call.threads, plan.workers, blocks * plan.parts, [&](int64_t worker, int64_t task) {
    const Block block = block_at(call, task / plan.parts);
    const int64_t owner = plan.parts > 1 ? task : worker;
    if (plan.scratch_bytes > 0) {
      Task<Factors>(call, block, owner, call.workspace + worker * plan.scratch_bytes)
          .run(task % plan.parts);
    }
    for (int64_t query = 0; plan.parts == 1 && query < block.count; ++query) {
      finish_query<Real>(call, block, query, owner);
    }
  });
  if (plan.parts == 1) return;
  for_each_item(call.threads, plan.workers, blocks * plan.block_queries,
                [&](int64_t /*worker*/, int64_t row) {
                  const int64_t index = row / plan.block_queries;
                  const int64_t query = row % plan.block_queries;
                  const Block block = block_at(call, index);
                  if (query < block.count)
                    finish_query<Real>(call, block, query, index * plan.parts);
                });
}

}  // namespace

void select_keys(const SelectCall& call) {
#ifdef ATTENTILE_SELECTS_WITH_PAIRS
  if (call.plan.pairs) return select_with<PairFactors>(call);
#endif
  with_wide_type(call.problem.type(),
                 [&]<typename Real>() { select_with<WideFactors<Real>>(call); });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
