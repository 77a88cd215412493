// XLA's custom call for every pass of the library.
//
// Python fills in a call's C structs while JAX traces it, and they arrive here as an attribute.
// They lack only what is not known until the call runs: the addresses and the device.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <string_view>

#include "attentile/attentile.h"
#include "xla.hpp"

namespace attentile::jax {
namespace {

using Pass = attentile_status (*)(const std::byte* structs, const attentile_context* context);

template <typename Args>
attentile_status run(attentile_status (*forward)(const Args*, const attentile_context*),
                     const std::byte* structs, const attentile_context* context) {
  return forward(reinterpret_cast<const Args*>(structs), context);
}

template <typename Args, typename Gradients>
attentile_status run(attentile_status (*backward)(const Args*, const Gradients*,
                                                  const attentile_context*),
                     const std::byte* structs, const attentile_context* context) {
  const auto* const args = reinterpret_cast<const Args*>(structs);
  return backward(args, reinterpret_cast<const Gradients*>(structs + args->size), context);
}

struct NamedPass {
  std::string_view name;
  Pass run;
};

#define ATTENTILE_PASS(name)                                         \
  NamedPass {                                                        \
#name, [](auto... all) { return run(attentile_##name, all...); } \
  }
constexpr std::array kPasses = {
    ATTENTILE_PASS(attention),        ATTENTILE_PASS(attention_backward),
    ATTENTILE_PASS(linear_attention), ATTENTILE_PASS(linear_attention_backward),
    ATTENTILE_PASS(delta_rule),       ATTENTILE_PASS(delta_rule_backward)};
#undef ATTENTILE_PASS

xla::Code code_of(attentile_status status) {
  switch (status) {
    case ATTENTILE_INVALID_ARGUMENT:
    case ATTENTILE_INVALID_TYPE:
      return xla::Code::invalid_argument;
    case ATTENTILE_UNSUPPORTED:
      return xla::Code::unimplemented;
    case ATTENTILE_OUT_OF_MEMORY:
      return xla::Code::resource_exhausted;
    default:
      return xla::Code::internal;
  }
}

class Call {
 public:
  explicit Call(const xla::CallFrame& frame) : frame_(frame), api_(*frame.api) {
    context_.size = sizeof(context_);
  }

  // The library's own threads do the work, as many as XLA has. This thread is often one of XLA's,
  // and waiting there for others of that pool could wait for ever.
  xla::Error* on_cpu() {
    xla::Query<int64_t*> threads{.context = frame_.context, .value = &context_.threads};
    discard(api_.thread_count(&threads));  // without a pool, the library's default stays
    return run(ATTENTILE_CPU, 0);
  }

  xla::Error* on_gpu_with_workspace() {
    const xla::Buffer& workspace = *frame_.results.items[frame_.results.count - 1];
    context_.workspace = workspace.data;
    context_.workspace_bytes = static_cast<size_t>(workspace.shape[0]);
    return on_gpu();
  }

  xla::Error* on_gpu_with_allocator() {
    context_.allocate = allocate_workspace;
    context_.allocator = this;
    xla::Error* const error = on_gpu();
    // The kernels may not have run yet, but XLA reuses memory only in the order of its stream.
    if (workspace_.data != nullptr) discard(api_.free(&workspace_));
    return error;
  }

 private:
  static constexpr size_t kMostBytes = 8 << 10;

  xla::Error* on_gpu() {
    xla::Query<void*> stream{.context = frame_.context};
    if (xla::Error* const error = api_.stream(&stream)) return error;
    xla::Query<int32_t> device{.context = frame_.context};
    if (xla::Error* const error = api_.device_ordinal(&device)) return error;
    context_.stream = stream.value;
    return run(ATTENTILE_CUDA, device.value);
  }

  static void* allocate_workspace(size_t bytes, void* call) {
    Call& self = *static_cast<Call*>(call);
    xla::Allocate request{.context = self.frame_.context, .bytes = bytes};
    self.discard(self.api_.allocate(&request));  // for null, the library reports the size
    self.workspace_ = {.context = request.context, .bytes = bytes, .data = request.data};
    return request.data;
  }

  void discard(xla::Error* error) const {
    xla::DestroyError request{.error = error};
    if (error != nullptr) api_.destroy_error(&request);
  }

  xla::Error* fail(xla::Code code, const char* message) const {
    xla::CreateError request{.message = message, .code = code};
    return api_.create_error(&request);
  }

  std::span<const int64_t> words(int attribute) const {
    const auto& array = *static_cast<const xla::Array*>(frame_.attributes.items[attribute]);
    return {static_cast<const int64_t*>(array.data), array.size};
  }

  xla::Error* run(attentile_device_type device_type, int32_t device_index) {
    // The attributes are `function`, `places` (the offset of each buffer's tensor) and `structs`.
    const auto& function = *static_cast<const xla::String*>(frame_.attributes.items[0]);
    const std::span places = words(1), described = words(2);
    const auto* const pass = std::ranges::find(
        kPasses, std::string_view(function.data, function.size), &NamedPass::name);
    if (pass == kPasses.end() || described.size_bytes() > kMostBytes) {
      return fail(xla::Code::unimplemented, "a later release of attentile_jax made this call");
    }

    alignas(attentile_tensor) std::byte structs[kMostBytes];
    std::memcpy(structs, described.data(), described.size_bytes());
    auto place = places.begin();
    for (const xla::Buffers* buffers : {&frame_.arguments, &frame_.results}) {
      for (const xla::Buffer* buffer : std::span(buffers->items, buffers->count)) {
        if (place == places.end()) break;  // the workspace is no tensor
        auto& tensor = *reinterpret_cast<attentile_tensor*>(structs + *place++);
        tensor.data = buffer->data;
        tensor.device_type = device_type;
        tensor.device_index = device_index;
      }
    }
    const attentile_status status = pass->run(structs, &context_);
    return status == ATTENTILE_OK ? nullptr : fail(code_of(status), attentile_last_error());
  }

  const xla::CallFrame& frame_;
  const xla::Api& api_;
  attentile_context context_{};
  xla::Free workspace_{};
};

// XLA asks for a handler's version and traits by calling it.
bool answered_as_query(const xla::CallFrame& frame, uint32_t traits = 0) {
  xla::Extension* const extension = frame.header.extension;
  if (extension == nullptr || extension->type != xla::Extension::kMetadata) return false;
  xla::Metadata& metadata = *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata;
  metadata = {.size = metadata.size, .version = {}, .traits = traits, .state_type = 0};
  return true;
}

}  // namespace

ATTENTILE_API xla::Error* attentile_jax_on_cpu(const xla::CallFrame* frame) {
  return answered_as_query(*frame) ? nullptr : Call(*frame).on_cpu();
}

// Not for command buffers, since a replay would use a workspace that has been freed.
ATTENTILE_API xla::Error* attentile_jax_on_gpu(const xla::CallFrame* frame) {
  return answered_as_query(*frame) ? nullptr : Call(*frame).on_gpu_with_allocator();
}

ATTENTILE_API xla::Error* attentile_jax_with_workspace(const xla::CallFrame* frame) {
  if (answered_as_query(*frame, xla::Metadata::kFitsCommandBuffers)) return nullptr;
  return Call(*frame).on_gpu_with_workspace();
}

}  // namespace attentile::jax
