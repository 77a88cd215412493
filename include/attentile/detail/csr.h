/* Batched CSR matrices in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

/* A batch of sparse matrices [..., rows, columns], each with its own number of entries. The items'
 * rows are numbered one after another, and row r holds the entries from row_offsets[r] to
 * row_offsets[r + 1] - 1. Elements of `columns` and `values` past the last offset are ignored.
 *
 * In an input, both index tensors are int32 or int64, and a row's columns may be unsorted and may
 * repeat, in which case their values add. A result has int64 offsets, and int32 columns that
 * increase along each row. Argument structs embed this one, so its layout is final. */
typedef struct attentile_csr {
  attentile_tensor row_offsets; /* [items * rows + 1]: starts at 0 and never decreases */
  attentile_tensor columns;     /* [capacity] */
  attentile_tensor values;      /* [capacity] */
  int64_t rank;                 /* 2 or more */
  int64_t shape[ATTENTILE_MAX_RANK];
} attentile_csr;

/* Fill in one member and leave the other zero. */
typedef struct attentile_csr_or_dense {
  attentile_csr csr;
  attentile_tensor dense;
} attentile_csr_or_dense;

/* A sparse result of unknown size takes two calls. The one named _count writes out.csr.row_offsets
 * and ignores the other two tensors. The caller then makes room for the entries, and the second
 * call reads those offsets and writes the columns and the values.
 *
 * A call that writes row offsets stores their last in `*entries`, in host memory, unless that is
 * NULL. On a GPU it waits for the stream to do so, and then refuses bad indices as the CPU always
 * does. No other call waits: there, bad indices give offsets of -1 and values of NaN.
 *
 * Describing a tensor of out.csr with _result also sets out.csr's rank and shape. The columns and
 * the values get room for `*entries`, or for a's capacity where a sparse `a` is converted. */

/* Each gradient has the shape and type of its matrix's `dense` or `values`. */
typedef struct attentile_csr_gradients {
  size_t size;
  attentile_tensor out; /* given */
  /* Results, each optional. They are overwritten, and summed over the axes that broadcast. */
  attentile_tensor a;
  attentile_tensor b;
} attentile_csr_gradients;

/* out = a, or its transpose.
 *
 *   dense to CSR        keeps what is not zero; takes two calls
 *   CSR to dense
 *   CSR or COO to CSR   sorts, and adds duplicates; one call, and out needs a's capacity */
typedef struct attentile_csr_convert_args {
  size_t size;
  attentile_csr_or_dense a;
  attentile_csr_or_dense out;
  /* For COO: [rank, capacity], int32 or int64, in place of a.csr's row_offsets and columns. */
  attentile_tensor coordinates;
  int64_t* entries;
  int32_t transpose;
  int32_t reserved; /* 0 */
} attentile_csr_convert_args;

/* out = a @ b for each item. Batch axes of size 1 broadcast. If both are CSR then so is out, which
 * takes two calls and holds every position that a product reaches, even if the sum is zero. If one
 * is dense then so is out. Every pass is deterministic. */
typedef struct attentile_csr_bmm_args {
  size_t size;
  attentile_csr_or_dense a;   /* [..., M, K] */
  attentile_csr_or_dense b;   /* [..., K, N] */
  attentile_csr_or_dense out; /* [..., M, N] */
  int64_t* entries;
} attentile_csr_bmm_args;

ATTENTILE_DECLARE_PASS(attentile_csr_convert_count, const attentile_csr_convert_args* args);
ATTENTILE_DECLARE_PASS(attentile_csr_convert, const attentile_csr_convert_args* args);
ATTENTILE_DECLARE_RESULT(attentile_csr_convert, attentile_csr_convert_args);
ATTENTILE_DECLARE_PASS(attentile_csr_bmm_count, const attentile_csr_bmm_args* args);
ATTENTILE_DECLARE_PASS(attentile_csr_bmm, const attentile_csr_bmm_args* args);
ATTENTILE_DECLARE_RESULT(attentile_csr_bmm, attentile_csr_bmm_args);

/* `args` is the forward call's. Of `out` they read only a sparse result's indices and shape; a
 * dense one may be left zero. */
ATTENTILE_DECLARE_PASS(attentile_csr_convert_backward, const attentile_csr_convert_args* args,
                       const attentile_csr_gradients* gradients);
ATTENTILE_DECLARE_PASS(attentile_csr_bmm_backward, const attentile_csr_bmm_args* args,
                       const attentile_csr_gradients* gradients);
