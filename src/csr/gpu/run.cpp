#include "csr/gpu/run.hpp"

#include <deque>
#include <variant>

#include "base/cuda/runtime/check.hpp"
#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"
#include "csr/gpu/launches.hpp"
#include "csr/values.hpp"

namespace attentile::cuda {
namespace {

struct LaunchStep {
  csr::gpu::Card card;

  void operator()(const csr::Copy& step) const {
    copy_in(step.copy, step.from, step.to, card.stream);
  }
  void operator()(const auto& step) const { csr::gpu::launch(step, card); }
};

csr::Array copy_to_host(const csr::Array& array, int64_t count, HostCopy& copy) {
  if (count == 0) return array;
  const attentile_tensor view{.data = array.data,
                              .dtype = static_cast<int32_t>(array.type),
                              .device_type = ATTENTILE_CUDA,
                              .device_index = 0,
                              .rank = 1,
                              .shape = {count},
                              .strides = {array.stride}};
  return {const_cast<std::byte*>(copy({"indices", &view})), array.stride, array.type};
}

void check_indices_on_host(const csr::Problem& problem, const Queue& queue) {
  std::deque<HostCopy> copies;
  csr::check_indices(problem, [&](const csr::Array& array, int64_t count) {
    return copy_to_host(array, count, copies.emplace_back(queue));
  });
}

// The one wait of a call. The kernels say only that an index is bad, and the host finds out which.
int64_t read_entries(const csr::Problem& problem, const Queue& queue) {
  const csr::Sparse& out = problem.out.sparse;
  HostCopy copy(queue);
  const csr::Array last{&out.row_offsets.at<int64_t>(out.rows()), 1, ElementType::int64};
  const int64_t entries = copy_to_host(last, 1, copy).integer(0);
  if (entries >= 0) return entries;
  check_indices_on_host(problem, queue);
  fail(Fault::invalid_argument, "the indices changed during the call; expected them to stay");
}

}  // namespace

void run_csr(const csr::GpuPlan& plan, std::byte* workspace, int64_t* entries, const Queue& queue) {
  const DeviceScope scope(queue.device);
  if (checks_asked_for(queue)) check_indices_on_host(plan.problem, queue);
  const LaunchStep launch_step{{queue.stream, plan.multiprocessors}};
  for (const csr::Step& step : plan.steps(workspace)) std::visit(launch_step, step);
  if (entries != nullptr) *entries = read_entries(plan.problem, queue);
  check_if_asked(queue);
}

}  // namespace attentile::cuda
