// The path that every call takes: validate, plan, then run it, size its workspace or explain it.
#pragma once

#include <cstddef>
#include <variant>

#include "attentile/attentile.h"
#include "base/api/boundary.hpp"
#include "base/api/context.hpp"
#include "base/api/target.hpp"
#include "base/failure.hpp"
#include "base/planning.hpp"

namespace attentile::api {

void run_on_back_end(const auto& call, const auto& plan, Context& context) {
  std::byte* const workspace = context.claim_workspace(plan.workspace_bytes, call.memory());
  if constexpr (requires { run(call, plan, workspace, context.threads()); }) {
    run(call, plan, workspace, context.threads());
  } else if constexpr (kWithCuda) {
    const cuda::Queue queue = context.queue();
    const cuda::DeviceScope scope(queue.device);
    run(call, plan, workspace, queue);
    cuda::check_if_asked(queue);
  }
}

// The three entry points of one pass of one operation. Call is a ValidatedCall that is built from
// the pass's C structs, and base/planning.hpp lists the functions that go with it.
template <typename Call>
class Operation {
 public:
  explicit constexpr Operation(const char* name) : name_(name) {}

  attentile_status run(const attentile_context* given, auto... structs) const {
    return with_plan([](auto&&... all) { run_on_back_end(all...); }, given, structs...);
  }

  attentile_status workspace(size_t* bytes, const attentile_context* given, auto... structs) const {
    const auto answer = [&](const Call&, const auto& plan, Context&) {
      require_destination(bytes, "bytes");
      *bytes = static_cast<size_t>(workspace_to_ask_for(plan.workspace_bytes));
    };
    return with_plan(answer, given, structs...);
  }

  attentile_status explain(const char** text, const attentile_context* given,
                           auto... structs) const {
    const auto answer = [&](const Call& call, const auto& plan, Context&) {
      require_destination(text, "text");
      *text = keep_text(concatenate(
          "operation: ", name_, "\ndevice: ", call.device(), "\n", describe(call.problem()),
          describe(plan), "workspace: ", workspace_to_ask_for(plan.workspace_bytes), " bytes\n"));
    };
    return with_plan(answer, given, structs...);
  }

 private:
  attentile_status with_plan(const auto& use, const attentile_context* given,
                             auto... structs) const {
    return guarded(name_, [&] {
      const Call call(structs...);
      Context context(given, call.device());
      std::visit([&](const auto& device) { use(call, plan_for(call.problem(), device), context); },
                 context.target());
    });
  }

  const char* name_;
};

}  // namespace attentile::api

// Defines what ATTENTILE_DECLARE_PASS declares. `parameters` is in parentheses, and the arguments
// after it build the operation's Call.
#define ATTENTILE_DEFINE_PASS(name, operation, parameters, ...)                         \
  ATTENTILE_API attentile_status name(ATTENTILE_LIST parameters,                        \
                                      const attentile_context* context) {               \
    return (operation).run(context, __VA_ARGS__);                                       \
  }                                                                                     \
  ATTENTILE_API attentile_status name##_workspace(                                      \
      ATTENTILE_LIST parameters, const attentile_context* context, size_t* bytes) {     \
    return (operation).workspace(bytes, context, __VA_ARGS__);                          \
  }                                                                                     \
  ATTENTILE_API attentile_status name##_explain(                                        \
      ATTENTILE_LIST parameters, const attentile_context* context, const char** text) { \
    return (operation).explain(text, context, __VA_ARGS__);                             \
  }
#define ATTENTILE_LIST(...) __VA_ARGS__
