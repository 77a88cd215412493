#include "attention/sparse/validate.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile {
namespace {

constexpr StructFormat kListsFormat = {.name = "lists",
                                       .least_bytes = offsetof(attentile_key_lists, block_queries),
                                       .tensors_begin = offsetof(attentile_key_lists, indices),
                                       .tensors_end = offsetof(attentile_key_lists, block_queries)};

// A block that reaches past the last token might as well end there.
int64_t block_size(const char* name, int64_t given, int64_t tokens) {
  require_option(given >= 0, name, given, "1 or more");
  return std::max<int64_t>(std::min(given, tokens), 1);
}

void check_shape(const Argument& indices, const Shape& batch, const AttentionProblem& dense,
                 const ListShape& lists) {
  const int64_t query_blocks = ceil_div(dense.queries, lists.block_queries);
  require_rank(indices, 2, "[..., heads, blocks of queries, entries]");
  if (indices.size_from_end(1) != query_blocks) {
    fail(Fault::invalid_argument, "indices has shape ", indices.shape(), "; expected [..., ",
         query_blocks, ", entries], with one list for each block of ", lists.block_queries,
         " of the ", dense.queries, " queries");
  }
  // This is how sparse.select's [batch, L, top_k] looks if the caller forgets to add an axis.
  if (indices.rank() < batch.rank() + 3 && lists.heads > 1 && lists.heads == batch.from_end(0)) {
    fail(Fault::invalid_argument, "indices has shape ", indices.shape(), ", whose ", lists.heads,
         " could count heads or batch items; expected an axis for each, of size 1 if they share");
  }
  if (dense.query_heads > 0 && (lists.heads == 0 || dense.query_heads % lists.heads != 0)) {
    fail(Fault::invalid_argument, "q has ", dense.query_heads, " heads and indices has ",
         lists.heads, "; the query heads must be a multiple of the heads of the lists");
  }
  require_broadcasts_to(indices, batch.followed_by({lists.heads, query_blocks, lists.entries}));
  const Shape listed = batch.followed_by({dense.query_heads, dense.queries, lists.entries});
  if (!within_extent(listed) || !within_extent({lists.entries, lists.block_keys})) {
    fail(Fault::invalid_argument, "indices has ", lists.entries,
         " entries in each list; expected at most 2^58 for all queries together");
  }
}

}  // namespace

void ValidatedSparseAttention::refuse_dense_options(const attentile_attention_args* args) const {
  const attentile_attention_args& whole = whole_args(args);
  using namespace operand;
  const auto given = [&](const Operand& tensor) { return (*this)[tensor].present(); };
  const std::pair<const char*, bool> options[] = {
      {"a window", whole.has_window_left != 0 || whole.has_window_right != 0},
      {"bias", given(kBias)},
      {"alibi_slopes", given(kSlopes)},
      {"dropout_p", problem_.dropout_p > 0},
      {"weights", given(kWeights) || given(kGradWeights)},
      {"batch_invariant", problem_.batch_invariant},
      {"partial_rows", problem_.partial_rows}};
  for (const auto& [name, is_given] : options) {
    if (is_given) fail(Fault::invalid_argument, name, " is given; sparse attention takes none");
  }
}

void ValidatedSparseAttention::read_lists(const attentile_key_lists* given) {
  const attentile_key_lists args = read_sized_struct(given, kListsFormat);
  const Argument indices("indices", &args.indices);
  require_present(indices);
  check_view(indices);
  require_device_of(indices, (*this)[operand::kQ]);
  require_type(indices, {ElementType::int32, ElementType::int64});

  ListShape& lists = sparse_problem_.lists;
  lists.heads = indices.size_from_end(2);
  lists.entries = indices.size_from_end(0);
  lists.block_queries = block_size("block_queries", args.block_queries, problem_.queries);
  lists.block_keys = block_size("block_keys", args.block_keys, problem_.keys);
  check_shape(indices, batch(), problem_, lists);

  lists.indices = layout_of(indices, batch(), 3);
  lay_out_tensors(std::array{&lists.indices});
  indices_ = memory_.add(indices, Access::read);
  sparse_problem_.dense = problem_;
  sparse_data_ = {data_, args.indices.data};
}

}  // namespace attentile
