/* attentile: attention kernels for CPUs and NVIDIA GPUs. This is the C99 ABI, with one
 * header for each operation.
 *
 * Zero every struct, set its `size` to its sizeof, then fill in what you need: zero always means
 * "absent" or "the default". Later releases only append fields, and take the fields that a caller's
 * shorter struct lacks as zero. Every function is thread-safe and checks its arguments before it
 * writes anything. */
#ifndef ATTENTILE_ATTENTILE_H_
#define ATTENTILE_ATTENTILE_H_

#include "attentile/detail/attention.h"
#include "attentile/detail/basics.h"
#include "attentile/detail/cache.h"
#include "attentile/detail/csr.h"
#include "attentile/detail/delta_rule.h"
#include "attentile/detail/linear_attention.h"
#include "attentile/detail/merge.h"
#include "attentile/detail/products.h"
#include "attentile/detail/sparse_attention.h"
#include "attentile/detail/sparse_scores.h"
#include "attentile/detail/sparse_select.h"
#include "attentile/detail/tangent.h"
#include "attentile/detail/varlen.h"
#include "attentile/detail/vnm.h"

#endif /* ATTENTILE_ATTENTILE_H_ */
