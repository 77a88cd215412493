/* V:N:M matrices in C. Include <attentile/attentile.h>, not this file. */
#pragma once

#include "attentile/detail/basics.h"

/* A batch of matrices of R rows and K = `width` columns, cut into blocks of v x m. A block keeps 4
 * of its columns, and each of its rows keeps 2 of those. The last blocks may be smaller, and keep
 * as many as they have. So a row has
 *
 *   groups = ceil(K / m),  gathered = K / m * 4 + min(K % m, 4),  kept = K / m * 2 + min(K % m, 2).
 *
 * Group g of a row is described by bits 4 * (g % 8) and up of word g / 8 of `positions`: two
 * numbers of two bits, p0 < p1, the lower first. Value 2 * g + i lies in the column that entry
 * 4 * g + pi of `columns` names. Bits past the last group are ignored.
 *
 * If `positions` is absent the matrix is dense: `values` is [..., R, K], and `columns`, `width`,
 * `v` and `m` are ignored. Argument structs embed this one, so its layout is final. */
typedef struct attentile_vnm_matrix {
  attentile_tensor values;    /* [..., R, kept] */
  attentile_tensor positions; /* [..., R, ceil(groups / 8)], int32 */
  attentile_tensor columns;   /* [..., ceil(R / v), gathered], int32: ascending; unread if m is 4 */
  int64_t width;              /* below 2^31 */
  int64_t v;                  /* at least 1 */
  int64_t m;                  /* at least 4 */
  int32_t transposed;         /* the call sees the transpose, [..., K, R] */
  int32_t reserved;           /* 0 */
} attentile_vnm_matrix;

/* In every call, the batch axes of what it reads broadcast, and what it writes has exactly the
 * broadcast ones. All values have one type. Every call is deterministic. */
typedef struct attentile_vnm_conversion_args {
  size_t size;
  attentile_vnm_matrix source;
  attentile_vnm_matrix target;
} attentile_vnm_conversion_args;

/* Writes all three tensors of `target` from a dense `source`. A block keeps the columns with the
 * largest sums of magnitudes, and a row its largest magnitudes among them. Ties go to the lowest
 * column, and NaN counts as largest. */
ATTENTILE_DECLARE_PASS(attentile_vnm_prune, const attentile_vnm_conversion_args* args);
ATTENTILE_DECLARE_RESULT(attentile_vnm_prune, attentile_vnm_conversion_args);

/* Writes target.values. Exactly one side is dense: a dense target gets zeros where nothing is kept,
 * and a V:N:M target gets the elements at its own pattern. Each way is the other's gradient. */
ATTENTILE_DECLARE_PASS(attentile_vnm_convert, const attentile_vnm_conversion_args* args);
ATTENTILE_DECLARE_RESULT(attentile_vnm_convert, attentile_vnm_conversion_args);

/* out = a b, where at least one of the three is V:N:M. If `out` is, only the elements at its
 * pattern are written. The gradients are products too: that of a.values is grad_out b^T at a's
 * pattern, and that of b.values is a^T grad_out at b's. */
typedef struct attentile_vnm_product_args {
  size_t size;
  attentile_vnm_matrix a;
  attentile_vnm_matrix b;
  attentile_vnm_matrix out;
} attentile_vnm_product_args;

ATTENTILE_DECLARE_PASS(attentile_vnm_product, const attentile_vnm_product_args* args);
ATTENTILE_DECLARE_RESULT(attentile_vnm_product, attentile_vnm_product_args);
