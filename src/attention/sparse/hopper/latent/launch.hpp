// Launches Hopper's latent kernels on listed keys.
#pragma once

#include "attention/sparse/gpu/launch_arguments.hpp"
#include "attention/sparse/latent_plan.hpp"

namespace attentile::cuda::listed {

void launch(const Arguments& args, const ListedLatentPlan& plan);

}  // namespace attentile::cuda::listed
