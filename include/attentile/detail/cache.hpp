// Attention over a cache in C++. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include "attentile/detail/attention.hpp"

namespace attentile {
inline namespace v1 {

struct Cache {
  MutableTensorView k;
  MutableTensorView v;
  TensorView lengths;  // before the append
  std::optional<TensorView> page_table{};
  // For float8: a scale for each head, or one for all.
  std::optional<TensorView> k_scale{};
  std::optional<TensorView> v_scale{};
  std::optional<double> uniform_k_scale{};
  std::optional<double> uniform_v_scale{};
};

struct CacheInputs {
  TensorView q;
  std::optional<TensorView> k{};  // to append
  std::optional<TensorView> v{};
  std::optional<TensorView> cu_seqlens_q{};  // if those three are packed
  int64_t max_seqlen_q = 0;                  // 0: unknown
};

struct CacheResults {
  MutableTensorView out;
  std::optional<MutableTensorView> lse{};
};

// As in AttentionOptions, but causal by default.
struct CacheOptions {
  std::optional<double> scale{};
  bool causal = true;
  Window window{};
  std::optional<int64_t> query_offset{};
  std::optional<TensorView> query_offsets{};
  std::optional<TensorView> key_ranges{};
  std::optional<TensorView> mask{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> alibi_slopes{};
  std::optional<double> softcap{};
  std::optional<TensorView> sinks{};
  bool batch_invariant = false;
};

// It holds views and no data, so one object serves every step as the lengths change in place.
class AttentionWithCache : public ATTENTILE_PASS(attentile_attention_with_cache) {
 public:
  [[nodiscard]] AttentionWithCache(const CacheInputs& inputs, const Cache& cache,
                                   const CacheResults& results, const CacheOptions& options = {})
      : Pass(to_c(inputs, cache, results, options)) {}

 private:
  static attentile_attention_with_cache_args to_c(const CacheInputs& inputs, const Cache& cache,
                                                  const CacheResults& results,
                                                  const CacheOptions& options) {
    attentile_attention_with_cache_args args{};
    args.size = sizeof(args);
    args.q = inputs.q.c_tensor();
    args.k = detail::to_c(inputs.k);
    args.v = detail::to_c(inputs.v);
    args.k_cache = cache.k.c_tensor();
    args.v_cache = cache.v.c_tensor();
    args.cache_lengths = cache.lengths.c_tensor();
    args.page_table = detail::to_c(cache.page_table);
    args.cu_seqlens_q = detail::to_c(inputs.cu_seqlens_q);
    args.max_seqlen_q = inputs.max_seqlen_q;
    args.k_scale = detail::to_c(cache.k_scale);
    args.v_scale = detail::to_c(cache.v_scale);
    detail::store(cache.uniform_k_scale, args.uniform_k_scale, args.has_uniform_k_scale);
    detail::store(cache.uniform_v_scale, args.uniform_v_scale, args.has_uniform_v_scale);
    args.out = results.out.c_tensor();
    args.lse = detail::to_c(results.lse);
    detail::store_score_options(options, args);
    return args;
  }
};

}  // namespace v1
}  // namespace attentile
