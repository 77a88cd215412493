// A product on the CPU. A task packs a block of the right factor, which stays in the second-level
// cache, and passes strips of the left factor over it.
#include "products/cpu/kernels.hpp"

#include "base/cpu/runtime/float_mode.hpp"
#include "base/cpu/simd/product.hpp"
#include "base/small_scale.hpp"
#include "products/cpu/packing.hpp"
#include "products/cpu/wide_sums.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

using namespace products_kernels;
using products::kPieceTerms;
using products::kStripRows;
using products::Triangle;

// A finish for sums that are complete, which go from the registers straight to the result.
template <typename Real, typename Stored>
struct StoreScaled {
  Stored* data;
  int64_t pitch;
  Real scale;

  ATTENTILE_INLINE void operator()(int64_t row, int vector, Vector<Real> sum) const {
    constexpr int64_t kAhead = 4 * kCacheLineBytes / sizeof(Stored);
    Stored* const target = data + row * pitch + vector * kLanes<Real>;
    prefetch<1>(target + kAhead);
    if constexpr (std::is_same_v<Stored, Real>) {
      store(target, sum * scale);
    } else {
      store_bfloat16(target, sum * scale);
    }
  }
};

// One call for all panels: passing each its arguments through memory would wait for the stores.
template <typename Real, typename Right, typename Stored>
[[gnu::noinline]] void store_product(LeftFactor<Real> left, Right right, int64_t rows,
                                     int64_t depth, int64_t columns,
                                     StoreScaled<Real, Stored> finish) {
  constexpr int64_t kPanel = kProductVectors * kLanes<Real>;
  for (int64_t column = 0; column < columns; column += kPanel, finish.data += kPanel) {
    multiply_rows_from<kProductRows, kProductVectors, Gaps::none>(left, right.from_column(column),
                                                                  0, rows, depth, finish);
  }
}

// With kPairs, the packed factors hold two terms in each element.
template <typename Real, bool kPairs>
class Task {
 public:
  Task(const ProductCall& call, int64_t worker, int64_t index)
      : product_(call.product), blocking_(call.blocking), data_(call.data) {
    piece_ =
        static_cast<Real*>(static_cast<void*>(call.workspace)) + worker * blocking_.scratch_size;
    right_ = piece_ + blocking_.right_offset;
    sums_ = piece_ + blocking_.sums_offset;

    const int64_t row_tasks = ceil_div(product_.rows, blocking_.rows);
    const int64_t column_tasks = ceil_div(product_.columns, blocking_.columns);
    const int64_t first_column = index % column_tasks * blocking_.columns;
    const int64_t rank = index / column_tasks % row_tasks;  // the longest rows go first
    const bool upper = product_.triangle == Triangle::left_upper;
    const int64_t first_row = (upper ? rank : row_tasks - 1 - rank) * blocking_.rows;
    rows_ = {first_row, smaller(first_row + blocking_.rows, product_.rows)};
    columns_ = {first_column, smaller(first_column + blocking_.columns, product_.columns)};
    item_ = product_.items.offsets(index / column_tasks / row_tasks);
    result_ = matrix(data_.result, item_.result, product_.layouts.result);
    stores_directly_ =
        size_of(product_.type) == sizeof(Direct) && result_.layout.inner == 1 &&
        blocking_.one_pass && product_.terms > 0 && product_.terms <= kPieceTerms &&
        product_.layouts.preimage.map == FeatureMap::none && product_.second_scale == 1 &&
        (product_.triangle == Triangle::none || product_.triangle == Triangle::result_lower);
  }

  static int64_t count(const ProductCall& call) {
    return call.product.items.count * ceil_div(call.product.rows, call.blocking.rows) *
           ceil_div(call.product.columns, call.blocking.columns);
  }

  void run() {
    const OverflowWatch overflow;
    sum_and_write();
    // Sums of float16 terms cannot overflow, though their results can.
    if (sizeof(Real) == 4 && product_.type != ElementType::float16 && overflow.noticed())
        [[unlikely]] {
      WideSums(product_, data_, item_).replace_non_finite(rows_, columns_);
    }
  }

 private:
  using Direct = std::conditional_t<kPairs, BFloat16, Real>;  // what StoreScaled can write
  static constexpr int64_t kPanel = kProductVectors * kLanes<Real>;
  static constexpr int64_t kPacked = kPairs ? 2 : 1;

  void sum_and_write() {
    const Span terms = terms_of(rows_);
    if (blocking_.one_pass) {
      load_factors(0, terms);
      for_each_strip([&](Span strip) {
        clear_sums(strip);
        add_strip(strip, terms);
        write(strip);
      });
      return;
    }
    for_each_strip([&](Span strip) { clear_sums(strip); });
    if (blocking_.compensated) fill_zeros(sums_ + blocking_.sums_size, blocking_.sums_size);
    for (int64_t summand = 0; summand < product_.summands.count; ++summand) {
      for_each_block(terms, blocking_.terms, [&](Span block) {
        load_factors(summand, block);
        for_each_strip([&](Span strip) { add_strip(strip, block); });
      });
    }
    for_each_strip([&](Span strip) { write(strip); });
  }

  // No pair is cut in two, but for a last term that has no partner.
  Span terms_of(Span rows) const {
    const Span seen = product_.terms_of(rows.begin, rows.end);
    if (seen.empty()) return {};
    return {seen.begin / kPacked * kPacked, smaller(round_up(seen.end, kPacked), product_.terms)};
  }

  // Cuts at the multiples of `size`, so that the bits of a sum do not depend on the tasks.
  static void for_each_block(Span span, int64_t size, const auto& visit) {
    for (int64_t first = span.begin; first < span.end;) {
      const int64_t end = smaller((first / size + 1) * size, span.end);
      visit(Span{first, end});
      first = end;
    }
  }

  void for_each_strip(const auto& visit) const {
    for (int64_t row = rows_.begin; row < rows_.end; row += kStripRows) visit(strip_from(row));
  }

  Span strip_from(int64_t row) const { return {row, smaller(row + kStripRows, rows_.end)}; }

  Matrix matrix(std::byte* data, int64_t offset, const products::MatrixLayout& layout) const {
    return {data + offset * size_of(product_.type), product_.type, layout};
  }

  // How many of the task's columns are computed in any row before `end_row`.
  int64_t live_columns(int64_t end_row) const {
    return clamped<int64_t>(product_.columns_of(end_row) - columns_.begin, 0, columns_.size());
  }

  // How many of them skip the scratch memory: the whole panels that every row of a strip has.
  int64_t direct_columns(Span strip) const {
    return stores_directly_ ? live_columns(strip.begin + 1) / kPanel * kPanel : 0;
  }

  Real* sums_of(Span strip, int64_t row) const {
    return sums_ + (row - (blocking_.one_pass ? strip.begin : rows_.begin)) * blocking_.pitch;
  }

  void clear_sums(Span strip) const {
    const int64_t first = direct_columns(strip);
    const int64_t end = round_up(live_columns(strip.end), kLanes<Real>);
    for (int64_t row = strip.begin; row < strip.end; ++row) {
      fill_zeros(sums_of(strip, row) + first, end - first);
    }
  }

  void load_factors(int64_t summand, Span terms) {
    if (terms.empty()) return;
    const products::Operands<int64_t> offsets = product_.summands.offsets(summand);
    left_ = matrix(data_.left, item_.left + offsets.left, product_.layouts.left);
    first_packed_term_ = terms.begin;
    const int64_t columns = live_columns(rows_.end);
    pack_right(matrix(data_.right, item_.right + offsets.right, product_.layouts.right),
               {columns_.begin, columns_.begin + columns}, terms, right_, blocking_.pitch);
    if constexpr (kPairs) pair_across(right_, terms.size(), columns, blocking_.pitch);
    doubtful_ = product_.cuts_terms() && !hidden_terms_are_finite(rows_, terms);
  }

  bool crosses_diagonal(Span strip, Span terms) const {
    const Span of_first = product_.terms_of(strip.begin, strip.begin + 1);
    const Span of_last = product_.terms_of(strip.end - 1, strip.end);
    return !of_first.intersect(of_last).covers(terms.begin, terms.size());
  }

  // Whether a piece needs no copy. One that serves many columns is copied all the same, as its
  // rows may compete for one set of the cache.
  bool usable_in_place(Span strip, Span terms) const {
    const products::MatrixLayout& layout = left_.layout;
    return size_of(product_.type) == sizeof(Direct) && layout.vectors && !layout.transposed &&
           layout.map == FeatureMap::none && terms.size() % kPacked == 0 &&
           columns_.size() <= 128 && !crosses_diagonal(strip, terms);
  }

  // A piece keeps the order that it has in memory.
  LeftFactor<Real> pack_left(Span strip, Span terms) const {
    const products::MatrixLayout& layout = left_.layout;
    if (usable_in_place(strip, terms)) {
      return {left_.along(strip.begin, terms.begin).template as<Real>(), layout.outer / kPacked, 1};
    }
    LeftFactor<Real> piece{piece_, kPieceTerms + kLanes<Real>, 1};
    if (layout.transposed) {
      piece = {piece_, 1, kStripRows};
      pack_runs(left_.down(strip.begin, terms.begin), layout.inner, terms.size(), strip.size(),
                layout.map, piece_, piece.depth_step);
    } else {
      pack_runs(left_.along(strip.begin, terms.begin), layout.outer, strip.size(), terms.size(),
                layout.map, piece_, piece.row_step);
    }
    if (crosses_diagonal(strip, terms)) clear_hidden(piece, strip, terms);
    if constexpr (kPairs) {
      layout.transposed ? pair_across(piece_, terms.size(), strip.size(), piece.depth_step)
                        : pair_along(piece_, strip.size(), terms.size(), piece.row_step);
    }
    return piece;
  }

  // Only near the diagonal: rows that are multiplied together take the terms that any of them sees.
  void clear_hidden(LeftFactor<Real> piece, Span strip, Span terms) const {
    for (int64_t row = strip.begin; row < strip.end; ++row) {
      const Span seen = product_.terms_of(row, row + 1);
      for (const Span hidden :
           {Span{seen.begin - kProductRows, seen.begin}, Span{seen.end, seen.end + kProductRows}}) {
        const Span cleared = hidden.intersect(terms);
        for (int64_t term = cleared.begin; term < cleared.end; ++term) {
          piece_[(row - strip.begin) * piece.row_step + (term - terms.begin) * piece.depth_step] =
              0;
        }
      }
    }
  }

  // The piece that follows this one, in the strip or in the next.
  Prefetcher next_piece(Span strip, int64_t end_term, Span block) const {
    Span terms = Span{end_term, block.end}.intersect(terms_of(strip));
    if (terms.empty()) {
      strip = strip_from(strip.end);
      terms = block.intersect(terms_of(strip));
    }
    return {left_, strip, terms.intersect({0, (terms.begin / kPieceTerms + 1) * kPieceTerms})};
  }

  void add_strip(Span strip, Span block) const {
    if (live_columns(strip.end) == 0) return;
    const Span seen = block.intersect(terms_of(strip));
    for_each_block(seen, kPieceTerms, [&](Span terms) {
      const LeftFactor<Real> piece = pack_left(strip, terms);
      Prefetcher next = next_piece(strip, terms.end, block);
      for (int64_t row = strip.begin; row < strip.end; row += kProductRows) {
        const Span rows{row, smaller(row + kProductRows, strip.end)};
        if (blocking_.one_pass && !stores_directly_ && terms.end == seen.end) {
          Prefetcher(result_, rows, {columns_.begin, columns_.begin + live_columns(rows.end)})
              .finish();
        }
        const Span used = terms.intersect(terms_of(rows));
        if (used.empty()) continue;
        LeftFactor<Real> left = piece;
        left.data += (row - strip.begin) * piece.row_step +
                     (used.begin - terms.begin) / kPacked * piece.depth_step;
        if (doubtful_ && !hidden_terms_are_finite(rows, used)) [[unlikely]] {
          add_rows_apart(left, strip, rows, used, next);
        } else {
          add_rows(left, strip, rows, used, next);
        }
      }
      next.finish();
    });
  }

  Real* packed_right(int64_t term) const {
    return right_ + (term - first_packed_term_) / kPacked * blocking_.pitch;
  }

  // Of the right factor, at those of `terms` that not all of the rows see.
  bool hidden_terms_are_finite(Span rows, Span terms) const {
    const Span first = product_.terms_of(rows.begin, rows.begin + 1);
    const Span last = product_.terms_of(rows.end - 1, rows.end);
    const Span hidden = terms.intersect(product_.triangle == Triangle::left_lower
                                            ? Span{first.end / kPacked * kPacked, terms.end}
                                            : Span{terms.begin, last.begin});
    if (hidden.empty()) return true;
    const Real* const values = packed_right(hidden.begin);
    const int64_t count = ceil_div(hidden.size(), kPacked);
    if constexpr (kPairs) {
      return all_pairs_finite(values, count, columns_.size(), blocking_.pitch);
    }
    return all_finite(values, count, columns_.size(), blocking_.pitch);
  }

  // Gives each row only its own terms, since a zero in the left factor would not hide the others.
  [[gnu::noinline]] void add_rows_apart(LeftFactor<Real> left, Span strip, Span rows, Span terms,
                                        Prefetcher& next) const {
    for (int64_t row = rows.begin; row < rows.end; ++row, left.data += left.row_step) {
      const Span seen = terms.intersect(product_.terms_of(row, row + 1));
      if (seen.empty()) continue;
      const auto from = [&](int64_t term) {
        return left.data + (term - terms.begin) / kPacked * left.depth_step;
      };
      const Span whole{round_up(seen.begin, kPacked), seen.end / kPacked * kPacked};
      if (!whole.empty()) {
        add_rows({from(whole.begin), 0, left.depth_step}, strip, {row, row + 1}, whole, next);
      }
      if constexpr (kPairs) {
        const auto add_half = [&](int64_t term) {
          add_half_of_pair(*from(term), packed_right(term), term % 2, columns_.size(),
                           sums_of(strip, row));
        };
        if (seen.begin < whole.begin) add_half(seen.begin);
        if (whole.end < seen.end) add_half(whole.end);
      }
    }
  }

  ATTENTILE_INLINE void add_rows(LeftFactor<Real> left, Span strip, Span rows, Span terms,
                                 Prefetcher& next) const {
    const PackedRight<Real, kPairs> right{packed_right(terms.begin), blocking_.pitch, &next};
    const int64_t depth = ceil_div(terms.size(), kPacked);
    const int64_t direct = direct_columns(strip);
    if (direct > 0) {
      const Run target = result_.along(rows.begin, columns_.begin);
      store_product(left, right, rows.size(), depth, direct,
                    StoreScaled<Real, Direct>{target.as<Direct>(), result_.layout.outer,
                                              static_cast<Real>(product_.scale)});
    }
    const AddTo<Real> sums{sums_of(strip, rows.begin) + direct, blocking_.pitch,
                           blocking_.compensated ? blocking_.sums_size : 0};
    add_product<Gaps::none>(left, right.from_column(direct), rows.size(), depth,
                            live_columns(rows.end) - direct, sums);
  }

  // Flattened for the same reason as store_product.
  [[gnu::flatten]] void write(Span strip) const {
    const FeatureMap map = product_.layouts.preimage.map;
    Real* const spare = right_ + blocking_.terms * blocking_.pitch;
    const int64_t direct = direct_columns(strip);
    for (int64_t i = 0; product_.fills && i < columns_.size(); i += kLanes<Real>) {
      store(spare + i, splat(static_cast<Real>(product_.fill)));
    }
    for (int64_t row = strip.begin; row < strip.end; ++row) {
      Real* const sums = sums_of(strip, row);
      const int64_t live = live_columns(row + 1);
      if (map != FeatureMap::none) {
        const Matrix preimage = matrix(data_.preimage, item_.preimage, product_.layouts.preimage);
        read_run(preimage.along(row, columns_.begin), live, spare);
        apply_slope(map, spare, sums, live);
      }
      if (product_.second_scale != 1) scale_row(sums, live, product_.second_scale);
      const Run target = result_.along(row, columns_.begin);
      write_run(sums + direct, live - direct, static_cast<Real>(product_.scale),
                target.from(direct));
      if (product_.fills) write_run(spare, columns_.size() - live, Real{1}, target.from(live));
    }
  }

  const products::Product& product_;
  const products::CpuBlocking& blocking_;
  const products::ProductData& data_;
  Real* piece_;
  Real* right_;
  Real* sums_;
  Span rows_;
  Span columns_;
  products::Operands<int64_t> item_;
  Matrix result_;
  bool stores_directly_;
  Matrix left_{};
  int64_t first_packed_term_ = 0;
  bool doubtful_ = false;  // whether some rows may lack a packed term that is not finite
};

template <typename Real, bool kPairs = false>
void run_as(const ProductCall& call) {
  using Each = Task<Real, kPairs>;
  for_each_item(call.threads, call.blocking.workers, Each::count(call),
                [&](int64_t worker, int64_t index) { Each(call, worker, index).run(); });
}

bool takes_pairs([[maybe_unused]] const products::Product& product) {
#if defined(__x86_64__)
  // Pairs raise no flag when they overflow, and a small scale may bring such a sum back into range.
  if (needs_overflow_redo(product.type, product.scale * product.second_scale)) return false;
  // The values of elu + 1 are no bfloat16 numbers.
  return product.type == ElementType::bfloat16 &&
         product.layouts.left.map != FeatureMap::elu_plus_one &&
         product.layouts.right.map != FeatureMap::elu_plus_one &&
         __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace

void run_product(const ProductCall& call) {
  if (call.product.type == ElementType::float64) return run_as<double>(call);
  if (takes_pairs(call.product)) return run_as<float, kMayHavePairs>(call);
  run_as<float>(call);
}

}  // namespace attentile::cpu::ATTENTILE_ISA
