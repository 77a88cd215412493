#include "base/api/target.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "base/cpu/runtime/cpu_query.hpp"
#include "base/cuda/runtime/device.hpp"
#include "base/failure.hpp"
#include "base/gpu_build.hpp"

namespace attentile::api {
namespace {

using namespace std::string_view_literals;

constexpr std::array kCpuFamilies = {"baseline"sv,    "avx2"sv, "avx512"sv,
                                     "avx512_bf16"sv, "amx"sv,  "neon"sv};
constexpr std::array kGpuFamilies = {"sm90"sv, "sm80"sv, "unfused"sv};

constexpr const char* kBuiltWithoutCuda =
    ", but attentile was built without CUDA, so build it again with ATTENTILE_CUDA=ON";

// More than any machine has cores. Each worker costs workspace, so an absurd limit must not count.
constexpr int64_t kMostThreads = 4096;

struct ForcedFamilies {
  std::string_view cpu;
  std::string_view gpu;
  bool decode = false;
};

// Read on every call, so that one process can test every family.
ForcedFamilies forced_families() {
  const char* value = std::getenv("ATTENTILE_KERNEL");
  if (value == nullptr || *value == '\0') return {};
  for (const std::string_view family : kCpuFamilies) {
    if (family == value) return {.cpu = family, .gpu = {}};
  }
  for (const std::string_view family : kGpuFamilies) {
    if (family == value) return {.cpu = {}, .gpu = family};
  }
  if (value == "decode"sv) return {.cpu = {}, .gpu = {}, .decode = true};
  fail(
      Fault::invalid_argument, "ATTENTILE_KERNEL is \"", value,
      "\"; expected baseline, avx2, avx512, avx512_bf16, amx, neon, sm90, sm80, unfused or decode");
}

const std::vector<InstructionSet>& instruction_sets() {
  // Never destroyed: other threads may still call while the process exits.
  static const auto* const kSets = new std::vector(cpu::supported_instruction_sets());
  return *kSets;
}

std::string list_instruction_sets() {
  std::string names;
  for (const InstructionSet set : instruction_sets()) {
    names.append(names.empty() ? "" : " ").append(name_of(set));
  }
  return names;
}

InstructionSet choose_instruction_set(std::string_view forced_family) {
  if (forced_family.empty()) return instruction_sets().back();
  for (const InstructionSet set : instruction_sets()) {
    if (forced_family == name_of(set)) return set;
  }
  fail(Fault::unsupported, "ATTENTILE_KERNEL is \"", forced_family,
       "\", which this processor cannot run; it has ", list_instruction_sets());
}

GpuInfo query_gpu(DeviceId device) {
  if constexpr (kWithCuda) return cuda::query_device(device.index);
  fail(Fault::unsupported, "the tensors are on ", device, kBuiltWithoutCuda);
}

// The GPU families that the first device can run, each after a space.
std::string list_gpu_families() {
  try {
    const int capability = query_gpu({.is_gpu = true, .index = 0}).compute_capability;
    return capability == 90 ? " sm80 sm90" : " sm80";
  } catch (const Failure&) {
    return "";  // describe_gpus() says why
  }
}

std::string describe_gpus() {
  const int version = driver_cuda_version();
  const std::string driver =
      version == 0 ? "driver: none\n" : "driver: CUDA " + cuda_version_text(version) + "\n";
  if constexpr (kWithCuda) return driver + "build: CPU and CUDA\n" + cuda::describe_devices();
  std::string text = driver + "build: CPU only, without CUDA\n";
  if (version == 0) return text;
  return concatenate(text, "mismatch: this machine has an NVIDIA driver", kBuiltWithoutCuda, "\n");
}

}  // namespace

Target find_target(DeviceId device, int64_t threads) {
  const ForcedFamilies forced = forced_families();
  if (device.is_gpu) {
    return GpuTarget{
        .gpu = query_gpu(device), .forced_family = forced.gpu, .decode_asked = forced.decode};
  }
  return CpuInfo{.instruction_set = choose_instruction_set(forced.cpu),
                 .threads = std::min(threads > 0 ? threads : cpu::default_threads(), kMostThreads)};
}

std::string describe_machine() {
  return concatenate("kernels: ", list_instruction_sets(), list_gpu_families(),
                     "\ncpu threads: ", cpu::default_threads(), "\n", describe_gpus());
}

}  // namespace attentile::api
