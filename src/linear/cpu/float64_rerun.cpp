// The second attempt at a call in which something overflowed.
#include <cmath>
#include <memory>
#include <vector>

#include "linear/cpu/kernels.hpp"

namespace attentile::cpu {
namespace {

enum class Role : uint8_t { input, result, unused };

struct Extent {
  Role role = Role::unused;
  int64_t heads = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

LinearOperands<Extent> extents_of(const LinearProblem& problem) {
  const auto of_queries = [&](Role role, int64_t columns) {
    return Extent{role, problem.query_heads, problem.queries, columns};
  };
  const auto of_keys = [&](Role role, int64_t columns) {
    return Extent{role, problem.key_heads, problem.keys, columns};
  };
  const auto of_state = [&](Role role, int64_t columns) {
    return Extent{role, problem.key_heads, problem.key_features, columns};
  };
  const int64_t features = problem.key_features;
  const int64_t values = problem.value_features;
  const Role written = problem.backward ? Role::input : Role::result;
  const Role final = problem.backward ? Role::unused : Role::result;
  return {.q = of_queries(Role::input, features),
          .k = of_keys(Role::input, features),
          .v = of_keys(Role::input, values),
          .log_decay = of_keys(Role::input, 1),
          .initial_kv = of_state(Role::input, values),
          .initial_k_sum = of_state(Role::input, 1),
          .out = of_queries(written, values),
          .denominators = of_queries(written, 1),
          .final_kv = of_state(final, values),
          .final_k_sum = of_state(final, 1),
          .grad_out = of_queries(Role::input, values),
          .grad_final_kv = of_state(Role::input, values),
          .grad_final_k_sum = of_state(Role::input, 1),
          .grad_q = of_queries(Role::result, features),
          .grad_k = of_keys(Role::result, features),
          .grad_v = of_keys(Role::result, values),
          .grad_log_decay = of_keys(Role::result, 1),
          .grad_initial_kv = of_state(Role::result, values),
          .grad_initial_k_sum = of_state(Role::result, 1)};
}

// A dense float64 twin of a tensor. It keeps zero strides, as they say what a gradient sums over.
class Twin {
 public:
  Twin() = default;

  Twin(const Layout& original, void* data, const BatchShape& batch, const Extent& extent)
      : original_(original), data_(static_cast<std::byte*>(data)), batch_(batch), extent_(extent) {
    int64_t count = 1;
    const auto pack = [&count](int64_t& size, int64_t stride) -> int64_t {
      if (stride == 0 && size > 1) size = 1;
      count *= size;
      return stride == 0 || size == 0 ? stride : count / size;
    };
    layout_.column = pack(extent_.columns, original.column);
    layout_.row = pack(extent_.rows, original.row);
    layout_.head = pack(extent_.heads, original.head);
    for (int axis = batch.axes - 1; axis >= 0; --axis) {
      layout_.batch[axis] = pack(batch_.sizes[axis], original.batch[axis]);
    }
    values_.resize(count);
  }

  const Layout& layout() const { return layout_; }
  double* values() { return values_.data(); }

  // Calls visit(the original's element, its type, the twin's element).
  void for_each(const auto& visit) {
    double* value = values_.data();
    for (int64_t matrix = 0; matrix < batch_.count() * extent_.heads; ++matrix) {
      const int64_t first = original_.batch_offset(batch_, matrix / extent_.heads) +
                            matrix % extent_.heads * original_.head;
      for (int64_t row = 0; row < extent_.rows; ++row) {
        for (int64_t column = 0; column < extent_.columns; ++column) {
          const int64_t offset = first + row * original_.row + column * original_.column;
          visit(data_ + offset * size_of(original_.type), original_.type, *value++);
        }
      }
    }
  }

 private:
  Layout original_;
  std::byte* data_ = nullptr;
  BatchShape batch_;
  Extent extent_;
  Layout layout_{.type = ElementType::float64, .alignment = alignof(double)};
  std::vector<double> values_;
};

void run_like(const LinearCall& call, const LinearProblem& problem, const LinearData& data) {
  constexpr size_t kAlignment = 64;
  const CpuLinearPlan plan =
      plan_for(problem, CpuInfo{call.plan.instruction_set, call.plan.tiling.workers});
  std::vector<std::byte> memory(plan.workspace_bytes + kAlignment);
  void* workspace = memory.data();
  size_t room = memory.size();
  std::align(kAlignment, plan.workspace_bytes, workspace, room);
  auto* const run_steps = ATTENTILE_BUILD_FOR(plan.instruction_set, run_linear_steps);
  run_steps({plan, data, static_cast<std::byte*>(workspace), call.threads});
}

}  // namespace

void rerun_in_float64(const LinearCall& call) {
  auto* const read = ATTENTILE_BUILD_FOR(call.plan.instruction_set, read_linear_element);
  auto* const write = ATTENTILE_BUILD_FOR(call.plan.instruction_set, write_linear_element);
  LinearProblem problem = call.plan.problem;
  LinearData data = call.data;
  const LinearOperands<Extent> extents = extents_of(problem);
  LinearOperands<Twin> twins;
  for_each_linear_operand(
      [&](const char*, Twin& twin, const Extent& extent, Layout& layout, void*& address) {
        if (extent.role == Role::unused || !layout.present()) return;
        twin = Twin(layout, address, problem.batch, extent);
        layout = twin.layout();
        address = twin.values();
        if (extent.role != Role::input) return;
        twin.for_each([&](std::byte* element, ElementType type, double& value) {
          value = read(element, type);
        });
      },
      twins, extents, problem.layouts, data);

  if (problem.backward && problem.normalize) {  // the saved denominators may have overflowed
    LinearProblem forward = problem;
    forward.backward = false;
    forward.layouts.final_kv = forward.layouts.final_k_sum = {};
    LinearData forward_data = data;
    forward_data.final_kv = forward_data.final_k_sum = nullptr;
    run_like(call, forward, forward_data);
  }
  run_like(call, problem, data);

  for_each_linear_operand(
      [&](const char*, Twin& twin, const Extent& extent) {
        if (extent.role != Role::result) return;
        twin.for_each([&](std::byte* element, ElementType type, double value) {
          if (!std::isfinite(read(element, type))) write(static_cast<float>(value), element, type);
        });
      },
      twins, extents);
}

}  // namespace attentile::cpu
