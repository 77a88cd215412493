// Calls of each kind of softmax attention.
#include <algorithm>

#include "call.hpp"

namespace attentile::fuzz {
namespace {

// The options of every kind of softmax attention.
void set_scalars(Call& call, auto& args) {
  args.causal = call.choose.flag();
  if (!call.choose.flag()) return;
  args.has_scale = call.choose.flag();
  args.scale = call.choose.one_of({0.25, -1.0, 0.0});
  args.softcap = call.choose.one_of({0.0, 30.0, 1000.0});
  args.has_window_left = call.choose.flag();
  args.window_left = call.size();
  args.has_window_right = call.choose.flag();
  args.window_right = call.size();
  args.has_query_offset = args.query_offsets.dtype == ATTENTILE_ABSENT && call.choose.flag();
  args.query_offset = call.size() - 3;
  args.batch_invariant = call.choose.seldom();
}

// `rows` is [..., Hq, L].
void set_dense_inputs(Call& call, auto& args, const Sizes& rows, int64_t keys) {
  const Sizes heads(rows.begin(), rows.end() - 1);
  call.maybe(args.query_offsets, call.broadcast({rows.begin(), rows.end() - 2}), ATTENTILE_INT32);
  call.maybe(args.key_ranges, call.broadcast(join(rows, {2}), 1), ATTENTILE_INT32);
  call.fill(args.key_ranges, [](int64_t index) { return index % 2 * 7 + index % 3 - 1; });
  call.maybe(args.mask, call.broadcast(join(rows, {keys})), ATTENTILE_BOOL);
  call.maybe(args.bias, call.broadcast(join(rows, {keys})), call.type);
  call.maybe(args.alibi_slopes, call.broadcast(heads), ATTENTILE_FLOAT32);
  call.maybe(args.sinks, {heads.back()}, call.type);
}

attentile_attention_gradients& prepare_training(Call& call, attentile_attention_args& args,
                                                const Sizes& rows) {
  call.maybe(args.lse, rows, call.wide);
  call.set(args.row_stats, join(rows, {2}), call.wide);
  args.deterministic = call.choose.flag();
  if (call.choose.seldom()) {
    args.dropout_p = 0.25;
    call.set(args.dropout_seed, {1}, ATTENTILE_INT64);
  }
  auto& gradients = call.make<attentile_attention_gradients>();
  call.set_like(gradients.out, args.out);
  call.maybe_like(gradients.lse, args.lse);
  call.maybe_like(gradients.weights, args.weights);
  call.maybe_like(gradients.q, args.q);
  call.maybe_like(gradients.k, args.k);
  call.maybe_like(gradients.v, args.v);
  call.maybe_like(gradients.bias, args.bias);
  call.maybe_like(gradients.sinks, args.sinks);
  call.maybe_like(gradients.alibi_slopes, args.alibi_slopes);
  gradients.partial_rows = gradients.weights.dtype == ATTENTILE_ABSENT && call.choose.seldom();
  return gradients;
}

void add_tangents(Call& call, const attentile_attention_args& args, const Sizes& rows,
                  int64_t keys) {
  auto& tangents = call.make<attentile_attention_tangents>();
  call.maybe_like(tangents.q, args.q);
  call.maybe_like(tangents.k, args.k);
  call.maybe_like(tangents.v, args.v);
  call.maybe_like(tangents.bias, args.bias);
  call.maybe_like(tangents.sinks, args.sinks);
  call.maybe_like(tangents.alibi_slopes, args.alibi_slopes);
  call.set_like(tangents.out, args.out);
  call.maybe(tangents.lse, rows, call.wide);
  ATTENTILE_ADD_PASS(call, attentile_attention_tangent, args, tangents);

  auto& derivatives = call.make<attentile_attention_score_derivatives>();
  call.set_like(derivatives.grad_out, args.out);
  call.set(derivatives.row_terms, join(rows, {3}), call.wide);
  for (attentile_tensor* result :
       {&derivatives.weight_tangents, &derivatives.gradients, &derivatives.gradient_tangents})
    call.maybe(*result, join(rows, {keys}), call.type);
  call.maybe(derivatives.logit_gradient_tangents, join(rows, {keys}), call.wide);
  derivatives.first_query = call.size();
  ATTENTILE_ADD_PASS(call, attentile_attention_score_tangents, args, tangents, derivatives);
}

}  // namespace

void build_attention(Call& call) {
  auto& args = call.make<attentile_attention_args>();
  const Sizes batch = call.batch();
  const Heads heads(call);
  const Sizes rows = join(batch, {heads.queries, call.size()});
  const int64_t keys = call.size();
  const int64_t features = call.size(1);
  const int64_t values = call.choose.seldom() ? call.size(1) : features;
  call.set(args.q, join(rows, {features}));
  call.set(args.k, call.broadcast(join(batch, {heads.keys, keys, features}), 2));
  call.set(args.v, call.broadcast(join(batch, {heads.keys, keys, values}), 2));
  call.set(args.out, join(rows, {values}));
  if (call.choose.seldom()) call.set(args.weights, join(rows, {keys}));
  if (call.choose.flag()) set_dense_inputs(call, args, rows, keys);
  set_scalars(call, args);
  const auto& gradients = prepare_training(call, args, rows);
  ATTENTILE_ADD_PASS(call, attentile_attention, args);
  call.add_results(attentile_attention_result, args);
  ATTENTILE_ADD_PASS(call, attentile_attention_backward, args, gradients);
  if (call.choose.flag()) add_tangents(call, args, rows, keys);
}

void build_sparse_attention(Call& call) {
  auto& args = call.make<attentile_attention_args>();
  auto& lists = call.make<attentile_key_lists>();
  const Sizes batch = call.batch();
  const Heads heads(call);
  const Sizes rows = join(batch, {heads.queries, call.size()});
  const int64_t keys = call.size(1);
  const int64_t features = call.size(1);
  call.set(args.q, join(rows, {features}));
  call.set(args.k, call.broadcast(join(batch, {heads.keys, keys, features}), 2));
  if (call.choose.seldom()) {
    call.expose(args.v = args.k);
  } else {
    call.set(args.v, call.broadcast(join(batch, {heads.keys, keys, features}), 2));
  }
  call.set(args.out, join(rows, {features}));
  lists.block_queries = call.choose.one_of({1, 2, 5, 128});
  lists.block_keys = call.choose.one_of({1, 3, 16, 128});
  const auto blocks = [](int64_t tokens, int64_t size) {
    return tokens / size + (tokens % size != 0 ? 1 : 0);
  };
  const int64_t list_heads = call.choose.one_of({int64_t{1}, heads.keys, heads.queries});
  call.set(lists.indices,
           join(batch, {list_heads, blocks(rows.back(), lists.block_queries), call.size()}),
           call.choose.one_of({ATTENTILE_INT32, ATTENTILE_INT64}));
  call.fill(lists.indices, [&](int64_t index) {
    return std::min(index * 5 % 11, blocks(keys, lists.block_keys)) - 1;
  });
  if (call.choose.flag()) set_dense_inputs(call, args, rows, keys);
  set_scalars(call, args);
  args.bias = args.alibi_slopes = {};
  args.batch_invariant = args.has_window_left = args.has_window_right = 0;
  auto& gradients = prepare_training(call, args, rows);
  gradients.partial_rows = 0;
  args.dropout_p = 0;
  args.dropout_seed = {};
  ATTENTILE_ADD_PASS(call, attentile_sparse_attention, args, lists);
  call.add_results(attentile_attention_result, args);
  ATTENTILE_ADD_PASS(call, attentile_sparse_attention_backward, args, lists, gradients);
}

void build_varlen(Call& call) {
  auto& args = call.make<attentile_attention_args>();
  auto& sequences = call.make<attentile_sequences>();
  const int64_t count = call.size();
  const Heads heads(call);
  const int64_t queries = call.size();
  const int64_t keys = call.size();
  const int64_t features = call.size(1);
  call.set(args.q, {queries, heads.queries, features});
  call.set(args.k, {keys, heads.keys, features});
  call.set(args.v, {keys, heads.keys, features});
  call.set(args.out, {queries, heads.queries, features});
  const int32_t index_type = call.choose.one_of({ATTENTILE_INT32, ATTENTILE_INT64});
  call.set(sequences.cu_seqlens_q, {plus(count, 1)}, index_type);
  call.set(sequences.cu_seqlens_k, {plus(count, 1)}, index_type);
  call.fill(sequences.cu_seqlens_q,
            [&](int64_t index) { return std::min(index * index, queries); });
  call.fill(sequences.cu_seqlens_k, [&](int64_t index) { return std::min(index * 3, keys); });
  sequences.max_seqlen_q = call.choose.flag() ? queries : 0;
  sequences.max_seqlen_k = call.choose.flag() ? keys : 0;
  call.maybe(args.query_offsets, {count}, ATTENTILE_INT32);
  call.maybe(args.alibi_slopes, call.broadcast({count, heads.queries}), ATTENTILE_FLOAT32);
  call.maybe(args.sinks, {heads.queries}, call.type);
  set_scalars(call, args);
  const auto& gradients = prepare_training(call, args, {heads.queries, queries});
  ATTENTILE_ADD_PASS(call, attentile_attention_varlen, args, sequences);
  call.add_results(attentile_attention_varlen_result, args);
  ATTENTILE_ADD_PASS(call, attentile_attention_varlen_backward, args, sequences, gradients);
}

void build_cache(Call& call) {
  auto& args = call.make<attentile_attention_with_cache_args>();
  const int64_t batch = call.size();
  const Heads heads(call);
  const bool packed = call.choose.flag();
  const int64_t queries = call.size();
  const int64_t features = call.size(1);
  const int64_t page_size = call.size(1);
  const int64_t pages_each = call.choose.flag() ? call.size(1) : 1;
  const int64_t capacity = times(pages_each, page_size);
  const int64_t appended = packed ? queries : std::min(call.size(), capacity);
  const auto tokens = [&](int64_t head_count, int64_t count) {
    return packed ? Sizes{count, head_count, features} : Sizes{batch, head_count, count, features};
  };
  const int32_t index_type = call.choose.one_of({ATTENTILE_INT32, ATTENTILE_INT64});
  const bool float8 = call.choose.below(3) == 2;
  const bool latent = call.choose.seldom();
  call.set(args.q, tokens(heads.queries, queries));
  call.set(args.k_cache, {times(batch, pages_each), heads.keys, page_size, features},
           float8 ? ATTENTILE_FLOAT8_E4M3FN : call.type);
  if (latent) {
    call.expose(args.v_cache = args.k_cache);
  } else {
    call.set_like(args.v_cache, args.k_cache);
  }
  if (float8) call.maybe(args.k_scale, call.broadcast({heads.keys}), ATTENTILE_FLOAT32);
  call.fill(args.k_scale, [](int64_t head) { return 0.5 + static_cast<double>(head); });
  args.has_uniform_v_scale = float8;
  args.uniform_v_scale = 0.25;
  if (pages_each > 1) call.set(args.page_table, {batch, pages_each}, index_type);
  call.fill(args.page_table, [&](int64_t index) { return batch * pages_each - 1 - index; });
  call.set(args.cache_lengths, {batch}, index_type);
  call.fill(args.cache_lengths,
            [&](int64_t item) { return std::max<int64_t>(capacity - appended, 0) / (item + 1); });
  if (packed) call.set(args.cu_seqlens_q, {plus(batch, 1)}, index_type);
  call.fill(args.cu_seqlens_q, [&](int64_t index) {
    return std::min({index * index, queries, capacity});
  });
  args.max_seqlen_q = packed && call.choose.flag() ? queries : 0;
  call.maybe(args.k, tokens(heads.keys, appended), call.type);
  if (!latent) call.set_like(args.v, args.k);
  call.set_like(args.out, args.q);
  const Sizes rows = packed ? Sizes{heads.queries, queries} : Sizes{batch, heads.queries, queries};
  call.maybe(args.lse, rows, call.wide);
  if (call.choose.flag()) set_dense_inputs(call, args, rows, capacity);
  set_scalars(call, args);
  ATTENTILE_ADD_PASS(call, attentile_attention_with_cache, args);
  call.add_results(attentile_attention_with_cache_result, args);
}

void build_merge(Call& call) {
  auto& args = call.make<attentile_merge_attention_args>();
  auto& gradients = call.make<attentile_merge_attention_gradients>();
  const Sizes batch = call.batch();
  const Sizes rows = join(batch, {call.size()});
  call.set(args.out, join(rows, {call.size(1)}));
  call.maybe(args.lse, rows, call.wide);
  call.set_like(gradients.out, args.out);
  call.maybe_like(gradients.lse, args.lse);
  for (int64_t part = call.choose.below(ATTENTILE_MAX_MERGED_PARTS); part >= 0; --part) {
    call.set(args.outs[part], shape_of(args.out), call.choose.one_of({call.type, call.wide}));
    call.set(args.lses[part], rows, call.wide);
    call.maybe_like(gradients.outs[part], args.outs[part]);
    call.maybe_like(gradients.lses[part], args.lses[part]);
  }
  ATTENTILE_ADD_PASS(call, attentile_merge_attention, args);
  call.add_results(attentile_merge_attention_result, args);
  ATTENTILE_ADD_PASS(call, attentile_merge_attention_backward, args, gradients);
}

}  // namespace attentile::fuzz
