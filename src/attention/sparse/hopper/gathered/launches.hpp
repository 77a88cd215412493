// Hopper's kernels whose threads gather their own rows.
#pragma once

#include "attention/sparse/gpu/launch_arguments.hpp"
#include "attention/sparse/key_major_plan.hpp"
#include "attention/sparse/query_major_plan.hpp"

namespace attentile::cuda::listed {

void launch_key_major_sort(const Arguments& args, const KeyMajorSparsePlan& plan);
void launch_key_major_forward(const Arguments& args, const KeyMajorSparsePlan& plan);
void launch_key_major_backward(const Arguments& args, const KeyMajorSparsePlan& plan);
void launch_query_major_forward(const Arguments& args, const QueryMajorSparsePlan& plan);
void launch_query_major_backward(const Arguments& args, const QueryMajorSparsePlan& plan);

inline void launch(const Arguments& args, const KeyMajorSparsePlan& plan) {
  launch_key_major_sort(args, plan);
  plan.backward_tiles < 0 ? launch_key_major_forward(args, plan)
                          : launch_key_major_backward(args, plan);
}

inline void launch(const Arguments& args, const QueryMajorSparsePlan& plan) {
  plan.forward ? launch_query_major_forward(args, plan) : launch_query_major_backward(args, plan);
}

}  // namespace attentile::cuda::listed
