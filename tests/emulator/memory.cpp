// Shared memory, and the rules of alignment.
#include <algorithm>
#include <cstring>

#include "base/failure.hpp"
#include "emulator/machine.hpp"
#include "shared_memory.hpp"

namespace {

constexpr size_t kGuardBytes = 4096;
constexpr size_t kAllBytes = attentile::emulator::kMostSharedBytes + kGuardBytes;

}  // namespace

// The names under which kernels declare their dynamic shared memory.
namespace attentile::cuda {
alignas(1024) thread_local unsigned char bytes[kAllBytes];
namespace portable {
extern thread_local unsigned char portable_bytes[kAllBytes]
    __attribute__((alias("_ZN9attentile4cuda5bytesE")));
}
}  // namespace attentile::cuda

namespace attentile::emulator {
namespace {

constexpr unsigned char kGuardValue = 0xfe;
// As on a card, which keeps the first kilobyte for itself.
constexpr uint32_t kFirstAddress = 1024;

std::byte* first_byte = nullptr;
size_t handed_out = 0;

}  // namespace

void hand_out_shared_memory(size_t bytes) {
  first_byte = reinterpret_cast<std::byte*>(cuda::bytes);
  handed_out = bytes;
  poison(first_byte, bytes);
  std::memset(first_byte + bytes, kGuardValue, kGuardBytes);
}

bool wrote_past_shared_memory() {
  return std::any_of(first_byte + handed_out, first_byte + handed_out + kGuardBytes,
                     [](std::byte value) { return value != std::byte{kGuardValue}; });
}

// Static __shared__ variables lie around the dynamic memory, in the same thread-local block.
uint32_t shared_address_of(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const std::byte*>(pointer) - first_byte) + kFirstAddress;
}

std::byte* shared_memory(uint32_t address, size_t bytes, size_t alignment) {
  const size_t offset = address - kFirstAddress;
  if (offset < kAllBytes && offset + bytes > handed_out) {
    fault(concatenate(bytes, " bytes at ", offset, " of ", handed_out, " in shared memory"));
  }
  std::byte* const pointer = first_byte + static_cast<int32_t>(offset);
  require_alignment(pointer, alignment);
  return pointer;
}

void require_alignment(const void* pointer, size_t alignment) {
  if ((reinterpret_cast<uintptr_t>(pointer) & (alignment - 1)) != 0) {
    fault(concatenate("an address is no multiple of ", alignment));
  }
}

void poison(void* memory, size_t bytes) { std::memset(memory, 0xff, bytes); }

struct SourceLocation {
  const char* file;
  uint32_t line;
};

// What -fsanitize=alignment calls. A card faults on a misaligned access, so the emulator does too.
void report_misalignment(const SourceLocation* where) asm("__ubsan_handle_type_mismatch_v1");

void report_misalignment(const SourceLocation* where) {
  fault(concatenate("a misaligned access at ", where->file, ":", where->line));
}

}  // namespace attentile::emulator
