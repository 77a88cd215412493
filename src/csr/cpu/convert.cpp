// Moves entries between dense and sparse matrices.
#include <algorithm>

#include "csr/cpu/kernels.hpp"
#include "csr/cpu/rows.hpp"
#include "csr/scratch.hpp"

namespace attentile::cpu {
namespace {

using namespace baseline;

template <typename Bits>
bool is_nonzero(Bits bits) {
  return static_cast<Bits>(bits << 1) != 0;
}

template <typename Bits>
int64_t count_nonzeros(const csr::Array& row, int64_t width) {
  int64_t count = 0;
  if (row.stride == 1) {  // apart, so that it is vectorised
    const auto* const elements = static_cast<const Bits*>(row.data);
    for (int64_t column = 0; column < width; ++column) count += is_nonzero(elements[column]);
  } else {
    for (int64_t column = 0; column < width; ++column) count += is_nonzero(row.at<Bits>(column));
  }
  return count;
}

// Every element is stored, and a zero is then overwritten, which spares a branch on the data.
template <typename Bits>
bool store_nonzeros(const csr::Array row, const csr::Sparse out, csr::Range room) {
  int64_t column = 0;
  for (; column < out.width && room.begin < room.end; ++column) {
    const Bits bits = row.at<Bits>(column);
    out.columns.at<int32_t>(room.begin) = static_cast<int32_t>(column);
    out.values.at<Bits>(room.begin) = bits;
    room.begin += is_nonzero(bits);
  }
  if (column == out.width) return room.size() == 0;
  return count_nonzeros<Bits>({&row.at<Bits>(column), row.stride}, out.width - column) == 0;
}

bool columns_increase(const csr::Sparse& matrix, csr::Range row) {
  for (int64_t entry = row.begin + 1; entry < row.end; ++entry) {
    if (matrix.columns.integer(entry - 1) >= matrix.columns.integer(entry)) return false;
  }
  return true;
}

template <typename Real>
void expand_row(const csr::Sparse& x, csr::Range row, const csr::Array& out, Real* sums) {
  if (columns_increase(x, row)) {
    return with_bits(out.type, [&]<typename Bits>(Bits) {
      for (int64_t column = 0; column < x.width; ++column) out.at<Bits>(column) = 0;
      for (int64_t entry = row.begin; entry < row.end; ++entry) {
        out.at<Bits>(x.columns.integer(entry)) = x.values.at<Bits>(entry);
      }
    });
  }
  std::fill_n(sums, x.width, Real{0});
  for (int64_t entry = row.begin; entry < row.end; ++entry) {
    sums[x.columns.integer(entry)] += value_at<Real>(x.values, entry);
  }
  for (int64_t column = 0; column < x.width; ++column) set_value(out, column, sums[column]);
}

template <typename Bits>
void sample_entry(const csr::Sample& step, int64_t entry, const csr::Place& own) {
  const csr::Place place = own.transposed(step.transpose);
  Bits bits = 0;
  if (step.sorted.values.present()) {
    const csr::Sparse& x = step.sorted;
    const int64_t found = x.find(x.row(place.item * x.height + place.row), place.column);
    if (found >= 0) bits = x.values.at<Bits>(found);
  } else {
    bits = step.dense.row(step.items.at(place.item).x, place.row).at<Bits>(place.column);
  }
  step.out.values.at<Bits>(entry) = bits;
}

template <typename Bits>
void sample(const csr::Sample& step, const CsrWorkers& workers) {
  const csr::Entries& out = step.out;
  if (out.coordinates.present()) {
    return for_each_row_run(workers, 1, out.capacity, [&](int64_t, int64_t, csr::Range entries) {
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
        sample_entry<Bits>(step, entry, out.place_of(entry));
      }
    });
  }
  for_each_row_run(workers, out.items, out.height, [&](int64_t, int64_t item, csr::Range rows) {
    for_each_entry_in(out, item, rows, [&](int64_t entry, const csr::Place& place) {
      sample_entry<Bits>(step, entry, place);
    });
  });
  for (int64_t entry = out.entries(); entry < out.capacity; ++entry) out.values.at<Bits>(entry) = 0;
}

// Moves one run along the first axis, which is the one that the source is finest in.
template <typename Bits>
void copy_vectors(const csr::Copy& step, int64_t outer, csr::Range run) {
  constexpr int64_t kWidth = attentile::kVectorBytes / sizeof(Bits);
  const StridedCopy& copy = step.copy;
  const auto* from = static_cast<const Bits*>(step.from);
  auto* to = static_cast<Bits*>(step.to);
  int64_t vector = 0;
  for (int axis = 1; axis < copy.axis_count; ++axis) {
    const int64_t index = outer % copy.axes[axis].size;
    outer /= copy.axes[axis].size;
    from += index * copy.axes[axis].caller_stride;
    to += index * copy.axes[axis].packed_stride;
    if (axis == copy.vector_axis) vector = index;
  }
  const StridedCopy::Axis inner = copy.axes[0];
  for (int64_t index = run.begin; index < run.end; ++index) {
    const int64_t count = copy.columns - (copy.vector_axis == 0 ? index : vector) * kWidth;
    for (int64_t lane = 0; lane < std::min(count, kWidth); ++lane) {
      to[index * inner.packed_stride + lane] =
          from[index * inner.caller_stride + lane * copy.column_stride];
    }
  }
}

}  // namespace

bool compress(const csr::Compress& step, const CsrWorkers& workers) {
  const csr::Sparse& out = step.out;
  SharedFlag misfit;
  for_each_row_run(workers, out.items, out.height, [&](int64_t, int64_t item, csr::Range rows) {
    with_bits(step.x.type, [&]<typename Bits>(Bits) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const csr::Array elements = step.x.row(step.items.at(item).x, row);
        const int64_t index = item * out.height + row;
        if (step.counts) {
          out.row_offsets.at<int64_t>(index) = count_nonzeros<Bits>(elements, out.width);
        } else if (!store_nonzeros<Bits>(elements, out, out.row(index))) {
          misfit.raise();
        }
      }
    });
  });
  return !misfit.raised();
}

void run_step(const csr::Expand& step, const CsrWorkers& workers) {
  const csr::CpuExpandScratch scratch(step, workers.count);
  const csr::Sparse& x = step.x;
  for_each_row_run(workers, x.items, x.height, [&](int64_t worker, int64_t item, csr::Range rows) {
    with_wide_type(x.values.type, [&]<typename Real>() {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        expand_row(x, x.row(item * x.height + row), step.out.row(step.items.at(item).out, row),
                   scratch.sums.of<Real>(worker));
      }
    });
  });
}

void run_step(const csr::Sample& step, const CsrWorkers& workers) {
  with_bits(step.out.values.type, [&]<typename Bits>(Bits) { sample<Bits>(step, workers); });
}

void run_step(const csr::Copy& step, const CsrWorkers& workers) {
  // Neighbouring tasks fill the same cache lines of the copy, so a worker takes several.
  constexpr int64_t kSide = 32;
  const int64_t inner = step.copy.axes[0].size;
  const int64_t outer = step.copy.vectors() / inner;
  const int64_t runs = ceil_div(inner, kSide);
  const int64_t tasks = ceil_div(outer, kSide) * runs;
  for_each_item(workers.threads, workers.count, tasks, [&](int64_t, int64_t task) {
    const csr::Range run{task % runs * kSide, std::min(task % runs * kSide + kSide, inner)};
    const int64_t first = task / runs * kSide;
    with_bits(step.copy.type, [&]<typename Bits>(Bits) {
      for (int64_t index = first; index < std::min(first + kSide, outer); ++index) {
        copy_vectors<Bits>(step, index, run);
      }
    });
  });
}

}  // namespace attentile::cpu
