// Declares a kernel that is built once for each instruction set, and picks one of its builds.
#pragma once

#include "base/device_info.hpp"

#define ATTENTILE_IN_EACH_BUILD(declaration) \
  namespace baseline {                       \
  declaration;                               \
  }                                          \
  namespace avx2 {                           \
  declaration;                               \
  }                                          \
  namespace avx512 {                         \
  declaration;                               \
  }

#if defined(__x86_64__)
#define ATTENTILE_BUILD_FOR(set, kernel)                      \
  ((set) == InstructionSet::baseline ? &cpu::baseline::kernel \
   : (set) == InstructionSet::avx2   ? &cpu::avx2::kernel     \
                                     : &cpu::avx512::kernel)
#else
// NEON is part of the baseline wherever it exists.
#define ATTENTILE_BUILD_FOR(set, kernel) (static_cast<void>(set), &cpu::baseline::kernel)
#endif
