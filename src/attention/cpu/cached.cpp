#include "attention/cpu/cached.hpp"

#include <cstring>

#include "attention/cached/values.hpp"
#include "attention/cpu/dense.hpp"

namespace attentile::cpu {
namespace {

struct Append {
  const Layout& from;
  const void* source;
  const Layout& to;
  void* target;
  int64_t heads;
  int64_t features;

  void copy_token(int64_t item, int64_t token, CacheIndex::Slot slot) const {
    const int64_t bytes = size_of(from.type);
    const int64_t run = from.column == 1 && to.column == 1 ? features : 1;
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t read = item * from.batch[0] + head * from.head + token * from.row;
      const int64_t written = slot.outer * to.batch[0] + head * to.head + slot.row * to.row;
      for (int64_t feature = 0; feature < features; feature += run) {
        std::memcpy(static_cast<std::byte*>(target) + (written + feature * to.column) * bytes,
                    static_cast<const std::byte*>(source) + (read + feature * from.column) * bytes,
                    static_cast<size_t>(run * bytes));
      }
    }
  }
};

// On one thread: attending to a token takes far longer than copying it.
void append(const CacheProblem& problem, const CacheData& data) {
  const AttentionProblem& attention = problem.attention;
  const Append keys{problem.new_k,    data.new_k,          attention.layouts.k,
                    data.attention.k, attention.key_heads, attention.key_features};
  const Append values{problem.new_v,         data.new_v,
                      attention.layouts.v,   data.attention.v,
                      attention.value_heads, attention.value_features};
  for (int64_t item = 0; item < problem.sequences(); ++item) {
    for (int64_t token = 0; token < data.index.appended; ++token) {
      const CacheIndex::Slot slot = data.index.slot(item, data.index.length(item) + token);
      keys.copy_token(item, token, slot);
      values.copy_token(item, token, slot);
    }
  }
}

}  // namespace

void run_with_cache(const CacheProblem& problem, const CpuAttentionPlan& plan,
                    const CacheData& data, std::byte* workspace, const Threads& threads) {
  const AttentionProblem& attention = problem.attention;
  const KeysInSight sight = check_values(attention, data.index, data.attention.query_offsets);
  append(problem, data);
  run_attention(attention, fit_to_lengths(plan, attention, sight.longest, sight.total),
                data.attention, workspace, threads, data.index);
}

}  // namespace attentile::cpu
