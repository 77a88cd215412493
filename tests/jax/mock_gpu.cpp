// Stands in for XLA's GPU runtime, so that the binding's GPU handler can run on the emulator.
// It uses jaxlib's own header, and so also checks the binding's copy of those layouts.
#include <xla/ffi/api/c_api.h>

#include <cstdlib>
#include <cstring>

#include "xla.hpp"

namespace xla = attentile::xla;

#define SAME_PLACE(Ours, ours, Theirs, theirs)                                     \
  static_assert(offsetof(xla::Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(xla::Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))
// XLA refuses a struct that is shorter than it expects.
#define SAME_END(Ours, ours, Theirs, theirs) \
  SAME_PLACE(Ours, ours, Theirs, theirs);    \
  static_assert(sizeof(xla::Ours) >= XLA_FFI_##Theirs##_STRUCT_SIZE)

static_assert(xla::kMajorVersion == XLA_FFI_API_MAJOR && xla::kMinorVersion <= XLA_FFI_API_MINOR);
static_assert(xla::Extension::kMetadata == XLA_FFI_Extension_Metadata);
static_assert(xla::Metadata::kFitsCommandBuffers ==
              XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
static_assert(int(xla::Code::invalid_argument) == XLA_FFI_Error_Code_INVALID_ARGUMENT);
static_assert(int(xla::Code::resource_exhausted) == XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
static_assert(int(xla::Code::unimplemented) == XLA_FFI_Error_Code_UNIMPLEMENTED);
static_assert(int(xla::Code::internal) == XLA_FFI_Error_Code_INTERNAL);
SAME_END(Version, minor, Api_Version, minor_version);
SAME_PLACE(Metadata, traits, Metadata, traits);
SAME_PLACE(Metadata, state_type, Metadata, state_type_id);
SAME_PLACE(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME_PLACE(Buffer, data, Buffer, data);
SAME_PLACE(Buffer, shape, Buffer, dims);
SAME_PLACE(Buffers, count, Args, size);
SAME_PLACE(Buffers, items, Args, args);
SAME_PLACE(Buffers, items, Rets, rets);
SAME_PLACE(String, size, ByteSpan, len);
SAME_PLACE(Array, size, Array, size);
SAME_PLACE(Array, data, Array, data);
SAME_PLACE(Attributes, items, Attrs, attrs);
SAME_END(CreateError, code, Error_Create_Args, errc);
SAME_END(DestroyError, error, Error_Destroy_Args, error);
SAME_END(Query<void*>, value, Stream_Get_Args, stream);
SAME_END(Query<int32_t>, value, DeviceOrdinal_Get_Args, device_ordinal);
SAME_END(Query<int64_t*>, value, ThreadPool_NumThreads_Args, num_threads);
SAME_PLACE(Allocate, bytes, DeviceMemory_Allocate_Args, size);
SAME_END(Allocate, data, DeviceMemory_Allocate_Args, data);
SAME_END(Free, data, DeviceMemory_Free_Args, data);
SAME_PLACE(Api, create_error, Api, XLA_FFI_Error_Create);
SAME_PLACE(Api, destroy_error, Api, XLA_FFI_Error_Destroy);
SAME_PLACE(Api, stream, Api, XLA_FFI_Stream_Get);
SAME_PLACE(Api, allocate, Api, XLA_FFI_DeviceMemory_Allocate);
SAME_PLACE(Api, free, Api, XLA_FFI_DeviceMemory_Free);
SAME_PLACE(Api, thread_count, Api, XLA_FFI_ThreadPool_NumThreads);
SAME_PLACE(Api, device_ordinal, Api, XLA_FFI_DeviceOrdinal_Get);
SAME_PLACE(CallFrame, api, CallFrame, api);
SAME_PLACE(CallFrame, context, CallFrame, ctx);
SAME_PLACE(CallFrame, arguments, CallFrame, args);
SAME_PLACE(CallFrame, results, CallFrame, rets);
SAME_PLACE(CallFrame, attributes, CallFrame, attrs);

extern "C" {

XLA_FFI_Handler *on_gpu, *with_workspace;  // the binding's
size_t bytes_allocated, bytes_freed;
bool is_full;

static XLA_FFI_Error* mock(XLA_FFI_Handler* gpu_handler, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start != nullptr) return gpu_handler(frame);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = nullptr;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = 0;
    return nullptr;
  };
  // On the CPU, XLA's own function always fails.
  if (!is_full) {
    api.XLA_FFI_DeviceMemory_Allocate = [](auto* args) -> XLA_FFI_Error* {
      args->data = std::memset(std::malloc(args->size), 0xff, args->size);  // NaN in every type
      __atomic_add_fetch(&bytes_allocated, args->size, __ATOMIC_RELAXED);
      return nullptr;
    };
  }
  api.XLA_FFI_DeviceMemory_Free = [](XLA_FFI_DeviceMemory_Free_Args* args) -> XLA_FFI_Error* {
    std::free(args->data);
    __atomic_add_fetch(&bytes_freed, args->size, __ATOMIC_RELAXED);
    return nullptr;
  };
  XLA_FFI_CallFrame mocked = *frame;
  mocked.api = &api;
  return gpu_handler(&mocked);
}

XLA_FFI_Error* mock_on_gpu(XLA_FFI_CallFrame* frame) { return mock(on_gpu, frame); }
XLA_FFI_Error* mock_with_workspace(XLA_FFI_CallFrame* frame) { return mock(with_workspace, frame); }
}
