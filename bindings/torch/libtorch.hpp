// The part of libtorch's stable ABI that the binding uses, as PyTorch 2.10 defines it.
//
// The functions are looked up when the binding is loaded, so it builds without PyTorch, and one
// build serves every release.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attentile/attentile.h"

namespace attentile::torch {

// One argument or result of an operator. Whoever takes it from the stack owns what it points to.
// An optional is null, or points to another of these that came from `new`.
using StackValue = uint64_t;
using Kernel = void (*)(StackValue* stack, uint64_t arguments, uint64_t results);

using TensorHandle = struct OpaqueTensor*;
using ListHandle = struct OpaqueList*;
using StringHandle = struct OpaqueString*;
using LibraryHandle = struct OpaqueLibrary*;

inline constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;

// All but the constants return 0 for success.
#define ATTENTILE_LIBTORCH_CPU(X)                                                         \
  X(aoti_torch_empty_strided, int64_t rank, const int64_t* shape, const int64_t* strides, \
    int32_t dtype, int32_t device_type, int32_t device_index, TensorHandle*)              \
  X(aoti_torch__reinterpret_tensor, TensorHandle, int64_t rank, const int64_t* shape,     \
    const int64_t* strides, int64_t added_offset, TensorHandle*)                          \
  X(aoti_torch_delete_tensor_object, TensorHandle)                                        \
  X(aoti_torch_get_data_ptr, TensorHandle, void**)                                        \
  X(aoti_torch_get_dim, TensorHandle, int64_t*)                                           \
  X(aoti_torch_get_sizes, TensorHandle, int64_t**)                                        \
  X(aoti_torch_get_strides, TensorHandle, int64_t**)                                      \
  X(aoti_torch_get_dtype, TensorHandle, int32_t*)                                         \
  X(aoti_torch_get_device_type, TensorHandle, int32_t*)                                   \
  X(aoti_torch_get_device_index, TensorHandle, int32_t*)                                  \
  X(aoti_torch_get_storage_size, TensorHandle, int64_t*)                                  \
  X(aoti_torch_get_storage_offset, TensorHandle, int64_t*)                                \
  X(aoti_torch_cpu_bmm_out, TensorHandle out, TensorHandle left, TensorHandle right)      \
  X(aoti_torch_library_init_impl, const char* space, const char* key, const char* file,   \
    uint32_t line, LibraryHandle*)                                                        \
  X(torch_library_impl, LibraryHandle, const char* name, Kernel, uint64_t abi_version)    \
  X(torch_list_size, ListHandle, size_t*)                                                 \
  X(torch_list_get_item, ListHandle, size_t index, StackValue*)                           \
  X(torch_delete_list, ListHandle)                                                        \
  X(torch_new_string_handle, const char* text, size_t length, StringHandle*)              \
  X(torch_get_num_threads, uint32_t*)                                                     \
  X(torch_parallel_for, int64_t begin, int64_t end, int64_t grain,                        \
    void (*)(int64_t, int64_t, void*), void*)                                             \
  X(aoti_torch_device_type_cpu, void)                                                     \
  X(aoti_torch_device_type_cuda, void)                                                    \
  X(aoti_torch_dtype_float32, void)                                                       \
  X(aoti_torch_dtype_float16, void)                                                       \
  X(aoti_torch_dtype_bfloat16, void)                                                      \
  X(aoti_torch_dtype_float64, void)                                                       \
  X(aoti_torch_dtype_float8_e4m3fn, void)                                                 \
  X(aoti_torch_dtype_bool, void)                                                          \
  X(aoti_torch_dtype_int32, void)                                                         \
  X(aoti_torch_dtype_int64, void)                                                         \
  X(aoti_torch_dtype_uint8, void)

// Null in a PyTorch without CUDA.
#define ATTENTILE_LIBTORCH_CUDA(X)                                           \
  X(aoti_torch_get_current_cuda_stream, int32_t device_index, void** stream) \
  X(aoti_torch_cuda_bmm_out, TensorHandle out, TensorHandle left, TensorHandle right)

struct Libtorch {
#define ATTENTILE_POINTER(name, ...) int32_t (*name)(__VA_ARGS__);
  ATTENTILE_LIBTORCH_CPU(ATTENTILE_POINTER)
  ATTENTILE_LIBTORCH_CUDA(ATTENTILE_POINTER)
#undef ATTENTILE_POINTER
};

// Exported, so that tests can replace its first member and see every allocation.
ATTENTILE_API Libtorch attentile_libtorch;
inline Libtorch& libtorch = attentile_libtorch;

// Finds the functions in the libtorch that the process has loaded. Returns the name of one that it
// lacks, or null.
const char* find_libtorch();

}  // namespace attentile::torch
