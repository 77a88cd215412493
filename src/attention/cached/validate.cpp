#include "attention/cached/validate.hpp"

#include <algorithm>
#include <cstddef>

#include "attention/options.hpp"
#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile {
namespace {

using Args = attentile_attention_with_cache_args;

constexpr StructFormat kArgsFormat = {.name = "args",
                                      .least_bytes = offsetof(Args, lse),
                                      .tensors_begin = offsetof(Args, q),
                                      .tensors_end = offsetof(Args, scale)};

struct Arguments {
  const Args& args;
  Argument q{"q", &args.q};
  Argument k_cache{"k_cache", &args.k_cache};
  Argument v_cache{"v_cache", &args.v_cache};
  Argument lengths{"cache_lengths", &args.cache_lengths};
  Argument out{"out", &args.out};
  Argument lse{"lse", &args.lse};
  Argument k{"k", &args.k};
  Argument v{"v", &args.v};
  Argument page_table{"page_table", &args.page_table};
  Argument query_offsets{"query_offsets", &args.query_offsets};
  Argument key_ranges{"key_ranges", &args.key_ranges};
  Argument mask{"mask", &args.mask};
  Argument bias{"bias", &args.bias};
  Argument alibi_slopes{"alibi_slopes", &args.alibi_slopes};
  Argument sinks{"sinks", &args.sinks};
};

void require_exact_rank(const Argument& argument, int rank, const char* axes) {
  if (!argument.present() || argument.rank() == rank) return;
  fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(), "; expected ",
       rank, " axes, as in ", axes);
}

void check_views(const Arguments& given) {
  for (const Argument& argument :
       {given.q, given.k_cache, given.v_cache, given.lengths, given.out}) {
    require_present(argument);
  }
  for (const Argument& argument :
       {given.q, given.k_cache, given.v_cache, given.lengths, given.out, given.lse, given.k,
        given.v, given.page_table, given.query_offsets, given.key_ranges, given.mask, given.bias,
        given.alibi_slopes, given.sinks}) {
    if (!argument.present()) continue;
    check_view(argument);
    require_device_of(argument, given.q);
  }
  if (given.k.present() != given.v.present()) {
    fail(Fault::invalid_argument, given.k.present() ? "k is given and v" : "v is given and k",
         " is not; expected both or neither");
  }
  for (const Argument& argument : {given.q, given.k, given.v}) {
    require_exact_rank(argument, 4, "[batch, heads, tokens, features]");
  }
  for (const Argument& cache : {given.k_cache, given.v_cache}) {
    require_exact_rank(cache, 4, "[batch or pages, heads, tokens, features]");
  }
  require_exact_rank(given.page_table, 2, "[batch, pages]");
}

void check_types(const Arguments& given) {
  using enum ElementType;
  require_type(given.q, {float32, float16, bfloat16, float64});
  for (const Argument& argument : {given.k_cache, given.v_cache, given.k, given.v, given.out}) {
    require_type_of(argument, given.q);
  }
  require_type(given.lse, {wide_type(given.q.type())});
  for (const Argument& argument : {given.bias, given.alibi_slopes, given.sinks}) {
    require_type(argument, {given.q.type(), float32});
  }
  for (const Argument& argument :
       {given.lengths, given.page_table, given.query_offsets, given.key_ranges}) {
    require_type(argument, {int32});
  }
  require_type(given.mask, {boolean});
}

// What the first axes of q and of the tensor that tells the sequences' memory apart broadcast to.
int64_t count_sequences(const Arguments& given) {
  const Argument& owner = given.page_table.present() ? given.page_table : given.k_cache;
  const int64_t owners = owner.size_from_end(owner.rank() - 1);
  const int64_t askers = given.q.size_from_end(3);
  if (askers == 1) return owners;
  if (askers == owners || (owners == 1 && !given.k.present())) return askers;
  fail(Fault::invalid_argument, "q has ", askers, " sequences and ", owner.name(), " has ", owners,
       "; they must have the same number");
}

void read_sizes(const Arguments& given, CacheProblem& problem) {
  AttentionProblem& attention = problem.attention;
  CacheIndex& index = problem.index;
  attention.batch.sizes[0] = count_sequences(given);
  attention.query_heads = given.q.size_from_end(2);
  attention.key_heads = shared_heads(given.k_cache, "key", attention.query_heads);
  attention.value_heads = shared_heads(given.v_cache, "value", attention.query_heads);
  attention.queries = given.q.size_from_end(1);
  attention.key_features = given.q.size_from_end(0);
  attention.value_features = given.v_cache.size_from_end(0);
  const bool paged = given.page_table.present();
  require_same_size(given.q, given.k_cache, 0, "features");
  require_same_size(given.k_cache, given.v_cache, 1, "tokens");
  require_same_size(given.k_cache, given.v_cache, 3, paged ? "pages" : "sequences");

  const int64_t rows = given.k_cache.size_from_end(1);
  const int64_t runs = paged ? given.page_table.size_from_end(0) : 1;
  const Shape largest = {
      problem.sequences(),
      std::max({attention.query_heads, attention.key_heads, attention.value_heads}), runs,
      std::max(attention.queries, rows),
      std::max(attention.key_features, attention.value_features)};
  if (!within_extent(largest)) {
    fail(Fault::invalid_argument, "q and the caches together broadcast to ", largest,
         "; expected at most 2^58 elements");
  }
  index.capacity = attention.keys = runs * rows;
  index.appended = given.k.present() ? given.k.size_from_end(1) : 0;
  if (!paged) return;
  index.page_size = rows;
  index.pages = given.k_cache.size_from_end(3);
}

void check_new_tokens(const Argument& tokens, const Argument& cache, int64_t sequences) {
  require_same_size(cache, tokens, 2, "heads");
  require_same_size(cache, tokens, 0, "features");
  require_broadcasts_to(tokens, {sequences, tokens.size_from_end(2), tokens.size_from_end(1),
                                 tokens.size_from_end(0)});
}

void check_shapes(const Arguments& given, const CacheProblem& problem) {
  const AttentionProblem& attention = problem.attention;
  const Shape batch = {problem.sequences()};
  const Shape heads = batch.followed_by({attention.query_heads});
  const Shape rows = heads.followed_by({attention.queries});
  require_broadcasts_to(given.lengths, batch);
  if (given.k.present()) {
    require_same_size(given.k, given.v, 1, "tokens");
    check_new_tokens(given.k, given.k_cache, problem.sequences());
    check_new_tokens(given.v, given.v_cache, problem.sequences());
  }
  require_broadcasts_to(given.query_offsets, batch);
  require_key_ranges(given.key_ranges, rows);
  require_broadcasts_to(given.mask, rows.followed_by({attention.keys}));
  require_broadcasts_to(given.bias, rows.followed_by({attention.keys}));
  require_broadcasts_to(given.alibi_slopes, heads);
  require_broadcasts_to(given.sinks, {attention.query_heads});
  require_shape(given.out, rows.followed_by({attention.value_features}));
  require_shape(given.lse, rows);
}

void read_options(const Args& args, const Arguments& given, CacheProblem& problem) {
  if (args.reserved != 0) {
    fail(Fault::unsupported, "reserved is ", args.reserved, "; this release expects 0");
  }
  read_scale_and_softcap(args, problem.attention);
  const PlacedBand placed = place_attention_band(args, 0);
  problem.attention.query_offset = placed.query_offset;
  problem.attention.band = placed.band;
  problem.index.places_queries = args.has_query_offset == 0 && !given.query_offsets.present();
}

}  // namespace

ValidatedCache::ValidatedCache(const Args* args) : args_(read_sized_struct(args, kArgsFormat)) {
  const Arguments given{args_};
  check_views(given);
  device_ = given.q.device();
  check_types(given);
  read_sizes(given, problem_);
  check_shapes(given, problem_);
  read_options(args_, given, problem_);

  const Shape batch = {problem_.sequences()};
  const auto add = [&](const Argument& argument, int inner_axes, Layout& layout,
                       Access access = Access::read) -> void* {
    if (!argument.present()) return nullptr;
    memory_.add(argument, access);
    layout = layout_of(argument, batch, inner_axes);
    return argument.view().data;
  };
  const Access of_caches = given.k.present() ? Access::write : Access::read;
  AttentionOperands<Layout>& layouts = problem_.attention.layouts;
  data_.attention = {.q = add(given.q, 3, layouts.q),
                     .k = add(given.k_cache, 3, layouts.k, of_caches),
                     .v = add(given.v_cache, 3, layouts.v, of_caches),
                     .out = add(given.out, 3, layouts.out, Access::write),
                     .lse = add(given.lse, 2, layouts.lse, Access::write),
                     .query_offsets = add(given.query_offsets, 0, layouts.query_offsets),
                     .key_ranges = add(given.key_ranges, 3, layouts.key_ranges),
                     .mask = add(given.mask, 3, layouts.mask),
                     .bias = add(given.bias, 3, layouts.bias),
                     .alibi_slopes = add(given.alibi_slopes, 1, layouts.alibi_slopes),
                     .sinks = add(given.sinks, 1, layouts.sinks)};
  data_.new_k = add(given.k, 3, problem_.new_k);
  data_.new_v = add(given.v, 3, problem_.new_v);

  Layout lengths;
  Layout table;
  const void* const first_length = add(given.lengths, 0, lengths);
  const void* const first_page = add(given.page_table, 1, table);
  problem_.index.lengths_stride = lengths.batch[0];
  problem_.index.table_item_stride = table.batch[0];
  problem_.index.table_page_stride = table.head;
  data_.index = problem_.index;
  data_.index.lengths = static_cast<const int32_t*>(first_length);
  data_.index.page_table = static_cast<const int32_t*>(first_page);
}

}  // namespace attentile
