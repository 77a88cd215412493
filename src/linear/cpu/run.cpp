// Runs linear attention on the CPU, and again if anything overflowed or was flushed to zero.
#include <cmath>
#include <memory>
#include <vector>

#include "base/cpu/simd/tensor_rows.hpp"
#include "delta/cpu/clear_rows.hpp"
#include "delta/sequences.hpp"
#include "linear/as_delta.hpp"
#include "linear/cpu/kernels.hpp"
#include "linear/validate.hpp"

namespace attentile {
namespace {

using namespace cpu;
using namespace cpu::baseline;

enum class Role : uint8_t { input, result, unused };

struct Extent {
  Role role = Role::unused;
  int64_t heads = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  bool is_state = false;
};

LinearOperands<Extent> extents_of(const LinearProblem& problem) {
  const auto of_queries = [&](Role role, int64_t columns) {
    return Extent{role, problem.query_heads, problem.queries, columns};
  };
  const auto of_keys = [&](Role role, int64_t columns) {
    return Extent{role, problem.key_heads, problem.keys, columns};
  };
  const auto of_state = [&](Role role, int64_t columns) {
    return Extent{role, problem.key_heads, problem.key_features, columns, true};
  };
  const int64_t features = problem.key_features;
  const int64_t values = problem.value_features;
  const Role written = problem.backward ? Role::input : Role::result;
  const Role final = problem.backward ? Role::unused : Role::result;
  return {.q = of_queries(Role::input, features),
          .k = of_keys(Role::input, features),
          .v = of_keys(Role::input, values),
          .log_decay = of_keys(Role::input, 1),
          .feature_log_decay = of_keys(Role::input, features),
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
          .grad_feature_log_decay = of_keys(Role::result, features),
          .grad_initial_kv = of_state(Role::result, values),
          .grad_initial_k_sum = of_state(Role::result, 1)};
}

// A dense float64 twin of a tensor. It keeps zero strides, as they say what a gradient sums over.
class Twin {
 public:
  Twin() = default;

  Twin(const Layout& original, void* data, const BatchShape& batch, const Extent& extent)
      : original_(original), data_(data), batch_(batch), extent_(extent) {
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

  // Calls visit(the original's element, the twin's).
  void for_each(const auto& visit) {
    double* value = values_.data();
    const auto [role, heads, rows, columns, is_state] = extent_;
    for (int64_t matrix = 0; matrix < batch_.count() * heads; ++matrix) {
      const TensorRows item(original_, data_, batch_, matrix / heads);
      for (int64_t index = 0; index < rows * columns; ++index) {
        visit(item.row(matrix % heads, index / columns, index % columns), *value++);
      }
    }
  }

 private:
  Layout original_;
  void* data_ = nullptr;
  BatchShape batch_;
  Extent extent_;
  Layout layout_{.type = ElementType::float64, .alignment = alignof(double)};
  std::vector<double> values_;
};

// Whether a head of the result holds nothing but tiny numbers. It stops at the first that is not.
template <typename Real>
bool has_tiny_head(const Layout& layout, void* data, const BatchShape& batch,
                   const Extent& extent) {
  const auto [role, heads, rows, columns, is_state] = extent;
  if (!layout.present() || layout.type == ElementType::float16 || rows * columns == 0) return false;
  constexpr auto kTiny = static_cast<Real>(sizeof(Real) == 4 ? 0x1p-80 : 0x1p-900);
  for (int64_t matrix = 0; matrix < batch.count() * heads; ++matrix) {
    const TensorRows item(layout, data, batch, matrix / heads);
    bool tiny = true;
    for (int64_t at = 0; tiny && at < rows * columns; ++at) {
      tiny =
          std::abs(read_first<Real>(item.row(matrix % heads, at / columns, at % columns))) < kTiny;
    }
    if (tiny) return true;
  }
  return false;
}

// Whether any is so small that flushing denormals to zero may have spoilt it.
bool has_tiny_results(const LinearProblem& problem, const LinearData& data) {
  LinearOperands<Extent> extents = extents_of(problem);
  extents.denominators = extents.final_k_sum = extents.grad_initial_k_sum = {};
  auto* const check =
      problem.type() == ElementType::float64 ? has_tiny_head<double> : has_tiny_head<float>;
  bool tiny = false;
  for_each_linear_operand(
      [&](const char*, const Extent& extent, const Layout& layout, void* address) {
        tiny =
            tiny || (extent.role == Role::result && check(layout, address, problem.batch, extent));
      },
      extents, problem.layouts, data);
  return tiny;
}

// Returns whether anything overflowed.
bool run_steps(const LinearCall& call) {
  if (const auto& by_feature = call.plan.by_feature) {
    return run_delta(*by_feature, as_delta(call.data), call.workspace, call.threads);
  }
  auto* const run_with = ATTENTILE_BUILD_FOR(call.plan.instruction_set, run_linear_steps);
  // A strong decay makes denormals of ordinary inputs.
  if (call.plan.problem.layouts.log_decay.present()) {
    const bool overflowed = run_with(call, Denormals::flushed);
    if (!has_tiny_results(call.plan.problem, call.data)) return overflowed;
  }
  return run_with(call, Denormals::kept);
}

void run_like(const LinearCall& call, const LinearProblem& problem, const LinearData& data) {
  constexpr size_t kAlignment = 64;
  const CpuLinearPlan plan =
      plan_for(problem, CpuInfo{call.plan.instruction_set, call.plan.tiling.workers});
  std::vector<std::byte> memory(plan.workspace_bytes + kAlignment);
  void* workspace = memory.data();
  size_t room = memory.size();
  std::align(kAlignment, plan.workspace_bytes, workspace, room);
  run_steps({plan, data, static_cast<std::byte*>(workspace), call.threads});
}

// Runs the call on float64 copies of its tensors, and replaces the results that are not finite.
void rerun_in_float64(const LinearCall& call) {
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
        twin.for_each([](Run element, double& value) { value = read_first<float>(element); });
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
        twin.for_each([](Run element, double value) {
          if (!std::isfinite(read_first<float>(element)))
            write_first(static_cast<float>(value), element);
        });
      },
      twins, extents);
}

// Calls visit(call) with each sequence of a packed call as a dense call of its own.
void for_each_sequence(const LinearCall& call, const auto& visit) {
  const LinearProblem& packed = call.plan.problem;
  const LinearOperands<Extent> extents = extents_of(packed);
  const delta::Integers offsets(packed.layouts.cu_seqlens, call.data.cu_seqlens);
  if (!offsets.present()) return;
  for (int64_t index = 0; index < packed.sequences; ++index) {
    LinearProblem problem = packed;
    LinearData data = call.data;
    problem.layouts.cu_seqlens = {};
    problem.sequences = 1;
    problem.queries = problem.keys = offsets[index + 1] - offsets[index];
    for_each_linear_operand(
        [&](const char*, const Extent& extent, Layout& layout, void*& address) {
          if (address == nullptr || extent.role == Role::unused) return;
          const int64_t offset =
              extent.is_state ? index * layout.batch[0] : offsets[index] * layout.row;
          address = static_cast<std::byte*>(address) + offset * size_of(layout.type);
          layout.batch[0] = 0;
          const bool is_gradient = problem.backward && extent.role == Role::result;
          if (is_gradient && !extent.is_state && problem.keys == 0) layout = {};
        },
        extents, problem.layouts, data);
    CpuLinearPlan plan =
        plan_for(problem, CpuInfo{call.plan.instruction_set, call.plan.tiling.workers});
    if (plan.workspace_bytes > call.plan.workspace_bytes) {
      plan = plan_for(problem, CpuInfo{call.plan.instruction_set, 1});
    }
    visit(LinearCall{plan, data, call.workspace, call.threads});
  }
}

// Packed tokens that lie outside every sequence get zeros.
void clear_spare_tokens(const LinearProblem& problem, const LinearData& data) {
  const delta::Integers offsets(problem.layouts.cu_seqlens, data.cu_seqlens);
  if (!offsets.present()) return;
  const Range<int64_t> spares[] = {{0, offsets[0]}, {offsets[problem.sequences], problem.keys}};
  const LinearOperands<Extent> extents = extents_of(problem);
  for_each_linear_operand(
      [&](const char*, const Extent& extent, const Layout& layout, void* address) {
        if (extent.role != Role::result || extent.is_state || address == nullptr) return;
        for (const auto [begin, end] : spares) {
          clear_rows({layout, address, 0}, extent.heads, begin, end, extent.columns);
        }
      },
      extents, problem.layouts, data);
}

}  // namespace

void run(const ValidatedLinear& call, const CpuLinearPlan& plan, std::byte* workspace,
         const Threads& threads) {
  call.check_values(in_place);
  const LinearCall steps{plan, call.data(), workspace, threads};
  const auto overflows = [](const LinearCall& each) {
    return run_steps(each) && each.plan.problem.type() != ElementType::float64;
  };
  const auto run_dense = [&](const LinearCall& each) {
    if (overflows(each)) rerun_in_float64(each);
  };
  if (!plan.problem.packed()) return run_dense(steps);
  if (!plan.by_feature) {
    for_each_sequence(steps, run_dense);
    clear_spare_tokens(plan.problem, call.data());
  } else if (overflows(steps)) {
    for_each_sequence(steps, rerun_in_float64);
  }
}

}  // namespace attentile
