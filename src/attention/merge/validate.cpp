#include "attention/merge/validate.hpp"

#include <array>
#include <cstddef>

#include "base/validation/batch.hpp"
#include "base/validation/sized_struct.hpp"

namespace attentile {
namespace {

using Args = attentile_merge_attention_args;
using Gradients = attentile_merge_attention_gradients;
using Arguments = MergeOperands<Argument>;
using Pair = OutAndLse<Argument>;

static_assert(kMaxMergedParts == ATTENTILE_MAX_MERGED_PARTS);

constexpr StructFormat kArgsFormat = {.name = "args",
                                      .least_bytes = offsetof(Args, lse),
                                      .tensors_begin = offsetof(Args, outs),
                                      .tensors_end = sizeof(Args)};
constexpr StructFormat kGradientsFormat = {.name = "gradients",
                                           .least_bytes = offsetof(Gradients, lse),
                                           .tensors_begin = offsetof(Gradients, out),
                                           .tensors_end = sizeof(Gradients)};

#define ATTENTILE_NAMES_OF_PARTS(name) \
  { name "[0]", name "[1]", name "[2]", name "[3]", name "[4]", name "[5]", name "[6]", name "[7]" }
constexpr const char* kOuts[] = ATTENTILE_NAMES_OF_PARTS("outs");
constexpr const char* kLses[] = ATTENTILE_NAMES_OF_PARTS("lses");
constexpr const char* kGradOuts[] = ATTENTILE_NAMES_OF_PARTS("the gradient of outs");
constexpr const char* kGradLses[] = ATTENTILE_NAMES_OF_PARTS("the gradient of lses");
#undef ATTENTILE_NAMES_OF_PARTS

Arguments arguments_of(Pass pass, const Args& args, const Gradients& gradients) {
  Arguments given;
  given.whole = pass == Pass::forward ? Pair{{"out", &args.out}, {"lse", &args.lse}}
                                      : Pair{{"the gradient of out", &gradients.out},
                                             {"the gradient of lse", &gradients.lse}};
  for (int part = 0; part < kMaxMergedParts; ++part) {
    given.parts[part] = {{kOuts[part], &args.outs[part]}, {kLses[part], &args.lses[part]}};
    given.gradients[part] = {{kGradOuts[part], &gradients.outs[part]},
                             {kGradLses[part], &gradients.lses[part]}};
  }
  return given;
}

int count_parts(const Arguments& given) {
  int parts = 1;
  for (int part = 0; part < kMaxMergedParts; ++part) {
    if (given.parts[part].out.present() || given.parts[part].lse.present()) parts = part + 1;
  }
  for (int part = 0; part < parts; ++part) {
    require_present(given.parts[part].out);
    require_present(given.parts[part].lse);
  }
  return parts;
}

void check_like_first(const Pair& pair, const Argument& first) {
  using enum ElementType;
  for (const Argument& argument : {pair.out, pair.lse}) {
    if (argument.present()) check_view(argument);
    require_device_of(argument, first);
  }
  if (first.type() == float64) {
    require_type_of(pair.out, first);
  } else {
    require_type(pair.out, {float32, float16, bfloat16});
  }
  require_type(pair.lse, {wide_type(first.type())});
  require_shape(pair.out, first.shape());
  require_shape(pair.lse, first.shape().without_last(1));
}

void check_arguments(const Arguments& given) {
  using enum ElementType;
  const Argument& first = given.parts[0].out;
  check_view(first);
  require_type(first, {float32, float16, bfloat16, float64});
  require_rank(first, 1, "[..., features]");
  require_present(given.whole.out);
  for (int part = 0; part < kMaxMergedParts; ++part) {
    check_like_first(given.parts[part], first);
    check_like_first(given.gradients[part], first);
    require_gradient_of(given.gradients[part].out, given.parts[part].out);
    require_gradient_of(given.gradients[part].lse, given.parts[part].lse);
  }
  check_like_first(given.whole, first);
}

}  // namespace

ValidatedMerge::ValidatedMerge(const Args* args) : args_(read_sized_struct(args, kArgsFormat)) {
  validate(Pass::forward);
}

ValidatedMerge::ValidatedMerge(const Args* args, const Gradients* gradients)
    : args_(read_sized_struct(args, kArgsFormat)),
      gradients_(read_sized_struct(gradients, kGradientsFormat)) {
  validate(Pass::backward);
}

void ValidatedMerge::validate(Pass pass) {
  const Arguments given = arguments_of(pass, args_, gradients_);
  problem_.pass = pass;
  problem_.parts = count_parts(given);
  check_arguments(given);
  const Argument& first = given.parts[0].out;
  device_ = first.device();
  problem_.heads = first.size_from_end(2);
  problem_.queries = first.size_from_end(1);
  problem_.features = first.size_from_end(0);

  const Shape batch = broadcast_batch({first});
  std::array<Layout*, sizeof(MergeData) / sizeof(void*)> layouts{};
  size_t count = 0;
  const auto add = [&](const Argument& argument, Access access, int inner_axes, Layout& layout) {
    if (!argument.present()) return static_cast<void*>(nullptr);
    memory_.add(argument, access);
    // The data of an empty tensor may be null, and nothing may be added to that.
    layout =
        argument.empty() ? Layout{.type = argument.type()} : layout_of(argument, batch, inner_axes);
    layouts[count++] = &layout;
    return argument.view().data;
  };
  const auto add_pair = [&](const Pair& pair, Access access, OutAndLse<Layout>& layout) {
    return OutAndLse<void*>{add(pair.out, access, 3, layout.out),
                            add(pair.lse, access, 2, layout.lse)};
  };
  MergeOperands<Layout>& all = problem_.layouts;
  data_.whole =
      add_pair(given.whole, pass == Pass::forward ? Access::write : Access::read, all.whole);
  for (int part = 0; part < problem_.parts; ++part) {
    data_.parts[part] = add_pair(given.parts[part], Access::read, all.parts[part]);
    data_.gradients[part] = add_pair(given.gradients[part], Access::write, all.gradients[part]);
  }
  problem_.batch = merge_batch_axes(batch, {layouts.data(), count});
}

}  // namespace attentile
