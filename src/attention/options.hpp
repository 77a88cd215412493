// Checks the scalar options of an attention call, and brings them into a problem that has its
// sizes.
#pragma once

#include "attentile/attentile.h"
#include "attention/problem.hpp"

namespace attentile {

void read_options(const attentile_attention_args& args, AttentionProblem& problem);
void read_options(const attentile_attention_with_cache_args& args, AttentionProblem& problem);

}  // namespace attentile
