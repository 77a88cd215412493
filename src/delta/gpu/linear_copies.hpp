// The copies between linear attention's tensors and their stand-ins, which apply its options.
#pragma once

#include <cstddef>

#include "delta/linear_plan.hpp"

namespace attentile::cuda::delta_kernels {

// A tensor with all its batch axes. `data` is null if it is absent.
struct Tensor {
  void* data = nullptr;
  Layout layout;
};

struct LinearCopy {
  BatchShape batch;
  int64_t heads = 0;  // the stand-in's
  int64_t rows = 0;
  int columns = 0;
  int group = 1;  // how many heads of the stand-in share each of the caller's
  Tensor stand_in;
  Tensor caller;

  // The stand-in's extra column, if it has one, is `sums`, or else this number.
  bool has_extra = false;
  float extra = 0;
  Tensor sums;

  bool first_only = false;   // the other heads of a group are zeros, or are not read
  bool is_gradient = false;  // it is summed over the axes on which the caller's has no stride
  Tensor key_lengths;        // later rows are zeros

  FeatureMap map = FeatureMap::none;  // applied to an input, and its slope to a gradient
  Tensor mapped_input;

  // For `normalize`: out is divided by its extra column, and its gradient by the denominators.
  bool divides = false;
  float eps = 0;
  Tensor denominators;
  Tensor out;
};

void launch_copy_in(const LinearCopy& copy, void* stream);
void launch_copy_out(const LinearCopy& copy, void* stream);

// Returns the addresses that the kernels use.
DeltaData fill_stand_ins(const LinearStandIns& plan, const DeltaData& data, std::byte* workspace,
                         void* stream);
void empty_stand_ins(const LinearStandIns& plan, const DeltaData& data, std::byte* workspace,
                     void* stream);

}  // namespace attentile::cuda::delta_kernels
