#include "attention/gpu/cache_prologue.hpp"
#include "attention/packed/bind.hpp"

namespace attentile::cuda::cache {
namespace {

// Whether every row starts at a multiple of `width` elements, and has whole runs of so many.
bool has_units_of(int64_t width, const Layout& layout, int64_t features) {
  return layout.column == 1 && layout.alignment >= width * size_of(layout.type) &&
         (layout.batch[0] | layout.head | layout.row | features) % width == 0;
}

Append append_of(const Operand& tokens, const Operand& cache, CacheScale scale,
                 const AttentionProblem& problem, const AttentionData& data) {
  const Layout& from = problem.layouts.*tokens.layout;
  const Layout& to = problem.layouts.*cache.layout;
  const MatrixShape shape = shape_of(tokens, problem);
  const int64_t width = problem.type() == ElementType::float32 ? 4 : 8;  // of a vector
  return {from,
          data.*tokens.data,
          to,
          data.*cache.data,
          scale,
          static_cast<int>(shape.heads),
          static_cast<int>(shape.columns),
          has_units_of(width, from, shape.columns) && has_units_of(width, to, shape.columns)};
}

}  // namespace

void launch_prologue(const AttentionProblem& problem, const CachePrologue& plan,
                     const prefill::Listing& listing, const AttentionData& data,
                     std::byte* workspace, void* stream) {
  using namespace operand;
  if (problem.new_keys == 0 && !plan.copies_any() && !listing.present()) return;
  const bool packed = problem.query_layout == QueryLayout::packed;
  const int64_t items = problem.batch.count();
  const CacheScales scales = cache_scales(problem, data);
  const auto copy_at = [&](std::optional<int64_t> offset) {
    return offset ? reinterpret_cast<int32_t*>(workspace + *offset) : nullptr;
  };
  const PrologueParameters parameters{
      .index = cache_index<GivenCacheIndex>(problem, data),
      .items = items,
      .appends = {append_of(kNewK, kK, scales.k, problem, data),
                  append_of(kNewV, kV, scales.v, problem, data)},
      .tensors = problem.layouts.new_v.present() ? 2 : 1,
      // No sequence has room for more than the capacity, which also keeps the product in range.
      .tokens = packed ? problem.new_keys
                       : (problem.new_keys > problem.keys ? 0 : items * problem.new_keys),
      .spare = packed ? spare_rows_of(problem, data) : varlen::SpareRows{},
      .cu_seqlens = copy_at(plan.cu_seqlens),
      .lengths = copy_at(plan.lengths),
      .page_table = copy_at(plan.page_table),
      .table_width = table_width(problem),
      .listing = listing};
  launch_prologue(parameters, stream);
}

}  // namespace attentile::cuda::cache
