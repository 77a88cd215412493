// Stands in for src/base/api/target.cpp, so that the fuzzer plans for GPUs that the machine lacks.
// In a build without CUDA, a call on one of them makes every check and then launches nothing.
#include <algorithm>
#include <array>

#include "base/api/target.hpp"
#include "base/cpu/runtime/cpu_query.hpp"

namespace attentile::api {

Target find_target(DeviceId device, int64_t threads) {
  constexpr std::array<GpuInfo, 5> kGpus = {{{90, 132, 227 << 10, 50 << 20},
                                             {80, 108, 163 << 10, 40 << 20},
                                             {89, 128, 99 << 10, 72 << 20},
                                             {120, 2, 99 << 10, 1 << 20},
                                             {75, 40, 64 << 10, 4 << 20}}};
  constexpr std::array<std::string_view, 4> kFamilies = {"", "", "sm80", "sm90"};
  if (device.is_gpu) {
    const auto index = static_cast<size_t>(device.index);
    return GpuTarget{.gpu = kGpus[index % kGpus.size()],
                     .forced_family = kFamilies[index % kFamilies.size()],
                     .decode_asked = index % kFamilies.size() == 1};
  }
  const auto sets = cpu::supported_instruction_sets();
  return CpuInfo{.instruction_set = sets[threads % sets.size()],
                 .threads = std::clamp<int64_t>(threads, 1, 4096)};
}

std::string describe_machine() { return ""; }

}  // namespace attentile::api
