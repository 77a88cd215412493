#include "attention/merge/validate.hpp"

#include <cstddef>

#include "base/validation/batch.hpp"

namespace attentile {
namespace {

using Args = attentile_merge_attention_args;
using Gradients = attentile_merge_attention_gradients;
using Arguments = MergeOperands<Argument>;
using Pair = OutAndLse<Argument>;

static_assert(kMaxMergedParts == ATTENTILE_MAX_MERGED_PARTS);

constexpr StructFormat kArgsFormat = {"args", offsetof(Args, lse), offsetof(Args, outs),
                                      sizeof(Args)};
constexpr StructFormat kGradientsFormat = {"gradients", offsetof(Gradients, lse),
                                           offsetof(Gradients, out), sizeof(Gradients)};

#define ATTENTILE_NAMES_OF_PARTS(name) \
  { name "[0]", name "[1]", name "[2]", name "[3]", name "[4]", name "[5]", name "[6]", name "[7]" }
constexpr const char* kOuts[] = ATTENTILE_NAMES_OF_PARTS("outs");
constexpr const char* kLses[] = ATTENTILE_NAMES_OF_PARTS("lses");
constexpr const char* kGradOuts[] = ATTENTILE_NAMES_OF_PARTS("the gradient of outs");
constexpr const char* kGradLses[] = ATTENTILE_NAMES_OF_PARTS("the gradient of lses");
#undef ATTENTILE_NAMES_OF_PARTS

Arguments take_arguments(bool backward, const Args& args, const Gradients& gradients,
                         CallMemory& memory) {
  Arguments given;
  for (int part = 0; part < kMaxMergedParts; ++part) {
    given.parts[part] = {memory.take(kOuts[part], &args.outs[part]),
                         memory.take(kLses[part], &args.lses[part])};
    given.gradients[part] = {memory.take(kGradOuts[part], &gradients.outs[part], Access::write),
                             memory.take(kGradLses[part], &gradients.lses[part], Access::write)};
  }
  given.whole = backward ? Pair{memory.take("the gradient of out", &gradients.out),
                                memory.take("the gradient of lse", &gradients.lse)}
                         : Pair{memory.take("out", &args.out, Access::write),
                                memory.take("lse", &args.lse, Access::write)};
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
  const Argument& first = given.parts[0].out;
  require_floating(first);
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

ValidatedMerge::ValidatedMerge(const Args* given_args, IfBackward<Gradients> given_gradients) {
  const Args args = read_sized_struct(given_args, kArgsFormat);
  const Gradients gradients = read_sized_struct(given_gradients, kGradientsFormat);
  const Arguments given = take_arguments(given_gradients.has_value(), args, gradients, memory_);
  problem_.pass = given_gradients ? Pass::backward : Pass::forward;
  problem_.parts = count_parts(given);
  check_arguments(given);
  const Argument& first = given.parts[0].out;
  problem_.heads = first.size_from_end(2);
  problem_.queries = first.size_from_end(1);
  problem_.features = first.size_from_end(0);

  BatchLayouts layouts(broadcast_batch({first}));
  const auto add = [&](const Argument& argument, int inner_axes, Layout& layout) {
    layouts.set(layout, argument, inner_axes);
    // The data of an empty tensor may be null, and nothing may be added to that.
    if (argument.empty()) layout = {.type = argument.type()};
    return argument.view().data;
  };
  const auto add_pair = [&](const Pair& pair, OutAndLse<Layout>& layout) {
    return OutAndLse<void*>{add(pair.out, 3, layout.out), add(pair.lse, 2, layout.lse)};
  };
  MergeOperands<Layout>& all = problem_.layouts;
  data_.whole = add_pair(given.whole, all.whole);
  for (int part = 0; part < problem_.parts; ++part) {
    data_.parts[part] = add_pair(given.parts[part], all.parts[part]);
    data_.gradients[part] = add_pair(given.gradients[part], all.gradients[part]);
  }
  problem_.batch = layouts.merge();
}

}  // namespace attentile
