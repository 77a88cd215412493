// What Python calls directly: loading the binding, and finding the type of an error.
#include <vector>

#include "call.hpp"

namespace attentile::torch {
namespace {

std::vector<Operator>& operators() {
  static std::vector<Operator> all;
  return all;
}

bool add_kernel(const std::string& name, const char* dispatch_key, Kernel kernel) {
  LibraryHandle library = nullptr;  // never deleted, so its kernel stays
  return libtorch.aoti_torch_library_init_impl("attentile", dispatch_key, "", 0, &library) == 0 &&
         libtorch.torch_library_impl(library, name.c_str(), kernel, kAbiVersion) == 0;
}

}  // namespace

bool add_operator(const Operator& added) {
  operators().push_back(added);
  return true;
}

// Registers the kernels with PyTorch. Returns the name of what it lacks or refuses, or null.
ATTENTILE_API const char* attentile_torch_load() {
  if (const char* missing = find_libtorch()) return missing;
  for (const auto& [name, steps, eager, explain] : operators()) {
    const std::string eager_name = std::string(name) + (explain == nullptr ? "" : ".eager");
    const bool added =
        add_kernel(eager_name, "CPU", eager) && add_kernel(eager_name, "CUDA", eager) &&
        (explain == nullptr ||
         add_kernel(std::string(name) + ".explain", "CompositeExplicitAutograd", explain));
    if (!added) return name;
  }
  return nullptr;
}

// The schema of each operator's default overload, one on each line.
ATTENTILE_API const char* attentile_torch_schemas() {
  static const std::string schemas = [] {
    std::string text;
    for (const Operator& each : operators()) {
      Call call(each.name, Overload::eager, nullptr);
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

}  // namespace attentile::torch
