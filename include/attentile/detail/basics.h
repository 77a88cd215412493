/* What every operation of the C ABI shares. Include <attentile/attentile.h>, not this file. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ATTENTILE_LINKAGE extern "C"
#else
#define ATTENTILE_LINKAGE
#endif

#if defined(__GNUC__)
#define ATTENTILE_API ATTENTILE_LINKAGE __attribute__((visibility("default")))
#else
#define ATTENTILE_API ATTENTILE_LINKAGE
#endif

/* ---- Status ---------------------------------------------------------------------------------- */

typedef enum attentile_status {
  ATTENTILE_OK = 0,
  ATTENTILE_INVALID_ARGUMENT = 1,    /* a shape, stride, device, pointer or option is wrong */
  ATTENTILE_INVALID_TYPE = 2,        /* an element type is wrong */
  ATTENTILE_UNSUPPORTED = 3,         /* the call is valid, but no kernel on this device takes it */
  ATTENTILE_WORKSPACE_TOO_SMALL = 4, /* see the operation's _workspace function */
  ATTENTILE_OUT_OF_MEMORY = 5,
  ATTENTILE_DEVICE_ERROR = 6, /* the CUDA runtime reported a failure */
  ATTENTILE_INTERNAL_ERROR = 7
} attentile_status;

/* The message of this thread's latest failure. Valid until the thread's next call. */
ATTENTILE_API const char* attentile_last_error(void);

/* "major.minor.patch" */
ATTENTILE_API const char* attentile_version(void);

/* Lines of "name: value" on how the library was built and what it finds on this machine. Valid
 * until the thread's next call. */
ATTENTILE_API attentile_status attentile_info(const char** text);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum attentile_dtype {
  ATTENTILE_ABSENT = 0, /* an optional tensor that is not given */
  ATTENTILE_FLOAT32 = 1,
  ATTENTILE_FLOAT16 = 2,
  ATTENTILE_BFLOAT16 = 3,
  ATTENTILE_FLOAT64 = 4,
  ATTENTILE_BOOL = 5, /* one byte; any value but 0 is true */
  ATTENTILE_INT32 = 6,
  ATTENTILE_INT64 = 7,
  ATTENTILE_FLOAT8_E4M3FN = 8 /* only for the caches of attentile_attention_with_cache */
} attentile_dtype;

typedef enum attentile_device_type { ATTENTILE_CPU = 0, ATTENTILE_CUDA = 1 } attentile_device_type;

#define ATTENTILE_MAX_RANK 8

/* A view of the caller's memory. Argument structs embed it, so its layout is final and it is the
 * one struct with no `size`. */
typedef struct attentile_tensor {
  void* data;           /* the element whose indices are all 0; may be NULL if there is none */
  int32_t dtype;        /* attentile_dtype */
  int32_t device_type;  /* attentile_device_type; all tensors of a call share one device */
  int32_t device_index; /* the CUDA device; it need not be the current one */
  int32_t rank;
  int64_t shape[ATTENTILE_MAX_RANK];
  int64_t strides[ATTENTILE_MAX_RANK]; /* in elements; may be negative, and zero in an input */
} attentile_tensor;

/* ---- Where a call runs ----------------------------------------------------------------------- */

/* Runs the workers numbered begin to end - 1, one after another. */
typedef void (*attentile_task)(int64_t begin, int64_t end, void* task_data);

/* Must call `task` on disjoint ranges that cover [0, count), best one worker a thread, and return
 * when all have finished. Workers never wait for each other, so any order is correct. */
typedef void (*attentile_parallel_for)(int64_t count, attentile_task task, void* task_data,
                                       void* pool);

/* Returns scratch memory as `workspace` describes it, or NULL if there is none to be had. */
typedef void* (*attentile_allocate)(size_t bytes, void* allocator);

/* A NULL context stands for a zeroed one. */
typedef struct attentile_context {
  size_t size;
  /* Scratch memory on the tensors' device, at any alignment and with any contents, that no other
   * call uses meanwhile. On the CPU it may be NULL, and the call then allocates its own. */
  void* workspace;
  size_t workspace_bytes;
  void* stream;                        /* cudaStream_t */
  attentile_parallel_for parallel_for; /* NULL: the library's own threads */
  void* pool;                          /* passed to parallel_for */
  int64_t threads;                     /* at most this many CPU workers; 0: one for each core */
  /* If `workspace` is NULL, a call that needs one asks this for it, once. That spares the caller
   * the _workspace function, which plans the call a second time. The memory stays the caller's. */
  attentile_allocate allocate;
  void* allocator; /* passed to allocate */
} attentile_context;

/* Each pass of an operation has three functions, which all take its structs and then a context.
 *
 *   name            runs it.
 *   name_workspace  gives the workspace that the same call needs. Of the data pointers only the
 *                   alignment matters.
 *   name_explain    describes how the same call would run, without running it. The text is valid
 *                   until the thread's next call. */
#define ATTENTILE_DECLARE_PASS(name, ...)                                                        \
  ATTENTILE_API attentile_status name(__VA_ARGS__, const attentile_context* context);            \
  ATTENTILE_API attentile_status name##_workspace(__VA_ARGS__, const attentile_context* context, \
                                                  size_t* bytes);                                \
  ATTENTILE_API attentile_status name##_explain(__VA_ARGS__, const attentile_context* context,   \
                                                const char** text)

/* name_result(&args, &args.out) describes one result, given the inputs and options in `args`. It
 * fills in all of that member but `data`, with strides that leave no gaps, so the caller allocates
 * as many elements as the shape has. Inputs that do not fit together are left for the pass, or its
 * workspace function, to refuse. */
#define ATTENTILE_DECLARE_RESULT(name, Args) \
  ATTENTILE_API attentile_status name##_result(struct Args* args, attentile_tensor* result)

/* Describes the gradient of a tensor in the same way. It keeps the tensor's memory order. */
ATTENTILE_API attentile_status attentile_gradient_result(const attentile_tensor* tensor,
                                                         attentile_tensor* gradient);
