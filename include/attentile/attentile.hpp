// attentile for C++20: typed views, option structs and exceptions over the C ABI, whose header
// gives the shapes and meanings.
//
//   const attentile::Attention call({.q = q, .k = k, .v = v}, {.out = out}, {.causal = true});
//   call.run();
#ifndef ATTENTILE_ATTENTILE_HPP_
#define ATTENTILE_ATTENTILE_HPP_

#include "attentile/detail/attention.hpp"
#include "attentile/detail/basics.hpp"
#include "attentile/detail/cache.hpp"
#include "attentile/detail/csr.hpp"
#include "attentile/detail/delta_rule.hpp"
#include "attentile/detail/linear_attention.hpp"
#include "attentile/detail/merge.hpp"
#include "attentile/detail/products.hpp"
#include "attentile/detail/sparse_attention.hpp"
#include "attentile/detail/sparse_scores.hpp"
#include "attentile/detail/sparse_select.hpp"
#include "attentile/detail/tangent.hpp"
#include "attentile/detail/varlen.hpp"
#include "attentile/detail/vnm.hpp"

#undef ATTENTILE_PASS

#endif  // ATTENTILE_ATTENTILE_HPP_
