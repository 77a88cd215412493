#include "base/cpu/runtime/cpu_query.hpp"

#include <sched.h>

#include <algorithm>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace attentile::cpu {

#if defined(__x86_64__)
namespace {

// Not every compiler's __builtin_cpu_supports knows this one.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

InstructionSet best_instruction_set() {
  __builtin_cpu_init();
  // These also check that the operating system saves the wide registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) {
    return InstructionSet::baseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
}

}  // namespace
#endif

std::vector<InstructionSet> supported_instruction_sets() {
#if defined(__x86_64__)
  static const InstructionSet best = best_instruction_set();
  std::vector sets{InstructionSet::baseline, InstructionSet::avx2, InstructionSet::avx512};
  while (sets.back() != best) sets.pop_back();
  return sets;
#elif defined(__aarch64__)
  return {InstructionSet::baseline, InstructionSet::neon};
#else
  return {InstructionSet::baseline};
#endif
}

int64_t default_threads() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return std::max(CPU_COUNT(&allowed), 1);
  return std::max(std::thread::hardware_concurrency(), 1U);
}

}  // namespace attentile::cpu
