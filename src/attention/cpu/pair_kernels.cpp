// Packing and multiplying pairs of bfloat16. See pairs.hpp.
#if defined(__AVX512F__) && (!defined(ATTENTILE_VECTOR_BYTES) || ATTENTILE_VECTOR_BYTES == 64)
#include <cstdint>

#include "attention/cpu/pair_packing.hpp"
#include "attention/cpu/pairs.hpp"
#include "base/cpu/simd/pair_product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

constexpr int64_t kPanel = kPanelRows<float>;

template <int kVectors, typename Finish>
[[gnu::noinline]] void multiply(PairProduct product, PairMatrix left, PairMatrix right,
                                int64_t rows, int64_t depth, Finish finish) {
  product == PairProduct::amx
      ? multiply_pairs_in_tiles<kVectors>(left, right, rows, depth, finish)
      : multiply_pairs_in_vectors<kVectors>(left, right, rows, depth, finish);
}

// [rows, depth] x [depth, one or two vectors]
template <typename Finish>
ATTENTILE_INLINE void multiply(PairProduct product, PairMatrix left, PairMatrix right, int64_t rows,
                               int64_t depth, int64_t vectors, const Finish& finish) {
  vectors > 1 ? multiply<2>(product, left, right, rows, depth, finish)
              : multiply<1>(product, left, right, rows, depth, finish);
}

// The pairs that hold some terms, in whole steps of the product.
Span pairs_of(PairProduct product, Span terms) {
  if (product == PairProduct::amx) {
    return {terms.begin / kTerms * amx::kSide, ceil_div(terms.end, kTerms) * amx::kSide};
  }
  return {terms.begin / 2, ceil_div<int64_t>(terms.end, 2)};
}

void list_rows(const Block& block, const TensorRows& tensor, int64_t features, float factor,
               Span rows, SourceRows& source) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    source.rows[row - rows.begin] = block.row_of(tensor, row).as<BFloat16>();
    source.aheads[row - rows.begin] = kRowsAhead * tensor.layout().row;
  }
  source.present = {0, rows.size()};
  source.features = features;
  source.stride = tensor.layout().column;
  source.exponent = __builtin_ilogbf(factor);
}

// In float64, which holds every product.
double exact_dot(const SourceRows& left, int64_t left_row, const SourceRows& right,
                 int64_t right_row) {
  using Wide = LanesOf<double, float>;
  Wide sums{};
  for (int64_t first = 0; first < left.features; first += kLanes<float>) {
    sums += __builtin_convertvector(widened_at(left, left_row, first), Wide) *
            __builtin_convertvector(widened_at(right, right_row, first), Wide);
  }
  double sum = 0;
  for (int64_t lane = 0; lane < kLanes<float>; ++lane) sum += sums[lane];
  return sum;
}

// Rounds a strip's weights to [pair of keys][row of the panel]. `pairs` are counted from the key
// `origin`. With kErrors, returns the sums of the rounding errors.
template <bool kErrors>
Vector<float> round_weights(Strip<float> weights, int64_t origin, Span pairs, Pair* target) {
  Vector<float> errors{};
  const auto round = [&](int64_t pair, const auto& weights_of) {
    const Vector<float> first = weights_of(origin + 2 * pair);
    const Vector<float> second = weights_of(origin + 2 * pair + 1);
    const PairVector rounded = interleave_halves(round_to_pairs(first, second));
    store(target + (pair - pairs.begin) * kPanel, rounded);
    if constexpr (kErrors) {
      errors += (reinterpret<Vector<float>>(rounded << 16) - first) +
                (reinterpret<Vector<float>>(rounded & 0xffff0000U) - second);
    }
  };
  const auto inside = [=](int64_t key) { return load(weights.at(key)); };
  const auto anywhere = [=](int64_t key) {
    return weights.keys.covers(key, 1) ? inside(key) : Vector<float>{};
  };
  int64_t pair = pairs.begin;
  for (; origin + 2 * pair < weights.keys.begin; ++pair) round(pair, anywhere);
  for (; origin + 2 * pair + 2 <= weights.keys.end; ++pair) round(pair, inside);
  for (; pair < pairs.end; ++pair) round(pair, anywhere);
  return errors;
}

}  // namespace

void AmxScope::configure() { amx::configure(); }
void AmxScope::release() { amx::release(); }

void PairTile::use(PairProduct product, Pair* along, Pair* across, int64_t pitch) {
  product_ = product;
  along_.data = along;
  across_.data = across;
  along_.pitch = across_.pitch = pitch;
}

// A key's partner in a pair is fixed by its index, so a row's result does not depend on its block.
void PairTile::read(const TileReader<float>& reader, Span keys) {
  origin_ = start_of_tile(keys.begin, reader.first_key());
  source_.present = {keys.begin - origin_, keys.end - origin_};
  source_.features = reader.features();
  source_.exponent = 0;
  source_.stride = reader.layout().column;
  const BFloat16** const rows = source_.rows + source_.present.begin;
  int64_t* const aheads = source_.aheads + source_.present.begin;
  if (reader.layout().type == ElementType::float8) {
    widen_float8_rows(reader, keys, rows);
    source_.stride = 1;
    fill_zeros(aheads, keys.size());
  } else {
    reader.locate(keys, rows, aheads);
  }
  pack();
}

void PairTile::read(const Block& block, const TensorRows& tensor, int64_t features, Span rows) {
  origin_ = 0;
  list_rows(block, tensor, features, 1, rows, source_);
  pack();
}

void PairTile::pack() {
  if (along_.data != nullptr) pack_along(source_, along_);
  if (across_.data == nullptr) return;
  const Span pairs = pairs_of(product_, source_.present);
  pack_across(source_, pairs, across_);
  if (product_ == PairProduct::amx) transpose_squares(across_, pairs, source_.features);
}

float PairTile::largest_size() const {
  const Span keys = source_.present;
  const PairVector ones = PairVector{} + 0x3f803f80U;
  float sizes[kCpuTileKeys];
  for (int64_t first = 0; first < keys.size(); first += kLanes<float>) {
    Vector<float> sums[kLanes<float>] = {};
    for (int64_t pair = 0; 2 * pair < source_.features; pair += kLanes<float>) {
      ATTENTILE_UNROLL
      for (int lane = 0; lane < kLanes<float>; ++lane) {
        const int64_t key = smaller(keys.begin + first + lane, keys.end - 1);
        const PairVector terms = load(along_.data + key * along_.pitch + pair);
        sums[lane] = add_pairs(terms & 0x7fff7fffU, ones, sums[lane]);
      }
    }
    store(sizes + first, sum_each<float>(sums));
  }
  const float denormals = static_cast<float>(source_.features) * __FLT_MIN__;
  return largest_of(sizes, keys.size()) + denormals;
}

void PairTile::add_weighted(Strip<float> weights, int64_t strips, const Vector<float>* shrinks,
                            float* sums, float* roundings) const {
  const Span pairs = pairs_of(product_, {weights.keys.begin - origin_, weights.keys.end - origin_});
  alignas(kCacheLineBytes) Pair rounded[kCpuTileKeys / 2 * kPanel];
  for (int vector = 0; vector < strips; ++vector) {
    const Strip<float> strip = weights.beside(vector);
    Pair* const target = rounded + vector * kLanes<float>;
    if (roundings == nullptr) {
      round_weights<false>(strip, origin_, pairs, target);
    } else {
      AddTo<float>{roundings, 0}(0, vector, round_weights<true>(strip, origin_, pairs, target));
    }
  }
  const Vector<float> first = shrinks == nullptr ? splat(1.0F) : shrinks[0];
  const Vector<float> second = shrinks == nullptr ? splat(1.0F) : shrinks[1];
  multiply(product_, {across_.data + pairs.begin * across_.pitch, 1, across_.pitch},
           {rounded, kPanel}, source_.features, pairs.size(), strips,
           [=](int64_t feature, int vector, Vector<float> sum) {
             float* const target = sums + feature * kPanel + vector * kLanes<float>;
             store(target, multiply_add(load(target), vector == 0 ? first : second, sum));
           });
  if (across_.any_irregular) add_irregular(weights, strips, sums);
}

void PairTile::add_irregular(Strip<float> weights, int64_t strips, float* sums) const {
  for (int64_t key = weights.keys.begin; key < weights.keys.end; ++key) {
    if (!across_.irregular[key - origin_]) continue;
    for (int64_t first = 0; first < source_.features; first += kLanes<float>) {
      const Vector<float> values = irregular_at(source_, key - origin_, first);
      for (int64_t lane = 0; lane < kLanes<float>; ++lane) {
        if (values[lane] == 0) continue;
        for (int64_t row = 0; row < strips * kLanes<float>; row += kLanes<float>) {
          float* const target = sums + (first + lane) * kPanel + row;
          store(target, add_term<Gaps::right>(splat(values[lane]), load(weights.at(key) + row),
                                              load(target)));
        }
      }
    }
  }
}

void PairPanels::read(const Block& block, const TensorRows& tensor, int64_t features, float factor,
                      Pair* buffer) {
  list_rows(block, tensor, features, factor, {0, block.rows()}, source_);
  panels_.data = buffer;
  pack_panels(source_, panels_);
}

void PairPanels::dot(const PairTile& tile, float factor, Strip<float> target,
                     int64_t strips) const {
  const PackedPairs& keys = tile.along_;
  PairMatrix left{keys.data + (target.keys.begin - tile.origin_) * keys.pitch, keys.pitch};
  const PairMatrix right{strip_of(panels_, target.first_row), kPanel};
  const int64_t depth = pairs_of(tile.product_, {0, source_.features}).end;
  int64_t done = 0;
  if (tile.product_ == PairProduct::amx && strips == 2 && depth <= 2 * amx::kSide) {
    done = target.keys.size() / amx::kSide * amx::kSide;
    multiply_shallow_pairs_in_tiles(left, right, done, depth, target.data, target.pitch);
    for (int64_t key = 0; factor != 1 && key < done; ++key) {
      scale_row(target.data + key * target.pitch, kPanel, factor);
    }
    left.data += done * left.row_step;
  }
  multiply(tile.product_, left, right, target.keys.size() - done, depth, strips,
           [data = target.data + done * target.pitch, pitch = target.pitch, factor](
               int64_t key, int vector, Vector<float> sum) {
             store(data + key * pitch + vector * kLanes<float>, sum * factor);
           });
  if (keys.any_irregular || panels_.any_irregular) redo_irregular(tile, factor, target, strips);
}

void PairPanels::redo_irregular(const PairTile& tile, float factor, Strip<float> target,
                                int64_t strips) const {
  const double scale = __builtin_ldexp(factor, source_.exponent);
  const Span rows =
      source_.present.intersect({target.first_row, target.first_row + strips * kLanes<float>});
  for (int64_t key = target.keys.begin; key < target.keys.end; ++key) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (!tile.along_.has_irregular(key - tile.origin_) && !panels_.has_irregular(row)) continue;
      target.at(key)[row - rows.begin] =
          static_cast<float>(exact_dot(tile.source_, key - tile.origin_, source_, row) * scale);
    }
  }
}

void PairRows::read(const Block& block, const TensorRows& tensor, int64_t features, float factor,
                    Pair* buffer, int64_t pitch, Pair* factors) {
  product_ = block.call().plan.pairs;
  factors_ = factors;
  list_rows(block, tensor, features, factor, {0, block.rows()}, source_);
  across_.data = buffer;
  across_.pitch = pitch;
  pack_across(source_, pairs_of(product_, source_.present), across_);
}

Pair* PairRows::factors_at(int64_t key, int64_t row) const {
  return factors_ + key % kCpuTileKeys * kCpuKeptPitch + row / 2;
}

void PairRows::keep(Strip<float> factors, AddToRows<float> sums) const {
  // The rows that pad a panel may hold anything.
  const __mmask32 real = first_terms(source_.present.end - factors.first_row);
  Pair* target = factors_at(factors.keys.begin, factors.first_row);
  for (int64_t key = factors.keys.begin; key < factors.keys.end; ++key, target += kCpuKeptPitch) {
    const PairVector rounded =
        round_to_pairs(load(factors.at(key)), load(factors.at(key) + kLanes<float>));
    store(target,
          reinterpret<PairVector>(_mm512_maskz_mov_epi16(real, reinterpret<__m512i>(rounded))));
  }
  if (across_.any_irregular) add_irregular(factors, sums);
}

void PairRows::keep_zeros(int64_t first_row, Span keys) const {
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    store(factors_at(key, first_row), PairVector{});
  }
}

void PairRows::add_irregular(Strip<float> factors, AddToRows<float> sums) const {
  const Span rows = source_.present.intersect({factors.first_row, factors.first_row + kPanel});
  const float scale = __builtin_ldexpf(1, source_.exponent);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (!across_.irregular[row]) continue;
    for (int64_t first = 0; first < source_.features; first += kLanes<float>) {
      const Vector<float> values = irregular_at(source_, row, first);
      // Even a product with 1 would flush a denormal.
      const Vector<float> scaled = source_.exponent == 0 ? values : values * scale;
      for (int64_t key = factors.keys.begin; key < factors.keys.end; ++key) {
        float* const target = sums.row(key - factors.keys.begin).data + first;
        const Vector<float> factor = splat(factors.at(key)[row - rows.begin]);
        const Vector<float> sum = add_term<Gaps::left>(factor, scaled, load(target));
        store(target, values == 0 ? load(target) : sum);
      }
    }
  }
}

void PairRows::combine_into(AddToRows<float> sums, Span keys, Span rows) const {
  const Span pairs = pairs_of(product_, rows);
  const PairMatrix left{factors_at(keys.begin, rows.begin), kCpuKeptPitch};
  for (int64_t first = 0; first < source_.features; first += 2 * kLanes<float>) {
    const PairMatrix right{across_.data + pairs.begin * across_.pitch + first, across_.pitch};
    multiply(product_, left, right, keys.size(), pairs.size(),
             ceil_div(source_.features - first, kLanes<float>), sums.from_column(first));
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
#endif
