// The three products of a V:N:M matrix on the CPU. Each multiplies only what is kept.
#include "vnm/cpu/kernels.hpp"

#include "base/cpu/simd/tensor_rows.hpp"
#include "vnm/cpu/panel.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

using namespace vnm_kernels;
using vnm::kStepColumns;
using vnm::kStepValues;

struct Span {
  int64_t first;
  int64_t count;
};

// Cuts the rows into tiles of at most `most`, none of which has two lists of columns.
struct RowTiles {
  int64_t rows;
  int64_t block_rows;
  int64_t most;

  RowTiles(const vnm::Format& format, int64_t most_rows)
      : rows(format.rows), block_rows(format.gathers() ? format.v : most_rows), most(most_rows) {}

  int64_t per_block() const { return ceil_div(block_rows, most); }
  int64_t count() const { return ceil_div(rows, block_rows) * per_block(); }

  // Some tiles of the last block may be empty.
  Span operator[](int64_t tile) const {
    const int64_t start = tile / per_block() * block_rows;
    const int64_t first = start + tile % per_block() * most;
    return {first, clamped<int64_t>(smaller(start + block_rows, rows) - first, 0, most)};
  }
};

// With kGaps an operand may be an expanded matrix.
template <typename Real, bool kGaps>
class Worker {
 public:
  static constexpr int64_t kPanelColumns = kMostVectors * kLanes<Real>;

  Worker(const vnm::Product& product, int64_t item, std::byte* scratch)
      : product_(product),
        pattern_(product.first, product.items, item),
        values_(product.first.values, product.items, item),
        dense_(product.dense, product.items, item),
        other_(product.other, product.items, item),
        panel_(part<Real>(scratch, 0)),
        list_weights_(part<Real>(scratch, 1)),
        list_offsets_(part<uint32_t>(scratch, 2)),
        sums_(part<Real>(scratch, 3)) {}

  // One tile of O = S D.
  void multiply(Span rows, int64_t panel) {
    select(panel);
    fill_zeros(sums_, rows.count * pitch_);
    for (int64_t step = 0; step < format().steps(); ++step) {
      gather(rows.first / format().v, step);
      const uint64_t live = product_.dense_has_empty_rows ? live_rows() : ~uint64_t{0};
      const int64_t count = smaller<int64_t>(kStepValues, format().kept() - step * kStepValues);
      for (int64_t first = 0; first < rows.count; first += kDecodedRows) {
        const int64_t decoded = smaller(kDecodedRows, rows.count - first);
        for (int64_t index = 0; index < decoded; ++index) {
          const int64_t row = rows.first + first + index;
          read_run(values_.at(row, step * kStepValues), count, list_weights_ + index * kStepValues);
          find_offsets(row, step, list_offsets_ + index * kStepValues);
        }
        for (int64_t index = 0; index < decoded; ++index) {
          const int64_t list = index * kStepValues;
          add_list(list, ~live == 0 ? count : keep_live(list, count, live), first + index);
        }
      }
    }
    write(rows);
  }

  // The rows of O = S^T D that some groups cover. Each tile of S is sorted by column first.
  void multiply_transposed(Span groups, int64_t panel) {
    select(panel);
    const int64_t first = groups.first * format().m;
    const Span out = {first, smaller(groups.count * format().m, format().width - first)};
    const int64_t slots = smaller(groups.count * 4, format().gathered - groups.first * 4);
    const int64_t count = smaller(groups.count * 2, format().kept() - groups.first * 2);
    fill_zeros(sums_, out.count * pitch_);
    const RowTiles tiles(format(), kStepColumns);
    for (int64_t tile = 0; tile < tiles.count(); ++tile) {
      const Span rows = tiles[tile];
      if (rows.count == 0) break;
      int64_t lengths[kStepColumns] = {};
      for (int64_t row = 0; row < rows.count; ++row) {
        Real weights[kStepValues];
        read_line(dense_, rows.first + row, panel_ + row * pitch_);
        read_run(values_.at(rows.first + row, groups.first * 2), count, weights);
        for (int64_t value = 0; value < count; ++value) {
          const int64_t bit = (groups.first * 2 + value) * 2;
          const int64_t slot =
              value / 2 * 4 + (pattern_.positions(rows.first + row, bit >> 5) >> (bit & 31) & 3);
          const int64_t entry = slot * kStepColumns + lengths[slot]++;
          list_weights_[entry] = weights[value];
          list_offsets_[entry] = static_cast<uint32_t>(row * pitch_);
        }
      }
      const int64_t block = rows.first / format().v;
      for (int64_t slot = 0; slot < slots; ++slot) {
        add_list(slot * kStepColumns, lengths[slot],
                 pattern_.column(block, groups.first * 4 + slot) - out.first);
      }
    }
    write(out);
  }

  // One step's values of some rows of O D^T.
  void sample(Span rows, int64_t step) {
    fill_zeros(sums_, rows.count * kStepValues);
    for (int64_t panel = 0; panel * kPanelColumns < product_.columns; ++panel) {
      select(panel);
      gather(rows.first / format().v, step);
      const bool panel_meets_gaps =
          kGaps && product_.other_has_gaps && !all_finite(panel_, kStepColumns, pitch_, pitch_);
      for (int64_t row = 0; row < rows.count; ++row) {
        read_line(other_, rows.first + row, list_weights_);
        find_offsets(rows.first + row, step, list_offsets_);
        const bool leaves_gaps_out = panel_meets_gaps || meets_gaps(list_weights_, pitch_);
        with_terms(leaves_gaps_out, [&]<int kVectors, Gaps kSides>() {
          add_dot_products<kVectors, kSides>(panel_, list_offsets_, list_weights_,
                                             sums_ + row * kStepValues);
        });
      }
    }
    const int64_t count = smaller<int64_t>(kStepValues, format().kept() - step * kStepValues);
    for (int64_t row = 0; row < rows.count; ++row) {
      write_run(sums_ + row * kStepValues, count, Real{1},
                values_.at(rows.first + row, step * kStepValues));
    }
  }

 private:
  // Several at a time, so that their cache misses overlap.
  static constexpr int64_t kDecodedRows = 16;

  template <typename T>
  static T* part(std::byte* scratch, int64_t index) {
    return static_cast<T*>(
        static_cast<void*>(scratch + index * kStepColumns * vnm::kCpuPanelBytes));
  }

  const vnm::Format& format() const { return pattern_.format; }

  void select(int64_t panel) {
    const int64_t first = panel * kPanelColumns;
    columns_ = {first, smaller(kPanelColumns, product_.columns - first)};
    pitch_ = pitch_for<Real>(columns_.count);
  }

  void read_line(const TensorRows& matrix, int64_t row, Real* target) const {
    const int64_t filled = round_up(columns_.count, kLanes<Real>);
    read_run(matrix.at(row, columns_.first), columns_.count, target);
    fill_zeros(target + filled, pitch_ - filled);
  }

  // Fills the panel with the rows of D that a block gathers in one step.
  void gather(int64_t block, int64_t step) {
    const int64_t count = smaller<int64_t>(kStepColumns, format().gathered - step * kStepColumns);
    int64_t rows[kStepColumns];
    for (int64_t slot = 0; slot < count; ++slot) {
      rows[slot] = pattern_.column(block, step * kStepColumns + slot);
    }
    for (int64_t slot = 0; slot < count; ++slot) {
      constexpr int64_t kAhead = 6;  // the hardware cannot foresee which rows come
      if (slot + kAhead < count) {
        prefetch<kPanelColumns * sizeof(Real)>(dense_.at(rows[slot + kAhead], columns_.first).data);
      }
      read_line(dense_, rows[slot], panel_ + slot * pitch_);
    }
    fill_zeros(panel_ + count * pitch_, (kStepColumns - count) * pitch_);
  }

  ATTENTILE_INLINE void find_offsets(int64_t row, int64_t step, uint32_t* offsets) const {
    ATTENTILE_UNROLL
    for (int word = 0; word < vnm::kStepWords; ++word) {
      decode(pattern_.word(row, step * vnm::kStepWords + word), word * 4 * vnm::kWordGroups, pitch_,
             offsets + word * 2 * vnm::kWordGroups);
    }
  }

  // A bit for each row of the panel that is not all zeros.
  uint64_t live_rows() const {
    uint64_t live = 0;
    for (int64_t row = 0; row < kStepColumns; ++row) {
      Vector<Real> size{};
      for (int64_t column = 0; column < pitch_; column += kLanes<Real>) {
        size += absolute(load(panel_ + row * pitch_ + column));
      }
      live |= uint64_t{sum_of_lanes(size) != 0} << row;
    }
    return live;
  }

  // Drops a list's entries on the other rows, but for those that are not finite, and returns its
  // new length.
  int64_t keep_live(int64_t list, int64_t count, uint64_t live) {
    const int shift = __builtin_ctzll(static_cast<uint64_t>(pitch_));
    int64_t end = list;
    for (int64_t entry = list; entry < list + count; ++entry) {
      const uint32_t offset = list_offsets_[end] = list_offsets_[entry];
      const Real weight = list_weights_[end] = list_weights_[entry];
      end += static_cast<int64_t>(live >> (offset >> shift) & 1) |
             int64_t{__builtin_isfinite(weight) == 0};
    }
    return end - list;
  }

  // Whether any of these weights is not finite, and may fall on a gap of the panel. What follows
  // them in their last vector can only make the answer err towards the slower product.
  bool meets_gaps(const Real* weights, int64_t count) const {
    return kGaps && product_.dense_has_gaps && !all_finite(weights, 1, count, 0);
  }

  // Calls run<vectors, gaps>(). Gaps are harmless as zeros unless the other factor is not finite.
  ATTENTILE_INLINE void with_terms(bool leaves_gaps_out, const auto& run) const {
    with_vectors<Real>(pitch_, [&]<int kVectors>() {
      if (!kGaps || !leaves_gaps_out) return run.template operator()<kVectors, Gaps::none>();
      if (!product_.other_has_gaps) return run.template operator()<kVectors, Gaps::right>();
      if (!product_.dense_has_gaps) return run.template operator()<kVectors, Gaps::left>();
      run.template operator()<kVectors, Gaps::both>();
    });
  }

  void add_list(int64_t list, int64_t count, int64_t row) {
    with_terms(meets_gaps(list_weights_ + list, count), [&]<int kVectors, Gaps kSides>() {
      add_weighted_rows<kVectors, kSides>(panel_, list_offsets_ + list, list_weights_ + list, count,
                                          sums_ + row * pitch_);
    });
  }

  void write(Span rows) {
    const Layout& layout = product_.other.layout;
    if (layout.row != 1 || layout.column == 1) {
      for (int64_t row = 0; row < rows.count; ++row) {
        write_run(sums_ + row * pitch_, columns_.count, Real{1},
                  other_.at(rows.first + row, columns_.first));
      }
      return;
    }
    for (int64_t first = 0; first < columns_.count; first += kLanes<Real>) {
      for_each_lane(sums_ + first, pitch_, rows.count, [&](int lane, int64_t row, auto column) {
        if (first + lane >= columns_.count) return;
        store(panel_, column);
        Run run = other_.at(rows.first + row, columns_.first + first + lane);
        run.stride = 1;
        write_run(panel_, smaller(kLanes<Real>, rows.count - row), Real{1}, run);
      });
    }
  }

  const vnm::Product& product_;
  vnm::SparsityPattern pattern_;
  TensorRows values_;
  TensorRows dense_;
  TensorRows other_;
  Real* panel_;
  Real* list_weights_;
  uint32_t* list_offsets_;
  Real* sums_;
  Span columns_{};
  int64_t pitch_ = 0;
};

template <typename Real, bool kGaps>
void run_as(const VnmProductCall& call) {
  const vnm::Product& product = call.product;
  const vnm::Format& format = product.first.format;
  const bool transposed = product.kind == vnm::ProductKind::transposed;
  const bool sampled = product.kind == vnm::ProductKind::sampled;
  const RowTiles tiles(format, vnm::kCpuTileRows);
  const int64_t groups = vnm::cpu_task_groups(format);
  const int64_t down = transposed ? ceil_div(format.groups(), groups) : tiles.count();
  const int64_t across =
      sampled ? format.steps() : ceil_div(product.columns, Worker<Real, kGaps>::kPanelColumns);
  const int64_t scratch_bytes = vnm::cpu_scratch_rows(product) * vnm::kCpuPanelBytes;
  const auto run = [&](int64_t thread, int64_t task) {
    Worker<Real, kGaps> worker(product, task / down / across,
                               call.scratch + thread * scratch_bytes);
    const int64_t tile = task % down;
    const int64_t part = task / down % across;
    if (transposed) {
      worker.multiply_transposed({tile * groups, groups}, part);
    } else if (tiles[tile].count > 0) {
      sampled ? worker.sample(tiles[tile], part) : worker.multiply(tiles[tile], part);
    }
  };
  for_each_item(call.threads, call.workers, product.items.count() * down * across, run);
}

}  // namespace

void run_vnm_product(const VnmProductCall& call) {
  const bool wide = call.product.dense.layout.type == ElementType::float64;
  if (call.product.dense_has_gaps || call.product.other_has_gaps) {
    return wide ? run_as<double, true>(call) : run_as<float, true>(call);
  }
  wide ? run_as<double, false>(call) : run_as<float, false>(call);
}

}  // namespace attentile::cpu::ATTENTILE_ISA
