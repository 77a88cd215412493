// What Python calls directly: loading the binding, and finding the type of an error.
#include <utility>
#include <vector>

#include "call.hpp"

namespace attentile::torch {
namespace {

std::vector<Operator>& operators() {
  static std::vector<Operator> all;
  return all;
}

bool add_kernels(Overload overload, const char* suffix, const char* dispatch_key) {
  LibraryHandle library = nullptr;  // never deleted, so its kernels stay
  int32_t error =
      libtorch.aoti_torch_library_init_impl("attentile", dispatch_key, "attentile", 0, &library);
  for (const Operator& each : operators()) {
    const Kernel kernel = each.kernels[static_cast<size_t>(overload)];
    if (error != 0 || kernel == nullptr) continue;
    std::string name = each.name;
    if (name.find('.') == std::string::npos) name += suffix;
    error = libtorch.torch_library_impl(library, name.c_str(), kernel, kAbiVersion);
  }
  return error == 0;
}

}  // namespace

bool add_operator(const Operator& added) {
  operators().push_back(added);
  return true;
}

extern "C" {

// Registers the kernels with PyTorch. Returns what PyTorch lacks for that, or null.
ATTENTILE_API const char* attentile_torch_load() {
  if (const char* missing = find_libtorch()) return missing;
  const bool added = add_kernels(Overload::traced, "", "CompositeExplicitAutograd") &&
                     add_kernels(Overload::explain, ".explain", "CompositeExplicitAutograd") &&
                     add_kernels(Overload::eager, ".eager", "CPU") &&
                     add_kernels(Overload::eager, ".eager", "CUDA");
  return added ? nullptr : "room for attentile's operators";
}

// The schema of each operator's default overload, one on each line.
ATTENTILE_API const char* attentile_torch_schemas() {
  static const std::string schemas = [] {
    std::string text;
    for (const Operator& each : operators()) {
      Call call(each.name, Overload::traced, nullptr);
      each.steps(call);
      text += call.schema() + "\n";
    }
    return text;
  }();
  return schemas.c_str();
}

// The status of this thread's latest failure if that has this message, and otherwise 0.
ATTENTILE_API int attentile_torch_status_of(const char* message) {
  return status_of_failure(message);
}

}  // extern "C"
}  // namespace attentile::torch
