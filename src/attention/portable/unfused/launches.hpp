// The unfused attention kernels, for calls whose scores are few. They run on every card, and
// multiply in plain float32.
#pragma once

#include <cstdint>

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/unfused_plan.hpp"
#include "base/divisor.hpp"

namespace attentile::cuda::unfused {

// The bits of the weight of a hidden key, and of its gradient: -0, which no visible key's has.
inline constexpr uint32_t kHidden = 0x80000000;

// A tensor as a matrix for each group of each item. The rows of its heads follow one another.
struct Matrices {
  void* data = nullptr;
  ElementType type = ElementType::float32;
  RowStrides strides;
  Divisor groups_per_head;
  int heads_per_group = 1;
  Divisor rows_per_head;
  int rows = 0;
  int columns = 0;  // a multiple of kUnfusedWidth
};

// result = factor * left * right, where either operand may lie transposed.
struct Product {
  UnfusedProduct plan;
  Matrices left;
  Matrices right;
  Matrices result;
  bool sums_left_rows = false;
  bool sums_right_rows = false;
  float factor = 1;
  // If the left operand holds weights or their gradients, the result is one of the call's.
  Alarm alarm = {};
};

void run(const LaunchArguments& args, const UnfusedPlan& plan);

void launch_product(const Product& product, int items, int groups, void* stream);

// Turns the scores into weights, and in the backward pass dO V^T into the scores' gradients.
void launch_softmax(const LaunchArguments& args, const UnfusedPlan& plan);

void launch_bias_gradient(const LaunchArguments& args, const UnfusedPlan& plan);

}  // namespace attentile::cuda::unfused
