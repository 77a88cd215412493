#include "libtorch.hpp"

#include <dlfcn.h>

namespace attentile::torch {

Libtorch attentile_libtorch;

const char* find_libtorch() {
#define ATTENTILE_FIND(name, ...)                                                   \
  libtorch.name = reinterpret_cast<decltype(libtorch.name)>(dlsym(library, #name)); \
  if (libtorch.name == nullptr) return #name;

  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return "libtorch_cpu.so";
  ATTENTILE_LIBTORCH_CPU(ATTENTILE_FIND)
  library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  ATTENTILE_LIBTORCH_CUDA(ATTENTILE_FIND)
  return nullptr;
}

}  // namespace attentile::torch
