// The part of the binary interface of XLA's FFI that the binding uses.
//
// XLA refuses a handler that was built with newer headers than its own, and those headers come
// only with all of jaxlib. So the layouts of one version are declared here, and
// tests/jax/mock_gpu.cpp compares them with the installed jaxlib's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attentile::xla {

// JAX 0.10's. Later versions only append to its structs.
inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 3;

struct Context;
struct Error;  // null is success; whoever receives another must return or destroy it

enum class Code : int32_t {
  invalid_argument = 3,
  resource_exhausted = 8,
  unimplemented = 12,
  internal = 13
};

struct Extension {
  static constexpr int32_t kMetadata = 1;

  size_t size;
  int32_t type;
  Extension* next;
};

// The start of most structs.
struct Header {
  size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Header header{sizeof(Version)};
  int major = kMajorVersion;
  int minor = kMinorVersion;
};

struct Metadata {
  static constexpr uint32_t kFitsCommandBuffers = 1;

  size_t size;
  Version version;
  uint32_t traits;
  int64_t state_type;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  int32_t dtype;
  void* data;
  int64_t rank;
  int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  int32_t* kinds;
  Buffer** items;
};

struct String {
  const char* data;
  size_t size;
};

struct Array {
  int32_t dtype;
  size_t size;
  const void* data;
};

// In the order of their names.
struct Attributes {
  Header header;
  int64_t count;
  int32_t* kinds;
  String** names;
  void** items;
};

struct CreateError {
  Header header{sizeof(CreateError)};
  const char* message;
  Code code;
};

struct DestroyError {
  Header header{sizeof(DestroyError)};
  Error* error;
};

template <typename Value>
struct Query {
  Header header{sizeof(Query)};
  Context* context;
  Value value{};
};

struct Allocate {
  Header header{sizeof(Allocate)};
  Context* context;
  size_t bytes;
  size_t alignment = 1;
  void* data = nullptr;
};

struct Free {
  Header header{sizeof(Free)};
  Context* context;
  size_t bytes;
  void* data;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(CreateError*);
  void* unused_1;
  void (*destroy_error)(DestroyError*);
  void* unused_2;
  Error* (*stream)(Query<void*>*);
  void* unused_3[4];
  Error* (*allocate)(Allocate*);
  Error* (*free)(Free*);
  void* unused_4;
  Error* (*thread_count)(Query<int64_t*>*);
  void* unused_5[4];
  Error* (*device_ordinal)(Query<int32_t>*);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  int32_t stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace attentile::xla
