#include "base/api/context.hpp"

#include <cstdlib>
#include <utility>

#include "base/api/target.hpp"
#include "base/failure.hpp"
#include "base/validation/sized_struct.hpp"
#include "base/workspace.hpp"

namespace attentile::api {
namespace {

attentile_context read_context(const attentile_context* given) {
  if (given == nullptr) return {};
  constexpr StructFormat kFormat = {
      .name = "context", .least_bytes = sizeof(size_t), .tensors_begin = 0, .tensors_end = 0};
  const attentile_context context = read_sized_struct(given, kFormat);
  if (context.threads < 0) {
    fail(Fault::invalid_argument, "threads is ", context.threads,
         "; expected a limit, or 0 for one thread a core");
  }
  return context;
}

void* require_memory(void* workspace, int64_t bytes) {
  if (workspace != nullptr) return workspace;
  fail(Fault::out_of_memory, "could not allocate a workspace of ", bytes, " bytes");
}

}  // namespace

int64_t workspace_to_ask_for(int64_t planned_bytes) {
  return planned_bytes == 0 ? 0 : planned_bytes + kWorkspaceAlignment;
}

Context::Context(const attentile_context* given, DeviceId device)
    : given_(read_context(given)), device_(device), target_(find_target(device, given_.threads)) {}

void Context::Free::operator()(void* memory) const { std::free(memory); }

std::byte* Context::claim_workspace(int64_t planned_bytes, const CallMemory& memory) {
  const int64_t needed = workspace_to_ask_for(planned_bytes);
  void* workspace = given_.workspace;
  size_t available = workspace == nullptr ? 0 : given_.workspace_bytes;
  if (workspace == nullptr && given_.allocate != nullptr && needed > 0) {
    available = static_cast<size_t>(needed);
    workspace = require_memory(given_.allocate(available, given_.allocator), needed);
  }
  const bool allocates = workspace == nullptr && !device_.is_gpu;
  if (!allocates && std::cmp_less(available, needed)) {
    fail(Fault::workspace_too_small, "the workspace has ", available, " bytes; expected at least ",
         needed);
  }
  memory.check_addresses(workspace, needed);
  if (needed == 0) return nullptr;

  auto space = static_cast<size_t>(needed);
  if (allocates) {
    own_workspace_.reset(std::malloc(space));
    workspace = require_memory(own_workspace_.get(), needed);
  }
  return static_cast<std::byte*>(
      std::align(kWorkspaceAlignment, static_cast<size_t>(planned_bytes), workspace, space));
}

}  // namespace attentile::api
