// The portable kernels for listed keys.
#pragma once

#include "attention/sparse/gpu/launch_arguments.hpp"
#include "attention/sparse/portable_plan.hpp"

namespace attentile::cuda::listed {

void launch_portable_forward(const Arguments& args, const ListLaunch& launch);
void launch_portable_query_gradient(const Arguments& args, const ListLaunch& launch);
void launch_portable_key_gradients(const Arguments& args, const KeyLaunch& launch);

inline void launch(const Arguments& args, const PortableSparsePlan& plan) {
  if (plan.forward) launch_portable_forward(args, *plan.forward);
  if (plan.query_gradient) launch_portable_query_gradient(args, *plan.query_gradient);
  if (plan.key_gradients) launch_portable_key_gradients(args, *plan.key_gradients);
}

}  // namespace attentile::cuda::listed
