// Copies between a caller's tensor and its stand-in.
#pragma once

#include "base/strided_copy.hpp"

namespace attentile::cuda {

void copy_in(const StridedCopy& copy, void* caller, void* packed, void* stream);
void copy_out(const StridedCopy& copy, void* caller, void* packed, void* stream);

}  // namespace attentile::cuda
