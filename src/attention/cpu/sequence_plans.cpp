#include <algorithm>
#include <memory>

#include "attention/cpu/passes.hpp"
#include "attention/plans/cpu_blocks.hpp"
#include "attention/values.hpp"

namespace attentile::cpu {
namespace {

struct Sequence {
  int64_t item;
  Range<int64_t> queries;
  int64_t first_key;
  int64_t keys;

  CpuExtent extent() const { return {1, queries.size(), keys}; }
};

// Calls visit(sequence) for each that has queries.
void for_each_sequence(const AttentionProblem& problem, const AttentionData& data,
                       const varlen::Sequences& packed, const auto& visit) {
  const auto index = cache_index<GivenCacheIndex>(problem, data);
  for (int64_t item = 0; index.present() && item < problem.batch.count(); ++item) {
    if (const Range<int64_t> queries = index.query_tokens(item); !queries.empty())
      visit(Sequence{item, queries, 0, keys_in_sight(problem, data, index, item).size()});
  }
  for (int at = 0; at < packed.count; ++at) {
    if (const auto [queries, keys, position] = packed.at(at); !queries.empty())
      visit(Sequence{0, {queries.begin, queries.end}, keys.begin, keys.size()});
  }
}

}  // namespace

std::span<const CpuAttentionPlan> plan_sequences(const AttentionProblem& problem,
                                                 const CpuAttentionPlan& whole,
                                                 const AttentionData& data,
                                                 const varlen::Sequences& packed,
                                                 std::byte* workspace) {
  size_t count = 0;
  double work = 0;
  for_each_sequence(problem, data, packed, [&](const Sequence& sequence) {
    ++count;
    work += cpu_work(problem, sequence.extent());
  });
  const int64_t threads = useful_threads(work, whole.threads);
  const double threads_per_work = threads == 1 ? 0 : static_cast<double>(threads) / work;

  // Decoding comes last, since its work items are the small ones.
  const std::span plans(reinterpret_cast<CpuAttentionPlan*>(workspace + *whole.sequence_plans),
                        count);
  size_t front = 0;
  size_t back = count;
  int64_t taken = 0;
  for_each_sequence(problem, data, packed, [&](const Sequence& sequence) {
    CpuAttentionPlan plan = whole;
    plan.threads = threads;
    plan.first_item = sequence.item;
    plan.queries = sequence.queries;
    plan.first_key = sequence.first_key;
    const double share = threads_per_work * cpu_work(problem, sequence.extent());
    choose_blocks(problem, sequence.extent(), share, plan);
    choose_key_splits(problem, sequence.extent(), share, whole.split_bytes - taken, plan);
    plan.split_totals += taken;
    taken += split_bytes(problem, plan);
    std::construct_at(&plans[plan.decode ? --back : front++], plan);
  });
  for (size_t at = 1; at < count; ++at) {
    plans[at].first_work = plans[at - 1].end_of_work();
    plans[at].first_merge = plans[at - 1].end_of_merges();
  }
  return plans;
}

}  // namespace attentile::cpu
