// The products in which each result gathers its own terms: CSR x dense, and the gradients of
// stored values. They check each index where they use it. Dense rows are whole, aligned vectors.
#include <bit>

#include "base/cuda/tile/float_vectors.cuh"
#include "csr/gpu/launches.hpp"
#include "csr/gpu/threads.cuh"

namespace attentile::cuda::csr_kernels {
namespace {

template <typename Element>
ATTENTILE_DEVICE const Vector<Element>* vectors_of(const Dense& matrix, int64_t start,
                                                   int64_t row) {
  return reinterpret_cast<const Vector<Element>*>(static_cast<const Element*>(matrix.data) + start +
                                                  row * matrix.row_stride);
}

// ---- CSR x dense -------------------------------------------------------------------------------

// A row with more entries than this is shared by all the warps of its block.
constexpr int64_t kLongRow = 512;

// A block takes kWarps rows of a strip of the result. `strip_lanes` lanes span the strip, a vector
// each, so in a narrow one a warp works on several entries at once.
struct DenseTask {
  DenseProduct step;
  int strip_lanes;
  int64_t strips;
  int64_t row_groups;
};

template <typename Element>
class StripRow {
 public:
  static constexpr int kWidth = Vector<Element>::kWidth;

  ATTENTILE_DEVICE StripRow(const DenseTask& task, const ItemStarts& item, int64_t strip,
                            int64_t row)
      : task_(task),
        item_(item),
        row_(row),
        vector_(strip * task.strip_lanes + (lane_index() & (task.strip_lanes - 1))) {}

  // Adds up every `shares`th run of 32 entries, from the `share`th on.
  ATTENTILE_DEVICE void add_up(int share, int shares) {
    const DenseProduct& step = task_.step;
    for (int64_t term = 0; term < step.summed.count; ++term) {
      const ItemStarts starts = step.summed.at(term, item_);
      const Range entries = step.x.row(starts.x * step.x.height + row_);
      if (!step.x.holds(entries)) {
        for (float& total : totals) total = kNan;
        continue;
      }
      int64_t first = entries.begin + share * kWarpThreads;
      Term next = term_at(first + lane_index(), entries.end);
      while (first < entries.end) {
        const Term own = next;
        const auto count = static_cast<int>(smaller<int64_t>(entries.end - first, kWarpThreads));
        first += shares * kWarpThreads;
        next = term_at(first + lane_index(), entries.end);
        add_run(starts.y, own, count);
      }
    }
    for (float& total : totals) total = warp_total(total, kWarpThreads, task_.strip_lanes);
  }

  ATTENTILE_DEVICE void store() const {
    const Dense& out = task_.step.out;
    const int64_t count = out.width - vector_ * kWidth;
    if (lane_index() >= task_.strip_lanes || count <= 0) return;
    Element* const target = &out.row(item_.out, row_).template at<Element>(vector_ * kWidth);
    store_strided(target, out.column_stride, count, totals);
  }

  float totals[kWidth] = {};

 private:
  // As it was read: nothing waits for a term until the run before it is done.
  struct Term {
    int64_t column;
    float factor;
  };

  ATTENTILE_DEVICE Term term_at(int64_t entry, int64_t end) const {
    if (entry >= end) return {};
    return {task_.step.x.columns.integer(entry), value_at(task_.step.x.values, entry)};
  }

  // A run is summed apart, so that rounding errors hardly grow with the row's length.
  ATTENTILE_DEVICE void add_run(int64_t y_start, const Term& own, int count) {
    constexpr int kLoads = 4;
    const DenseProduct& step = task_.step;
    const bool sound = is_below(own.column, step.x.width);
    const int own_column = sound ? static_cast<int>(own.column) : -1;
    const float own_factor = sound ? own.factor : kNan;
    const int lane_bits = __ffs(task_.strip_lanes) - 1;
    const int at_once = kWarpThreads >> lane_bits;
    const bool inside = vector_ * kWidth < step.y.width;
    float sums[kWidth] = {};
    for (int base = 0; base < count; base += kLoads * at_once) {
      Vector<Element> vectors[kLoads] = {};
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int entry = base + load * at_once + (lane_index() >> lane_bits);
        const int column = __shfl_sync(kWholeWarp, own_column, entry);
        if (entry < count && column >= 0 && inside) {
          vectors[load] = vectors_of<Element>(step.y, y_start, column)[vector_];
        }
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int entry = base + load * at_once + (lane_index() >> lane_bits);
        const float shuffled = __shfl_sync(kWholeWarp, own_factor, entry);
        const float factor = entry < count ? shuffled : 0;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          sums[i] += factor * static_cast<float>(vectors[load].elements[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) totals[i] += sums[i];
  }

  const DenseTask& task_;
  ItemStarts item_;
  int64_t row_;
  int64_t vector_;
};

template <typename Element>
__global__ void __launch_bounds__(kThreads, 4)
    multiply_dense(const __grid_constant__ DenseTask task) {
  constexpr int kWidth = Vector<Element>::kWidth;
  __shared__ float parts[kWarps][kWidth][kWarpThreads];
  const DenseProduct& step = task.step;
  const int warp = warp_index();
  for (int64_t index = blockIdx.x; index < step.items.count * task.strips * task.row_groups;
       index += gridDim.x) {
    const int64_t first_row = index % task.row_groups * kWarps;
    const int64_t strip = index / task.row_groups % task.strips;
    const ItemStarts item = step.items.at(index / task.row_groups / task.strips);
    const auto rows = static_cast<int>(smaller<int64_t>(step.out.height - first_row, kWarps));

    bool is_long = false;
    if (lane_index() < rows && step.summed.count > 0) {
      const Range entries = step.x.row(item.x * step.x.height + first_row + lane_index());
      is_long = step.x.holds(entries) && entries.size() > kLongRow;
    }
    const unsigned long_rows = __ballot_sync(kWholeWarp, is_long);

    // First the warp's own row, unless it is long, and then its share of each long one.
    for (unsigned left = long_rows << 1 | (warp < rows ? ~long_rows >> warp & 1 : 0); left != 0;
         left &= left - 1) {
      const bool shared = (left & 1) == 0;
      StripRow<Element> row(task, item, strip, first_row + (shared ? __ffs(left) - 2 : warp));
      row.add_up(shared ? warp : 0, shared ? kWarps : 1);
      if (shared) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) parts[warp][i][lane_index()] = row.totals[i];
        __syncthreads();
        for (int other = 1; warp == 0 && other < kWarps; ++other) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) row.totals[i] += parts[other][i][lane_index()];
        }
        __syncthreads();
      }
      if (!shared || warp == 0) row.store();
    }
  }
}

// ---- A sum for each stored entry ---------------------------------------------------------------

// So many lanes share an entry's sum, and take so many neighbouring entries in turn.
constexpr int kEntryLanes = 8;
constexpr int kEntriesOfLanes = 8;
constexpr int kEntriesOfWarp = kWarpThreads / kEntryLanes * kEntriesOfLanes;

// part(starts, place, lane) is one lane's part of one of the entry's summed terms.
template <typename Step, typename Part>
ATTENTILE_DEVICE void sum_for_each_entry(const Step& step, Part part) {
  const Entries& out = step.out;
  for_each_warp_task(ceil_div<int64_t>(out.capacity, kEntriesOfWarp), [&](int64_t task) {
    const int64_t first = task * kEntriesOfWarp + lane_index() / kEntryLanes * kEntriesOfLanes;
    Place place;
    ItemStarts item;
    int64_t row_end = 0;
#pragma unroll 1
    for (int64_t entry = first; entry < first + kEntriesOfLanes; ++entry) {
      if (entry < row_end && is_below(out.columns.integer(entry), out.width)) {
        place.column = out.columns.integer(entry);
      } else {
        place = entry < out.capacity ? out.place_of(entry) : Place{Place::State::slack};
        const bool stored = place.state == Place::State::stored;
        row_end = stored ? out.row_offsets.integer(place.item * out.height + place.row + 1) : 0;
        if (stored) item = step.items.at(place.item);
      }
      float sum = place.state == Place::State::bad ? kNan : 0;
      for (int64_t term = 0; row_end > 0 && term < step.summed.count; ++term) {
        sum += part(step.summed.at(term, item), place, lane_index() % kEntryLanes);
      }
      sum = warp_total(sum, kEntryLanes);
      if (entry < out.capacity && lane_index() % kEntryLanes == 0)
        set_value(out.values, entry, sum);
    }
  });
}

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    multiply_sampled(const __grid_constant__ SampledProduct step) {
  constexpr int kWidth = Vector<Element>::kWidth;
  sum_for_each_entry(step, [&](const ItemStarts& starts, const Place& place, int lane) {
    const Vector<Element>* const x = vectors_of<Element>(step.x, starts.x, place.row);
    const Vector<Element>* const y = vectors_of<Element>(step.y, starts.y, place.column);
    float sums[kWidth] = {};
    for (int64_t index = lane; index * kWidth < step.x.width; index += kEntryLanes) {
      const Vector<Element> left = x[index];
      const Vector<Element> right = y[index];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[i] += static_cast<float>(left.elements[i]) * static_cast<float>(right.elements[i]);
      }
    }
#pragma unroll
    for (int i = 1; i < kWidth; ++i) sums[0] += sums[i];
    return sums[0];
  });
}

// With C = A B, dA[i,k] sums B[k,j] dC[i,j] over j, and dB[k,j] sums A[i,k] dC[i,j] over i. So both
// walk row k of x, and look up dC.
__global__ void __launch_bounds__(kThreads)
    find_operand_gradient(const __grid_constant__ OperandGradient step) {
  const Sparse& x = step.x;
  const Sparse& y = step.y;
  sum_for_each_entry(step, [&](const ItemStarts& starts, const Place& place, int lane) {
    const Range terms = x.row(starts.x * x.height + (step.left ? place.column : place.row));
    if (!x.holds(terms)) return kNan;
    double sum = 0;
    for (int64_t term = terms.begin + lane; term < terms.end; term += kEntryLanes) {
      const int64_t other = x.columns.integer(term);
      if (!is_below(other, x.width)) return kNan;
      const Range given = y.row(starts.y * y.height + (step.left ? place.row : other));
      if (!y.holds(given)) return kNan;
      const int64_t found = y.find(given, step.left ? other : place.column);
      if (found >= 0) sum += value_at(x.values, term) * value_at(y.values, found);
    }
    return static_cast<float>(sum);
  });
}

}  // namespace

void launch(const DenseProduct& step, const Card& card) {
  with_any_element(step.y.type, [&]<typename Element>() {
    const int64_t vectors = ceil_div<int64_t>(step.out.width, Vector<Element>::kWidth);
    const auto lanes = static_cast<int>(
        std::bit_ceil(static_cast<unsigned>(smaller<int64_t>(vectors, kWarpThreads))));
    const DenseTask task{step, lanes, ceil_div<int64_t>(vectors, lanes),
                         ceil_div<int64_t>(step.out.height, kWarps)};
    launch_for<multiply_dense<Element>, 1>(step.items.count * task.strips * task.row_groups,
                                           card.stream, task);
  });
}

void launch(const SampledProduct& step, const Card& card) {
  with_any_element(step.x.type, [&]<typename Element>() {
    launch_for<multiply_sampled<Element>, kWarps * kEntriesOfWarp>(step.out.capacity, card.stream,
                                                                   step);
  });
}

void launch(const OperandGradient& step, const Card& card) {
  launch_for<find_operand_gradient, kWarps * kEntriesOfWarp>(step.out.capacity, card.stream, step);
}

}  // namespace attentile::cuda::csr_kernels
