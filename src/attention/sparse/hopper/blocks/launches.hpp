// The kernels for lists of blocks on Hopper, and which of them a plan runs.
#pragma once

#include "attention/sparse/blocks_plan.hpp"
#include "attention/sparse/gpu/launch_arguments.hpp"

namespace attentile::cuda::listed {

void launch(const Arguments& args, const BlocksPlan& plan);

namespace blocks {

// These two come before the kernel of their launch. The first also makes its ListedWorks.
void prepare_query_major(const Arguments& args, const BlocksPlan& plan);
void prepare_key_major(const Arguments& args, const BlocksPlan& plan);

void launch_forward(const Arguments& args, const BlocksPlan& plan);
void launch_query_gradient(const Arguments& args, const BlocksPlan& plan);
void launch_key_major(const Arguments& args, const BlocksPlan& plan);

}  // namespace blocks
}  // namespace attentile::cuda::listed
