#include "base/cpu/runtime/cpu_query.hpp"

#include <sched.h>

#include <algorithm>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace attentile::cpu {

#if defined(__x86_64__)
namespace {

struct Leaf {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

// For features that not every compiler's __builtin_cpu_supports knows. A missing leaf gives zeros.
Leaf query_leaf(unsigned number) {
  Leaf leaf;
  __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

bool has_f16c() { return (query_leaf(1).ecx & bit_F16C) != 0; }

// Linux lends the tile registers only to a process that asks, since they enlarge its signal frames.
bool may_use_amx() {
  constexpr unsigned kBFloat16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr int kTileData = 18;
  return (query_leaf(7).edx & kBFloat16AndTiles) == kBFloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::vector<InstructionSet> find_instruction_sets() {
  std::vector sets{InstructionSet::baseline};
  __builtin_cpu_init();
  // These also check that the operating system saves the wide registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return sets;
  sets.push_back(InstructionSet::avx2);
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return sets;
  sets.push_back(InstructionSet::avx512);
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  // On Intel's processors its product takes as long as four multiply-adds, and does the work of
  // two.
  sets.insert(__builtin_cpu_is("intel") ? sets.end() - 1 : sets.end(), InstructionSet::avx512_bf16);
  if (may_use_amx()) sets.push_back(InstructionSet::amx);
  return sets;
}

}  // namespace
#endif

std::vector<InstructionSet> supported_instruction_sets() {
#if defined(__x86_64__)
  // Never destroyed: other threads may still call while the process exits.
  static const auto* const kSets = new std::vector(find_instruction_sets());
  return *kSets;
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
