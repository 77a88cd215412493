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
};

struct CacheInputs {
  TensorView q;
  std::optional<TensorView> k{};  // to append
  std::optional<TensorView> v{};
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
    args.out = results.out.c_tensor();
    args.lse = detail::to_c(results.lse);
    detail::store_score_options(options, args);
    return args;
  }
};

}  // namespace v1
}  // namespace attentile
