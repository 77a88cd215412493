// One call of an operator: from PyTorch's stack to the C structs, and back.
//
// An operator is one function that takes a Call. It names its tensors, then its options, then its
// results, and ends with run(). With a stack, that fills in the structs and calls the library.
// Without one, the same steps write the operator's schema.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "tensor.hpp"

namespace attentile::torch {

// Both have one more argument, `saves`. Python builds the default overload on the first.
enum class Overload {
  eager,    // returns None for a result that is not wanted
  explain,  // returns the library's description of the call
};

// The three functions that ATTENTILE_DECLARE_PASS declares.
#define ATTENTILE_PASS(name) name, name##_workspace, name##_explain
// The first arguments of Call::run, for each pass of the operation `name`.
#define ATTENTILE_RESULTS(name, args) [&](auto* view) { return name##_result(&(args), view); }
#define ATTENTILE_FORWARD(name, args) ATTENTILE_RESULTS(name, args), ATTENTILE_PASS(name), &(args)
#define ATTENTILE_COUNT(name, args) \
  ATTENTILE_RESULTS(name, args), ATTENTILE_PASS(name##_count), &(args)
#define ATTENTILE_BACKWARD(name, args) no_results, ATTENTILE_PASS(name##_backward), &(args)

template <typename Struct>
Struct sized_struct() {
  Struct result{};
  result.size = sizeof(Struct);
  return result;
}

class Call {
 public:
  // A tensor of the call. It is null if it is not given, or until it is allocated.
  struct Operand {
    const char* name;
    attentile_tensor* view;
    Tensor tensor;
    const attentile_tensor* gradient_of;  // for a result that is a gradient
    bool wanted;                          // for a result
  };

  Call(const char* name, Overload overload, StackValue* stack)
      : name_(name), overload_(overload), stack_(stack) {}

  // None of these throws, so that every argument gets an owner.
  Operand& input(const char* name, attentile_tensor& view);
  Operand& optional_input(const char* name, attentile_tensor& view);
  Operand& mutable_input(const char* name, attentile_tensor& view);

  double real(const char* name);
  int64_t integer(const char* name);
  bool flag(const char* name);
  // These leave `value` alone for None, and return whether one was given.
  bool optional_real(const char* name, double& value);
  bool optional_integer(const char* name, int64_t& value);
  std::optional<bool> optional_flag(const char* name);
  // Returns the list's length, which may exceed the room in `values`; -1 for None.
  int64_t integers(const char* name, std::span<int64_t> values, bool optional = false);

  // Reads the last option of a backward pass, whose bit i asks for the gradient of tensor i.
  void read_wanted_gradients() { wanted_gradients_ = integer("wanted"); }
  // Whether a backward pass may follow. Ask after the last option.
  bool saves() const { return stack_ != nullptr && static_cast<uint8_t>(stack_[taken_]) != 0; }

  Operand& result(const char* name, attentile_tensor& view, bool wanted = true);
  Operand& gradient(attentile_tensor& view, const attentile_tensor& of);
  // One more result, after the tensors.
  int64_t& count_result() { return count_.emplace(); }

  // `describe(view)` is the operation's _result function, which gradients do not need.
  void run(const auto& describe, auto* pass, auto* workspace, auto* explain,
           const auto*... structs) {
    if (!prepare(describe)) return;
    execute(pass, workspace, explain, structs...);
    finish();
  }

  // The steps of run(). The first returns false if only the schema is wanted.
  bool prepare(const auto& describe) {
    if (stack_ == nullptr) return false;
    describe_inputs();
    for (Operand& each : results()) {
      if (!each.wanted) continue;
      check(each.gradient_of != nullptr ? attentile_gradient_result(each.gradient_of, each.view)
                                        : describe(each.view));
    }
    return true;
  }

  void execute(auto* pass, auto* workspace, auto* explain, const auto*... structs) {
    attentile_context context = make_context();
    if (explains()) {
      const char* text = nullptr;
      check(explain(structs..., &context, &text));
      return add_text(text);
    }
    // What is too large must be refused by name, before PyTorch fails to allocate it.
    if (result_bytes() >= kLargeResultBytes)
      check(workspace(structs..., &context, &context.workspace_bytes));
    allocate_results(context);
    const attentile_status status = pass(structs..., &context);
    if (workspace_failure_) throw std::runtime_error(*workspace_failure_);
    check(status);
  }

  void finish();

  bool explains() const { return overload_ == Overload::explain; }
  void add_text(const std::string& text) { text_ += text; }
  // Of an input, or of a result, which this allocates.
  TensorHandle tensor_of(const attentile_tensor& view);
  Device device() const { return device_; }
  attentile_context make_context() const;
  // Of an operator that has been through its steps without a stack.
  std::string schema();

 private:
  static constexpr size_t kMostOperands = 36;  // merging's backward pass has 34
  static constexpr int64_t kLargeResultBytes = 64 << 20;

  std::span<Operand> inputs() { return {operands_.items, inputs_}; }
  std::span<Operand> results() { return {operands_.items + inputs_, operands_.count - inputs_}; }
  StackValue next(const char* type, const char* name);
  std::optional<StackValue> next_optional(const char* type, const char* name);
  Operand& add_input(const char* name, attentile_tensor& view, StackValue handle);
  void describe_inputs();
  int64_t result_bytes();
  void allocate_results(attentile_context& context);
  static void* allocate_workspace(size_t bytes, void* call);

  // Only those in use are constructed, as a tiny call would notice the rest.
  struct Operands {
    union {
      Operand items[kMostOperands];
    };
    size_t count = 0;

    Operands() {}
    Operands(const Operands&) = delete;
    ~Operands() { std::destroy_n(items, count); }
    Operand& add(Operand operand) {
      return *std::construct_at(items + count++, std::move(operand));
    }
  };

  const char* name_;
  Overload overload_;
  StackValue* stack_;
  size_t taken_ = 0;
  Operands operands_;
  size_t inputs_ = 0;
  int64_t wanted_gradients_ = 0;
  std::optional<int64_t> count_;
  Device device_;
  // Freed when the call returns, which is safe: PyTorch reuses GPU memory only in stream order.
  Tensor workspace_;
  std::optional<std::runtime_error> workspace_failure_;
  std::string text_;  // the explanation, or the schema's arguments
};

// For an operator whose results are all gradients.
inline attentile_status no_results(attentile_tensor* /*view*/) { return ATTENTILE_INTERNAL_ERROR; }

struct Operator {
  const char* name;
  void (*steps)(Call&);
  Kernel eager;
  Kernel explain;  // null for a short overload
};

// Adds an operator to those that the binding registers.
bool add_operator(const Operator& added);

#define ATTENTILE_KERNEL(name, steps, overload)  \
  [](StackValue* stack, uint64_t, uint64_t) {    \
    Call call(#name, Overload::overload, stack); \
    steps(call);                                 \
  }
#define ATTENTILE_OPERATOR(name, steps)                                                          \
  const bool name##_is_added = add_operator({#name, steps, ATTENTILE_KERNEL(name, steps, eager), \
                                             ATTENTILE_KERNEL(name, steps, explain)})
// An overload with fewer arguments, which runs as the eager one does.
#define ATTENTILE_SHORT_OVERLOAD(name, overload, steps) \
  const bool name##_##overload##_is_added =             \
      add_operator({#name "." #overload, steps, ATTENTILE_KERNEL(name, steps, eager), nullptr})

}  // namespace attentile::torch
