// The CPU's kernel for each step. They trust the indices, which have been checked.
#pragma once

#include <cstdint>

#include "base/cpu/runtime/each_build.hpp"
#include "base/cpu/runtime/threads.hpp"
#include "csr/steps.hpp"

namespace attentile::cpu {

struct CsrWorkers {
  const Threads& threads;
  int64_t count;
};

void run_step(const csr::Copy& step, const CsrWorkers& workers);
void run_step(const csr::Expand& step, const CsrWorkers& workers);
void run_step(const csr::Sort& step, const CsrWorkers& workers);
void run_step(const csr::Sample& step, const CsrWorkers& workers);
void run_step(const csr::OperandGradient& step, const CsrWorkers& workers);

// A step that counts leaves each row's count in the place of its offset. One that stores returns
// whether every row had exactly the room that it needed.
bool compress(const csr::Compress& step, const CsrWorkers& workers);

// For the kernels below, which may instantiate nothing from the standard library.
void sort_columns(int32_t* columns, int64_t count);

// These are built once for each instruction set.
ATTENTILE_IN_EACH_BUILD(bool multiply_sparse(const csr::SparseProduct& step,
                                             const CsrWorkers& workers))
ATTENTILE_IN_EACH_BUILD(void multiply_dense(const csr::DenseProduct& step,
                                            const CsrWorkers& workers))
ATTENTILE_IN_EACH_BUILD(void multiply_sampled(const csr::SampledProduct& step,
                                              const CsrWorkers& workers))

}  // namespace attentile::cpu
