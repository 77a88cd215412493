#include "call.hpp"

#include <algorithm>
#include <bit>

// Set by tests that run the emulator's build of the library: CPU tensors then count as the GPU's.
ATTENTILE_API bool attentile_torch_emulates_gpu;
bool attentile_torch_emulates_gpu = false;

namespace attentile::torch {
namespace {

// Below this size of the results, the CPU's workspace comes from malloc, which is quicker.
constexpr int64_t kSmallResultBytes = 1 << 10;

// Stands in for memory that is not there yet, or not to be read. Only its alignment matters.
alignas(16) std::byte stand_in[1];

// CPU kernels run on PyTorch's threads, since a second pool would fight them for the cores.
void on_torch_threads(int64_t count, attentile_task task, void* task_data, void* /*pool*/) {
  if (libtorch.torch_parallel_for(0, count, 1, task, task_data) == 0) return;
  // PyTorch could not run its workers. All draw on one list of work, so one finishes what is left.
  task(0, 1, task_data);
}

}  // namespace

StackValue Call::next(const char* type, const char* name) {
  if (stack_ != nullptr) return stack_[taken_++];
  text_.append(text_.empty() ? "" : ", ").append(type).append(" ").append(name);
  return 0;
}

std::optional<StackValue> Call::next_optional(const char* type, const char* name) {
  const std::unique_ptr<StackValue> box(std::bit_cast<StackValue*>(next(type, name)));
  return box ? std::optional(*box) : std::nullopt;
}

Call::Operand& Call::add_input(const char* name, attentile_tensor& view, StackValue handle) {
  ++inputs_;
  return operands_.add({name, &view, Tensor(std::bit_cast<TensorHandle>(handle)), nullptr, false});
}

Call::Operand& Call::input(const char* name, attentile_tensor& view) {
  return add_input(name, view, next("Tensor", name));
}

Call::Operand& Call::optional_input(const char* name, attentile_tensor& view) {
  return add_input(name, view, next_optional("Tensor?", name).value_or(0));
}

Call::Operand& Call::mutable_input(const char* name, attentile_tensor& view) {
  char type[] = "Tensor(a!)";  // each has an alias set of its own
  type[7] = static_cast<char>('a' + inputs_);
  return add_input(name, view, next(type, name));
}

double Call::real(const char* name) { return std::bit_cast<double>(next("float", name)); }
int64_t Call::integer(const char* name) { return std::bit_cast<int64_t>(next("SymInt", name)); }
bool Call::flag(const char* name) { return static_cast<uint8_t>(next("bool", name)) != 0; }

bool Call::optional_real(const char* name, double& value) {
  const auto given = next_optional("float?", name);
  if (given) value = std::bit_cast<double>(*given);
  return given.has_value();
}

bool Call::optional_integer(const char* name, int64_t& value) {
  const auto given = next_optional("SymInt?", name);
  if (given) value = std::bit_cast<int64_t>(*given);
  return given.has_value();
}

std::optional<bool> Call::optional_flag(const char* name) {
  const auto given = next_optional("bool?", name);
  return given ? std::optional(static_cast<uint8_t>(*given) != 0) : std::nullopt;
}

int64_t Call::integers(const char* name, std::span<int64_t> values, bool optional) {
  auto* const list = std::bit_cast<ListHandle>(optional ? next_optional("int[]?", name).value_or(0)
                                                        : next("SymInt[]", name));
  if (list == nullptr) return -1;
  size_t size = 0;
  libtorch.torch_list_size(list, &size);
  for (size_t index = 0; index < std::min(size, values.size()); ++index) {
    StackValue item = 0;
    libtorch.torch_list_get_item(list, index, &item);
    values[index] = std::bit_cast<int64_t>(item);
  }
  libtorch.torch_delete_list(list);
  return static_cast<int64_t>(size);
}

Call::Operand& Call::result(const char* name, attentile_tensor& view, bool wanted) {
  return operands_.add({name, &view, nullptr, nullptr, wanted});
}

Call::Operand& Call::gradient(attentile_tensor& view, const attentile_tensor& of) {
  const auto source = std::ranges::find(inputs(), &of, &Operand::view);
  const bool wanted = (wanted_gradients_ >> (source - inputs().begin()) & 1) != 0;
  return operands_.add({source->name, &view, nullptr, &of, wanted});
}

void Call::describe_inputs() {
  const Operand& first = inputs().front();
  device_ = Device::of(first.tensor);
  for (const Operand& each : inputs()) {
    if (!each.tensor) continue;
    describe_layout(name_, each.name, each.tensor, *each.view);
    if (&each != &first && Device::of(each.tensor) != device_) {
      fail(ATTENTILE_INVALID_ARGUMENT, name_, ": ", each.name, " and ", first.name,
           " are on different devices; all tensors must be on one device");
    }
  }
  // A call that no kernel takes can still be checked, as if it were on the CPU.
  const bool on_gpu = device_.is_gpu() && first.view->dtype != ATTENTILE_FLOAT64;
  const bool has_kernels = on_gpu || device_.is_cpu();
  if (!has_kernels && !explains()) {
    fail(ATTENTILE_UNSUPPORTED, name_, ": there is no kernel for this type on this device");
  }
  for (const Operand& each : inputs()) {
    if (!each.tensor) continue;
    each.view->device_type =
        on_gpu || attentile_torch_emulates_gpu ? ATTENTILE_CUDA : ATTENTILE_CPU;
    each.view->device_index = on_gpu ? device_.index : 0;
    const bool has_memory = device_.is_gpu() || device_.is_cpu();
    each.view->data =
        has_memory ? checked_data(name_, each.name, each.tensor, *each.view) : stand_in;
  }
  for (const Operand& each : results()) {
    if (each.wanted) each.view->data = stand_in;
  }
}

attentile_context Call::make_context() const {
  auto context = sized_struct<attentile_context>();
  if (device_.is_gpu()) {
    check_libtorch(libtorch.aoti_torch_get_current_cuda_stream(device_.index, &context.stream));
    return context;
  }
  uint32_t threads = 1;
  check_libtorch(libtorch.torch_get_num_threads(&threads));
  context.threads = threads;
  context.parallel_for = on_torch_threads;
  return context;
}

int64_t Call::result_bytes() {
  int64_t bytes = 0;
  for (const Operand& each : results()) bytes += each.wanted ? bytes_spanned(*each.view) : 0;
  return bytes;
}

TensorHandle Call::tensor_of(const attentile_tensor& view) {
  Operand& found = *std::ranges::find(operands_.items, &view, &Operand::view);
  if (!found.tensor) found.tensor = allocate(name_, device_, *found.view);
  return found.tensor.get();
}

void Call::allocate_results(attentile_context& context) {
  for (Operand& each : results()) {
    if (each.wanted && !each.tensor) each.tensor = allocate(name_, device_, *each.view);
  }
  if (inputs().front().view->device_type == ATTENTILE_CUDA || result_bytes() >= kSmallResultBytes) {
    context.allocate = allocate_workspace;
    context.allocator = this;
  }
}

void* Call::allocate_workspace(size_t bytes, void* call) {
  Call& self = *static_cast<Call*>(call);
  attentile_tensor view{};
  view.rank = 1;
  view.shape[0] = static_cast<int64_t>(bytes);
  view.strides[0] = 1;
  // No exception may pass through the library, which takes null to mean that memory has run out.
  try {
    self.workspace_ = allocate(self.name_, self.device_, view);
  } catch (const std::runtime_error& failure) {
    self.workspace_failure_ = failure;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  return view.data;
}

void Call::finish() {
  if (explains()) {
    StringHandle text = nullptr;
    check_libtorch(libtorch.torch_new_string_handle(text_.data(), text_.size(), &text));
    stack_[0] = std::bit_cast<StackValue>(text);
    return;
  }
  StackValue* place = stack_;
  for (Operand& each : results()) {
    const auto handle = std::bit_cast<StackValue>(each.tensor.release());
    *place++ = handle == 0 ? 0 : std::bit_cast<StackValue>(new StackValue(handle));
  }
  if (count_) *place = std::bit_cast<StackValue>(*count_);
}

std::string Call::schema() {
  std::string returns;
  for (const Operand& each : results()) {
    returns.append(each.gradient_of != nullptr ? ", Tensor grad_" : ", Tensor ").append(each.name);
  }
  if (count_) returns += ", int count";
  return name_ + ("(" + text_ + ") -> (" + returns.erase(0, 2) + ")");
}

}  // namespace attentile::torch
