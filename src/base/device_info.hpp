// All that planning knows of a device. Plain data, so that tests can plan for any machine.
#pragma once

#include <cstdint>

namespace attentile {

// The last two run the AVX-512 build, and add products of bfloat16 to it.
enum class InstructionSet { baseline, avx2, avx512, neon, avx512_bf16, amx };

constexpr const char* name_of(InstructionSet set) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "neon", "avx512_bf16", "amx"};
  return kNames[static_cast<int>(set)];
}

struct CpuInfo {
  InstructionSet instruction_set = InstructionSet::baseline;
  int64_t threads = 1;
};

struct GpuInfo {
  int compute_capability = 0;  // 90 for 9.0
  int multiprocessors = 0;
  int64_t shared_memory_bytes = 0;  // the most that one block can have
  int64_t l2_bytes = 0;
};

}  // namespace attentile
