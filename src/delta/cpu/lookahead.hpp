// Fetches the next chunk's rows while this one is computed.
#pragma once

#include "base/cpu/simd/tensor_rows.hpp"
#include "delta/cpu_plan.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

// A head's rows are often a page apart, where the processor does not foresee them. Asking for all
// of them at once would stall it nearly as long, so the sweeps ask for one token's now and then.
class Lookahead {
 public:
  void clear() { row_ = count_ = 0; }

  void add(const void* first, int64_t step_bytes, int64_t row_bytes, int64_t rows) {
    streams_[count_++] = {static_cast<const std::byte*>(first), step_bytes, row_bytes, rows};
  }

  // Some columns of the tensor's rows from `first` on. The tensor may be absent.
  void add(const TensorRows& tensor, int64_t first, int64_t rows, int64_t column, int64_t columns) {
    if (rows <= 0 || !tensor.present() || tensor.layout().column != 1) return;
    const int64_t bytes = size_of(tensor.layout().type);
    add(tensor.at(first, column).data, tensor.layout().row * bytes, columns * bytes, rows);
  }

  ATTENTILE_INLINE void fetch_next() {
    const int64_t row = row_++;
    if (row >= delta::kCpuChunkTokens) return;
    for (int index = 0; index < count_; ++index) {
      const Stream& stream = streams_[index];
      if (row >= stream.rows) continue;
      const std::byte* const first = stream.first + row * stream.step_bytes;
      for (int64_t at = 0; at < stream.row_bytes; at += kCacheLineBytes) prefetch<1>(first + at);
    }
  }

 private:
  struct Stream {
    const std::byte* first;
    int64_t step_bytes;
    int64_t row_bytes;
    int64_t rows;
  };

  int count_ = 0;
  int64_t row_ = 0;
  Stream streams_[12];
};

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
