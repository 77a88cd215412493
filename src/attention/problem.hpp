// A valid softmax attention call, dense, packed or over a cache, as every back end sees it.
#pragma once

#include <cstdint>
#include <numeric>

#include "base/key_range.hpp"
#include "base/layout.hpp"

namespace attentile {

// One T for each tensor of a call. The comments give what a Layout's head, row and column index.
// operands.hpp has each one's name, shape and types.
template <typename T>
struct AttentionOperands {
  T q{};    // query head, query, feature
  T k{};    // key head, key, feature
  T v{};    // value head, key, feature
  T out{};  // query head, query, feature
  T lse{};  // query head, query
  // Query head, query, {reference, log-sum}: a weight is exp((logit - reference) - log-sum). The
  // reference is the row's largest logit or close below it. A row with no key and no sink holds
  // {0, -inf}. The two stay apart because a huge reference would round the log-sum away.
  T row_stats{};
  T weights{};        // query head, query, key
  T query_offsets{};  // batch axes; the ALiBi of packed sequences has one for each query
  T key_ranges{};     // query head, query, {begin, end}; any values, as only real keys count
  T mask{};           // query head, query, key
  T bias{};           // query head, query, key
  T alibi_slopes{};   // query head
  T sinks{};          // query head
  T dropout_seed{};   // one element

  // The backward pass reads the first three and writes those of the rest that are present.
  T grad_out{};
  T grad_lse{};
  T grad_weights{};
  T grad_q{};
  T grad_k{};
  T grad_v{};
  T grad_bias{};
  T grad_sinks{};
  T grad_alibi_slopes{};  // query head; among packed sequences it may have a row for each query
  T zero_grad_bias{};     // stands in for grad_bias if that is known to be all zeros

  // Where the sequences lie, and what a call appends to its caches.
  T cu_seqlens_q{};   // offset
  T cu_seqlens_k{};   // offset; absent if the keys share the queries' offsets
  T cache_lengths{};  // batch axis
  T page_table{};     // page
  T new_k{};          // key head, token, feature
  T new_v{};          // value head, token, feature; absent if the values lie in the keys
  T k_scale{};        // key head
  T v_scale{};        // value head
};

using AttentionLayouts = AttentionOperands<Layout>;
using AttentionData = AttentionOperands<void*>;

enum class Pass { forward, backward };

// Packed tokens are those of all sequences, one after another, as a single batch item. The band is
// then each sequence's own, and the batch strides of the query offsets, the slopes and the slopes'
// gradient lead from one sequence to the next. Over a cache the sequences stay the batch items, and
// the tensors that have a row for each token have a batch stride of 0.
enum class QueryLayout { dense, packed };

// Over a cache or pages there is one batch axis, and as many keys as a sequence has room for. k and
// v are the caches, whose batch stride is that of their pages if they have any.
enum class KeySource { dense, packed, cache, pages };

// Any size may be 0. The key and value head counts each divide the query's, and are at least 1 if
// that is. Each operand's element type is in its layout.
struct AttentionProblem {
  Pass pass = Pass::forward;
  QueryLayout query_layout = QueryLayout::dense;
  KeySource key_source = KeySource::dense;
  BatchShape batch;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t key_features = 0;
  int64_t value_features = 0;

  // Of packed tokens. A GPU kernel that is given such sequences follows their tile map.
  int64_t packed_sequences = 0;
  int64_t longest_queries = 0;  // over a cache this one is always set, and the other two are not
  int64_t longest_keys = 0;

  // Of a cache.
  int64_t new_keys = 0;  // that each sequence appends, or all together if they are packed
  int64_t page_size = 0;
  int64_t pages = 0;
  float k_scale = 1;  // of float8, unless each head has its own
  float v_scale = 1;

  bool values_in_keys = false;  // v is a view of k's first features

  double scale = 1;
  double softcap = 0;  // 0: none
  double dropout_p = 0;
  int64_t query_offset = 0;  // a batch item's in layouts.query_offsets replaces it
  Band band;
  // The caller gave no offset, so each sequence's last query sits at its last key.
  bool aligns_ends = true;
  bool deterministic = false;
  // A sequence's kernel, tiles and order of sums may depend on nothing but its own lengths.
  bool batch_invariant = false;
  // Backward only: out and row_stats are those of rows that have more keys than this call.
  bool partial_rows = false;

  AttentionLayouts layouts;

  // The type of the queries and the result, which is the one that kernels multiply in.
  ElementType type() const { return layouts.q.type; }
  int64_t most_features() const { return larger(key_features, value_features); }
  // Of a key and its value.
  int64_t key_bytes() const {
    return (key_features + (values_in_keys ? 0 : value_features)) * size_of(layouts.k.type);
  }
  // How many neighbouring query heads share both their keys and their values, if there are heads.
  int64_t group_heads() const {
    return std::gcd(query_heads / key_heads, query_heads / value_heads);
  }
  bool has_rows() const { return batch.count() > 0 && query_heads > 0 && queries > 0; }
  bool has_cache() const {
    return key_source == KeySource::cache || key_source == KeySource::pages;
  }
};

}  // namespace attentile
