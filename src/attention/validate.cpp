#include "attention/validate.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile {
namespace {

using namespace operand;

constexpr Shape kNoBatch;
constexpr const char* kPackedTokens = "[tokens, heads, features]";
constexpr const char* kBatchOfTokens = "4 axes, as in [batch, heads, tokens, features]";

void check_type(const Operand& operand, const Argument& argument, const Argument& q,
                const Argument& k, const AttentionProblem& problem) {
  using Type = ElementType;
  switch (operand.types) {
    case floating:
      return require_floating(argument);
    case of_q:
      return require_type_of(argument, q);
    case wide:
      return require_type(argument, {wide_type(q.type())});
    case of_q_or_float32:
      return require_type(argument, {q.type(), Type::float32});
    case of_keys:
      return require_type_of(argument, problem.has_cache() && k.type() == Type::float8 ? k : q);
    case float32:
      return require_type(argument, {Type::float32});
    case boolean:
      return require_type(argument, {Type::boolean});
    case int32:
      return require_type(argument, {Type::int32});
    case int64:
      return require_type(argument, {Type::int64});
    case int32_or_int64:
      return require_type(argument, {Type::int32, Type::int64});
  }
}

void require_axes(const Argument& argument, int rank, const char* expected) {
  if (!argument.present() || argument.rank() == rank) return;
  fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(), "; expected ",
       expected);
}

// Whether the operand is [tokens, heads, features], and not [..., heads, tokens, features].
bool is_packed(const Operand& operand, const AttentionProblem& problem) {
  if (operand.axes[2] != key_features && operand.axes[2] != value_features) return false;
  return operand.axes[1] == keys ? problem.key_source == KeySource::packed
                                 : problem.query_layout == QueryLayout::packed;
}

// Axes count from the last.
int token_axis(const Operand& operand, const AttentionProblem& problem) {
  return is_packed(operand, problem) ? 2 : 1;
}

void read_sizes(const ValidatedAttention& given, AttentionProblem& problem) {
  const Argument q = given[kQ];
  const Argument k = given[kK];
  const Argument v = given[kV];
  for (const Operand* operand : {&kQ, &kK, &kV}) {
    const Argument argument = given[*operand];
    if (is_packed(*operand, problem)) {
      require_axes(argument, 3, kPackedTokens);
    } else if (problem.has_cache()) {
      require_axes(argument, 4,
                   operand == &kQ ? kBatchOfTokens
                                  : "4 axes, as in [batch or pages, heads, tokens, features]");
    } else {
      require_rank(argument, 2, "[..., heads, tokens, features]");
    }
  }
  const int query_axis = token_axis(kQ, problem);
  const int key_axis = token_axis(kK, problem);
  problem.query_heads = q.size_from_end(3 - query_axis);
  const auto shared_heads = [&](const Argument& shared, const char* kind) {
    const int64_t heads = shared.size_from_end(3 - key_axis);
    if (problem.query_heads == 0 || (heads > 0 && problem.query_heads % heads == 0)) return heads;
    fail(Fault::invalid_argument, "q has ", problem.query_heads, " heads and ", shared.name(),
         " has ", heads, "; the query heads must be a multiple of the ", kind, " heads");
  };
  problem.key_heads = shared_heads(k, "key");
  problem.value_heads = shared_heads(v, "value");
  problem.queries = q.size_from_end(query_axis);
  problem.key_features = common_size(q, k, 0, "features");
  problem.keys = common_size(k, v, key_axis, "tokens");
  problem.value_features = v.size_from_end(0);
}

int64_t most_heads(const AttentionProblem& problem) {
  return std::max({problem.query_heads, problem.key_heads, problem.value_heads});
}

// Broadcasting and shared heads can make a call far larger than any of its tensors.
void check_call_size(const char* tensors, const Shape& outer, const AttentionProblem& problem) {
  const Shape largest =
      outer.followed_by({std::max(problem.queries, problem.keys), problem.most_features()});
  if (within_extent(largest)) return;
  fail(Fault::invalid_argument, tensors, " together broadcast to ", largest,
       "; expected at most 2^58 elements");
}

void bound_length(const char* name, int64_t& longest, int64_t tokens) {
  require_option(longest >= 0, name, longest, "0 or more");
  longest = longest == 0 ? tokens : std::min(longest, tokens);
}

// Returns how many sequences there are.
int64_t read_packed_sizes(const ValidatedAttention& given, AttentionProblem& problem) {
  const Argument query_offsets = given[kCuSeqlensQ];
  for (const Argument& offsets : {query_offsets, given[kCuSeqlensK]}) {
    if (offsets.present() && (offsets.rank() != 1 || offsets.empty())) {
      fail(Fault::invalid_argument, offsets.name(), " has shape ", offsets.shape(),
           "; expected one axis, with one more entry than there are sequences");
    }
    require_shape(offsets, query_offsets.shape());
  }
  const int64_t sequences = query_offsets.size_from_end(0) - 1;
  const int64_t key_tokens = problem.has_cache() ? 0 : problem.keys;
  bound_length("max_seqlen_q", problem.longest_queries, problem.queries);
  bound_length("max_seqlen_k", problem.longest_keys, key_tokens);

  constexpr int64_t kMaxCount = int64_t{1} << 30;
  const int64_t row = most_heads(problem) * std::max<int64_t>(problem.most_features(), 2);
  for (const auto& [count, what] : {std::pair{sequences, " sequences"},
                                    {std::max(problem.queries, key_tokens), " tokens"},
                                    {row, " elements in a token"}}) {
    if (count > kMaxCount) {
      fail(Fault::unsupported, "there are ", count, what, "; the limit is 2^30");
    }
  }
  return sequences;
}

bool views_first_features(const Argument& v, const Argument& k) {
  if (k.address() != v.address() || k.rank() != v.rank() ||
      v.size_from_end(0) > k.size_from_end(0)) {
    return false;
  }
  for (int axis = 1; axis < k.rank(); ++axis) {
    if (k.size_from_end(axis) != v.size_from_end(axis) ||
        k.stride_from_end(axis) != v.stride_from_end(axis)) {
      return false;
    }
  }
  return v.size_from_end(0) <= 1 || k.stride_from_end(0) == v.stride_from_end(0);
}

bool values_lie_in_keys(const ValidatedAttention& given) {
  const Argument k = given[kK];
  const Argument v = given[kV];
  if (!views_first_features(v, k)) return false;
  const Argument new_v = given[kNewV];
  if (new_v.present() && !views_first_features(new_v, given[kNewK])) return false;
  // A call that only plans may have null data. Its shapes and its append then have to tell.
  return k.address() != 0 || v.size_from_end(0) < k.size_from_end(0) ||
         (given[kNewK].present() && !new_v.present());
}

void read_new_tokens(const ValidatedAttention& given, AttentionProblem& problem) {
  const Argument k = given[kNewK];
  const Argument v = given[kNewV];
  if (k.present() != v.present() && !(k.present() && problem.values_in_keys)) {
    fail(Fault::invalid_argument, k.present() ? "k is given and v" : "v is given and k",
         " is not; expected both or neither, or k alone if v_cache is k_cache[..., :Dv]");
  }
  if (!k.present()) return;
  const int axis = token_axis(kNewK, problem);
  const bool packed = problem.query_layout == QueryLayout::packed;
  for (const auto& [tokens, cache] : {std::pair{k, given[kK]}, {v, given[kV]}}) {
    if (!tokens.present()) continue;
    require_axes(tokens, packed ? 3 : 4, packed ? kPackedTokens : kBatchOfTokens);
    problem.new_keys = common_size(packed ? given[kQ] : k, tokens, axis, "tokens");
    if (const int64_t heads = tokens.size_from_end(3 - axis); heads != cache.size_from_end(2)) {
      fail(Fault::invalid_argument, cache.name(), " has ", cache.size_from_end(2), " heads and ",
           tokens.name(), " has ", heads, "; they must have the same number");
    }
    common_size(cache, tokens, 0, "features");
  }
}

// What the sequences of q and of the tensor that tells their memory apart broadcast to.
int64_t count_sequences(const ValidatedAttention& given, const Argument& owner,
                        AttentionProblem& problem) {
  const bool packed = problem.query_layout == QueryLayout::packed;
  const int64_t owners = owner.size_from_end(owner.rank() - 1);
  const int64_t askers = packed ? read_packed_sizes(given, problem) : given[kQ].size_from_end(3);
  if (askers == 1 && !packed) return owners;
  if (askers == owners || (owners == 1 && !given[kNewK].present())) return askers;
  fail(Fault::invalid_argument, packed ? "cu_seqlens_q" : "q", " has ", askers, " sequences and ",
       owner.name(), " has ", owners, "; they must have the same number");
}

// So far the problem's keys are those of one page.
void read_cache_sizes(const ValidatedAttention& given, AttentionProblem& problem) {
  const Argument table = given[kPageTable];
  require_axes(table, 2, "2 axes, as in [batch, pages]");
  if (problem.query_layout == QueryLayout::dense) {
    require_option(problem.longest_queries == 0, "max_seqlen_q", problem.longest_queries,
                   "it only with cu_seqlens_q");
    problem.longest_queries = problem.queries;
  }
  problem.batch.sizes[0] = count_sequences(given, table.present() ? table : given[kK], problem);
  const int64_t pages =
      common_size(given[kK], given[kV], 3, table.present() ? "pages" : "sequences");
  const int64_t runs = table.size_from_end(0);
  check_call_size("q and the caches", {problem.batch.sizes[0], most_heads(problem), runs}, problem);
  read_new_tokens(given, problem);
  if (table.present() && problem.keys > 0) {
    problem.key_source = KeySource::pages;
    problem.page_size = problem.keys;
    problem.pages = pages;
  }
  problem.keys *= runs;
}

// Of packed sequences, only a cache and an operand without rows have an axis for them.
bool has_batch_axes(const Operand& operand, const AttentionProblem& problem) {
  if (operand.axes[1] == keys) return problem.key_source != KeySource::packed;
  return operand.fit != without_batch &&
         (problem.query_layout == QueryLayout::dense || operand.axes[1] == none);
}

// `shape` is the operand's batch axes. A call whose q, k and v all lack the head axis has none.
void check_shape(const Operand& operand, const Argument& argument, Shape shape, bool has_head_axis,
                 const AttentionProblem& problem) {
  auto axes = operand.axes;
  if (!has_head_axis && operand.fit != without_batch) axes[0] = none;
  if (is_packed(operand, problem)) std::swap(axes[0], axes[1]);
  for (const Operand::Axis axis : axes) {
    if (axis != none) shape.append(size_of(axis, problem));
  }
  if (&operand == &kKeyRanges && argument.size_from_end(0) != 2) {
    fail(Fault::invalid_argument, "key_ranges has shape ", argument.shape(),
         "; expected a last axis of 2, for each query's first key and its end");
  }
  (operand.fit == exact ? require_shape : require_broadcasts_to)(argument, shape);
}

// Adding one number to a whole row changes only its LSE and a sink's share. Without those the terms
// of the bias's gradient cancel, and summing them would leave only their roundings.
bool bias_gradient_vanishes(const AttentionLayouts& layouts) {
  return layouts.grad_bias.present() && layouts.grad_bias.column == 0 && !layouts.sinks.present() &&
         !layouts.grad_lse.present();
}

}  // namespace

void ValidatedAttention::check_tensors() {
  const ValidatedAttention& call = *this;
  const Argument q = call[kQ];
  const Argument k = call[kK];
  const Argument v = call[kV];
  for (const auto& [operand, name, view, access] : given()) {
    if (operand->gradient_of == nullptr) check_type(*operand, {name, view}, q, k, problem_);
  }

  read_sizes(call, problem_);
  problem_.values_in_keys = values_lie_in_keys(call);
  if (problem_.has_cache()) {
    read_cache_sizes(call, problem_);
    batch_ = {problem_.batch.sizes[0]};
  } else {
    batch_ = broadcast_batch({q, k, v});
    check_call_size("q, k and v", batch_.followed_by({most_heads(problem_)}), problem_);
  }
  if (problem_.key_source == KeySource::packed) {
    problem_.packed_sequences = read_packed_sizes(call, problem_);
    batch_ = {problem_.packed_sequences};
  }

  const bool has_head_axis = std::max({q.rank(), k.rank(), v.rank()}) > 2;
  for (const auto& [operand, name, view, access] : given()) {
    const Argument argument(name, view);
    if (operand->gradient_of != nullptr) {
      require_gradient_of(argument, call[*operand->gradient_of]);
    } else if (operand->fit != sets_sizes) {
      check_shape(*operand, argument, has_batch_axes(*operand, problem_) ? batch_ : kNoBatch,
                  has_head_axis, problem_);
    }
  }
  if (problem_.partial_rows && call[kGradWeights].present()) {
    fail(Fault::invalid_argument,
         "partial_rows is set and the gradient of weights is given; expected at most one of them");
  }
}

void ValidatedAttention::lay_out_tensors(std::span<Layout* const> further) {
  std::array<Layout*, CallMemory::kCapacity + 1> layouts;  // v may be left out of memory_
  size_t count = 0;
  for (Layout* const layout : further) layouts[count++] = layout;
  for (const auto& [operand, name, view, access] : given()) {
    const Argument argument(name, view);
    // An empty gradient's strides say nothing of which axes it is summed over.
    if (operand->gradient_of != nullptr && argument.empty()) continue;
    if (operand == &kNewV && problem_.values_in_keys) continue;  // appending k does it
    if (operand != &kV || !problem_.values_in_keys) memory_.add(argument, access);
    const auto inner_axes = static_cast<int>(3 - std::ranges::count(operand->axes, none));
    Layout& layout = problem_.layouts.*operand->layout;
    // In place: copying one that was just filled field by field would stall the processor.
    new (&layout) Layout(
        layout_of(argument, has_batch_axes(*operand, problem_) ? batch_ : kNoBatch, inner_axes));
    if (is_packed(*operand, problem_)) std::swap(layout.head, layout.row);
    layouts[count++] = &layout;
    data_.*operand->data = view->data;
  }
  // Elsewhere a batch stride may lead from page to page, or from one packed sequence to the next.
  if (problem_.key_source == KeySource::dense) {
    problem_.batch = merge_batch_axes(batch_, {layouts.data(), count});
  }
  if (!problem_.partial_rows && bias_gradient_vanishes(problem_.layouts)) {
    std::swap(problem_.layouts.grad_bias, problem_.layouts.zero_grad_bias);
    std::swap(data_.grad_bias, data_.zero_grad_bias);
  }
}

}  // namespace attentile
