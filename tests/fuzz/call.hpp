// A call of any operation, with all its passes, built from a series of choices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "attentile/attentile.h"
#include "choices.hpp"
#include "support/array.hpp"

namespace attentile::fuzz {

using test::join;
using test::shape_of;
using test::Sizes;

struct EntryPoints {
  const char* name;
  std::function<attentile_status(const attentile_context*)> run;
  std::function<attentile_status(const attentile_context*, size_t*)> workspace;
  std::function<attentile_status(const attentile_context*, const char**)> explain;
};

// What a _result function says of one member of its struct, beside what the builder put there.
struct Described {
  attentile_status status;
  attentile_tensor found;
  attentile_tensor built;
};

class Call {
 public:
  // A runnable call is small and valid, and has real memory on the CPU. A planned one has any sizes
  // and device, and made-up addresses.
  enum class Kind { runnable, planned };

  Call(int64_t operation, Kind kind, std::span<const uint8_t> bytes);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  static int64_t operations();

  // In the order in which they have to run.
  const std::vector<EntryPoints>& passes() const { return passes_; }
  // Asks each _result function about every tensor of the call, and leaves the structs as they were.
  std::vector<Described> describe_results() const;
  // Every byte of a runnable call's tensors.
  const std::vector<std::vector<std::byte>>& memory() const { return memory_; }
  // Sets one field of one struct to a value that is most likely wrong.
  void damage();

  // ---- For the functions that build each operation's calls ----

  Choices choose;
  // That of q and its like, and that of statistics.
  int32_t type = ATTENTILE_FLOAT32;
  int32_t wide = ATTENTILE_FLOAT32;

  int64_t size(int64_t least = 0);
  Sizes batch();
  // The shape with some of its axes, but for the last `kept`, of size 1.
  Sizes broadcast(Sizes shape, size_t kept = 0);

  template <typename Struct>
  Struct& make() {
    std::vector<std::byte>& bytes = structs_.emplace_back(sizeof(Struct));
    auto* made = new (bytes.data()) Struct{};
    made->size = sizeof(Struct);
    return *made;
  }

  // Each fills a field of a struct. A runnable tensor holds small random numbers from 0 up.
  void set(attentile_tensor& field, const Sizes& shape, int32_t dtype);
  void set(attentile_tensor& field, const Sizes& shape) { set(field, shape, type); }
  void maybe(attentile_tensor& field, const Sizes& shape, int32_t dtype);
  void set_like(attentile_tensor& field, const attentile_tensor& model);
  void maybe_like(attentile_tensor& field, const attentile_tensor& model);
  // Lets damage() reach a field that was copied from another.
  void expose(attentile_tensor& field) { tensors_.push_back(&field); }
  // Gives a runnable tensor's elements, by their row-major index.
  void fill(const attentile_tensor& tensor, const std::function<double(int64_t)>& value) const;
  // For a pointer that the library writes through, which damage() then leaves alone.
  void set_destination(int64_t*& field);

  void add_pass(const char* name, auto run, auto workspace, auto explain, const auto&... structs) {
    passes_.push_back(
        {name, [&, run](auto... rest) { return run(unless_null(&structs)..., rest...); },
         [&, workspace](auto... rest) { return workspace(unless_null(&structs)..., rest...); },
         [&, explain](auto... rest) { return explain(unless_null(&structs)..., rest...); }});
  }

  template <typename Struct>
  void add_results(attentile_status (*describe)(Struct*, attentile_tensor*), Struct& args) {
    describers_.emplace_back([&, describe](attentile_tensor& member) {
      const Struct before = args;
      const attentile_tensor built = member;
      const attentile_status status = describe(&args == null_struct_ ? nullptr : &args, &member);
      const Described described = {status, member, built};
      args = before;
      return described;
    });
  }

 private:
  template <typename Struct>
  const Struct* unless_null(const Struct* pointer) const {
    return pointer == null_struct_ ? nullptr : pointer;
  }

  void lay_out(attentile_tensor& tensor);
  void damage_tensor(attentile_tensor& tensor);
  void damage_word(std::vector<std::byte>& bytes);

  Kind kind_;
  int32_t device_type_ = ATTENTILE_CPU;
  int32_t device_index_ = 0;
  std::vector<std::vector<std::byte>> structs_;
  std::vector<std::vector<std::byte>> memory_;
  std::vector<attentile_tensor*> tensors_;
  std::vector<EntryPoints> passes_;
  std::vector<std::function<Described(attentile_tensor&)>> describers_;
  const void* null_struct_ = nullptr;
  int64_t** destination_field_ = nullptr;
  int64_t destination_ = 0;
};

#define ATTENTILE_ADD_PASS(call, name, ...) \
  (call).add_pass(#name, name, name##_workspace, name##_explain, __VA_ARGS__)

// Wraps around where sizes are absurd.
inline int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}
inline int64_t plus(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

struct Heads {
  explicit Heads(Call& call)
      : keys(call.choose.seldom() ? call.size(1) : 1 + call.choose.below(2)),
        queries(times(keys, call.choose.seldom() ? call.size(1) : 1 + call.choose.below(2))) {}

  int64_t keys;
  int64_t queries;
};

void build_attention(Call& call);
void build_sparse_attention(Call& call);
void build_varlen(Call& call);
void build_cache(Call& call);
void build_merge(Call& call);
void build_linear_attention(Call& call);
void build_delta_rule(Call& call);
void build_delta_rule_with_states(Call& call);
void build_scores(Call& call);
void build_triangular_matmul(Call& call);
void build_batched_matmul(Call& call);
void build_csr_convert(Call& call);
void build_csr_bmm(Call& call);
void build_sparse_scores(Call& call);
void build_sparse_select(Call& call);
void build_vnm(Call& call);

}  // namespace attentile::fuzz
