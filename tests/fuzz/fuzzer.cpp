// A libFuzzer target for the C ABI. Whatever the arguments, a call must end in a status.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <string_view>
#include <vector>

#include "call.hpp"

namespace attentile::fuzz {
namespace {

void require(bool condition, const EntryPoints& pass, const char* expectation) {
  if (condition) return;
  std::cerr << pass.name << ": " << expectation << ". The last error: " << attentile_last_error()
            << '\n';
  std::abort();
}

attentile_status checked(attentile_status status, const EntryPoints& pass) {
  require(status >= ATTENTILE_OK && status < ATTENTILE_DEVICE_ERROR, pass,
          "the status must put the fault in the arguments");
  return status;
}

// A small, valid call runs in exactly the workspace that it asks for.
void run(const Call& call, attentile_context context) {
  for (const EntryPoints& pass : call.passes()) {
    require(pass.workspace(&context, &context.workspace_bytes) == ATTENTILE_OK, pass,
            "a valid call must be planned");
    std::vector<std::byte> workspace(context.workspace_bytes, std::byte{0xff});
    context.workspace = workspace.data();
    require(pass.run(&context) == ATTENTILE_OK, pass, "a valid call must run");
  }
}

void plan(const EntryPoints& pass, attentile_context context, Choices& choose) {
  const char* text = nullptr;
  const attentile_status status = checked(pass.workspace(&context, &context.workspace_bytes), pass);
  require(pass.explain(&context, &text) == status, pass, "_explain must agree with _workspace");
  if (status != ATTENTILE_OK) {
    require(pass.run(&context) == status, pass, "the call must fail as _workspace does");
    return;
  }
  require(context.workspace_bytes <= std::numeric_limits<int64_t>::max(), pass,
          "the workspace's size must not be negative");
  if (choose.seldom()) {
    require(pass.workspace(&context, nullptr) == ATTENTILE_INVALID_ARGUMENT &&
                pass.explain(&context, nullptr) == ATTENTILE_INVALID_ARGUMENT,
            pass, "an answer needs a place");
    return;
  }
  // On the CPU it would use the made-up addresses.
  if (std::string_view(text).find("\ndevice: cuda") == std::string_view::npos) return;
  context.workspace = std::bit_cast<void*>(choose.seldom() ? choose.any_integer() : int64_t{4096});
  checked(pass.run(&context), pass);
}

}  // namespace
}  // namespace attentile::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace attentile::fuzz;
  const size_t head_bytes = std::min<size_t>(size, 12);
  Choices choose({data, head_bytes});
  const int64_t operation = choose.below(Call::operations());
  // Running takes a hundred times as long as planning. A hash decides, so that the mutants of an
  // input that ran seldom do.
  const std::string_view all(reinterpret_cast<const char*>(data), size);
  const bool runs = std::hash<std::string_view>{}(all) % 128 == 0;
  Call call(operation, runs ? Call::Kind::runnable : Call::Kind::planned,
            {data + head_bytes, size - head_bytes});
  attentile_context context{};
  context.size = sizeof context;
  context.threads = !runs && choose.seldom() ? choose.any_integer() : 1 + choose.below(6);
  if (runs) {
    run(call, context);
    return 0;
  }
  for (int64_t faults = choose.one_of({0, 0, 1, 1, 2, 4}); faults > 0; --faults) call.damage();
  for (const EntryPoints& pass : call.passes()) plan(pass, context, call.choose);
  // Most tensors are no results, and each refusal builds a message.
  if (!choose.seldom()) return 0;
  for (const Described& each : call.describe_results()) checked(each.status, call.passes().front());
  return 0;
}
