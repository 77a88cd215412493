// The base of every call class. Include <attentile/attentile.hpp>, not this file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>

#include "attentile/detail/basics.hpp"

namespace attentile {
inline namespace v1 {
namespace detail {

// The structs that a pass's C function takes before its context.
template <typename A>
std::tuple<A> structs_of(attentile_status (*)(const A*, const attentile_context*));
template <typename A, typename B>
std::tuple<A, B> structs_of(attentile_status (*)(const A*, const B*, const attentile_context*));
template <typename A, typename B, typename C>
std::tuple<A, B, C> structs_of(attentile_status (*)(const A*, const B*, const C*,
                                                    const attentile_context*));

template <auto kRun, auto kWorkspace, auto kExplain, typename = decltype(structs_of(kRun))>
class Pass;

// One pass of an operation: its three C functions, and the structs that they take. It holds views
// and no data, so it can run any number of times. Each function checks the arguments, and throws
// before anything is written.
template <auto kRun, auto kWorkspace, auto kExplain, typename... Structs>
class Pass<kRun, kWorkspace, kExplain, std::tuple<Structs...>> {
 public:
  void run(const Context& context = {}) const {
    const attentile_context c_context = to_c(context);
    check(std::apply([&](const auto&... each) { return kRun(&each..., &c_context); }, structs_));
  }

  [[nodiscard]] size_t workspace_bytes(const Context& context = {}) const {
    return answer<size_t>(kWorkspace, context);
  }

  [[nodiscard]] std::string explain(const Context& context = {}) const {
    return answer<const char*>(kExplain, context);
  }

  const auto& c_args() const { return c_struct<0>(); }

  template <size_t kIndex>
  const auto& c_struct() const {
    return std::get<kIndex>(structs_);
  }

 protected:
  explicit Pass(const Structs&... structs) : structs_(structs...) {}

  // For a pass with a sparse result: runs it, waits for it, and returns how many entries that has.
  [[nodiscard]] int64_t count(const Context& context = {}) const {
    int64_t entries = 0;
    Pass counting = *this;
    std::get<0>(counting.structs_).entries = &entries;
    counting.run(context);
    return entries;
  }

 private:
  template <typename Answer>
  Answer answer(auto function, const Context& context) const {
    return std::apply(
        [&](const auto&... each) { return ask<Answer>(function, each..., to_c(context)); },
        structs_);
  }

  std::tuple<Structs...> structs_;
};

}  // namespace detail
}  // namespace v1
}  // namespace attentile

// The base class for the functions that ATTENTILE_DECLARE_PASS(name, ...) declares.
#define ATTENTILE_PASS(name) detail::Pass<name, name##_workspace, name##_explain>
