#include "attention/tangent/validate.hpp"

#include <algorithm>
#include <cstddef>

#include "base/failure.hpp"
#include "base/validation/batch.hpp"
#include "base/validation/options.hpp"

namespace attentile {
namespace {

using namespace operand;
using Tangents = attentile_attention_tangents;
using Derivatives = attentile_attention_score_derivatives;

constexpr StructFormat kTangentsFormat = {.name = "tangents",
                                          .least_bytes = offsetof(Tangents, lse),
                                          .tensors_begin = offsetof(Tangents, q),
                                          .tensors_end = sizeof(Tangents)};
constexpr StructFormat kDerivativesFormat = {.name = "derivatives",
                                             .least_bytes = offsetof(Derivatives, weight_tangents),
                                             .tensors_begin = offsetof(Derivatives, grad_out),
                                             .tensors_end = offsetof(Derivatives, first_query)};

}  // namespace

ValidatedTangent::ValidatedTangent(const attentile_attention_args* args, const Tangents* tangents)
    : ValidatedAttention(Pass::backward, args) {
  const Tangents given = take_inputs(tangents);
  const Argument out = (*this)[kOut];
  const Argument out_tangent("the tangent of out", &given.out);
  require_present(out_tangent);
  place_tangent(take(out_tangent, Access::write, out.type(), out.shape()), kOut);
  place_tangent(
      take({"the tangent of lse", &given.lse}, Access::write, wide_type(out.type()), rows()), kLse);
  finish();
}

ValidatedTangent::ValidatedTangent(const attentile_attention_args* args, const Tangents* tangents,
                                   const Derivatives* derivatives)
    : ValidatedAttention(Pass::backward, args) {
  take_inputs(tangents);
  const Derivatives given = read_sized_struct(derivatives, kDerivativesFormat);
  const Argument out = (*this)[kOut];
  const ElementType wide = wide_type(out.type());
  const Argument grad_out(kGradOut.name, &given.grad_out);
  const Argument row_terms("row_terms", &given.row_terms);
  require_present(grad_out);
  require_present(row_terms);
  place(take(grad_out, Access::read, out.type(), out.shape()), 3, problem_.layouts.grad_out,
        data_.grad_out);
  place(take(row_terms, Access::read, wide, rows().followed_by({3})), 3, whole_.scores.row_terms,
        whole_data_.scores.row_terms);
  const std::array<Argument, 4> results = {
      {{"weight_tangents", &given.weight_tangents},
       {"gradients", &given.gradients},
       {"gradient_tangents", &given.gradient_tangents},
       {"logit_gradient_tangents", &given.logit_gradient_tangents}}};
  for (size_t index = 0; index < results.size(); ++index) {
    const ElementType type = index + 1 == results.size() ? wide : out.type();
    place(take(results[index], Access::write, type, rows().followed_by({problem_.keys})), 3,
          whole_.scores.results[index], whole_data_.scores.results[index]);
  }
  require_option(given.first_query >= 0 && given.first_query <= kMaxExtent, "first_query",
                 given.first_query, "0 to 2^58");
  whole_.first_query = given.first_query;
  finish();
}

Tangents ValidatedTangent::take_inputs(const Tangents* given) {
  const Tangents tangents = read_sized_struct(given, kTangentsFormat);
  const std::array<Argument, kMovingInputs.size()> inputs = {
      {{"the tangent of q", &tangents.q},
       {"the tangent of k", &tangents.k},
       {"the tangent of v", &tangents.v},
       {"the tangent of bias", &tangents.bias},
       {"the tangent of sinks", &tangents.sinks},
       {"the tangent of alibi_slopes", &tangents.alibi_slopes}}};
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Argument& input = inputs[index];
    const Argument primal = (*this)[*kMovingInputs[index]];
    if (input.present() && !primal.present()) {
      fail(Fault::invalid_argument, input.name(), " is given, but ", primal.name(),
           " is absent; expected both or neither");
    }
    const Argument tangent = take(input, Access::read, primal.type(), primal.shape());
    if (!tangent.empty()) place_tangent(tangent, *kMovingInputs[index]);
  }
  return tangents;
}

// Passes an absent tensor.
Argument ValidatedTangent::take(const Argument& argument, Access access, ElementType type,
                                const Shape& shape) {
  if (!argument.present()) return argument;
  check_view(argument);
  require_device_of(argument, (*this)[kQ]);
  require_type(argument, {type});
  require_shape(argument, shape);
  return memory_.add(argument, access);
}

void ValidatedTangent::place(const Argument& tensor, int inner_axes, Layout& layout, void*& data) {
  if (!tensor.present()) return;
  layout = layout_of(tensor, batch(), inner_axes);
  data = tensor.view().data;
  further_[further_count_++] = &layout;
}

void ValidatedTangent::place_tangent(const Argument& tangent, const Operand& operand) {
  place(tangent, static_cast<int>(3 - std::ranges::count(operand.axes, none)),
        whole_.tangent.layouts.*operand.layout, whole_data_.tangent.*operand.data);
}

Shape ValidatedTangent::rows() const { return (*this)[kOut].shape().without_last(1); }

void ValidatedTangent::finish() {
  lay_out_tensors({further_.data(), further_count_});
  const AttentionLayouts tangents = whole_.tangent.layouts;
  whole_.primal = whole_.tangent = problem_;
  whole_.tangent.layouts = tangents;
  whole_data_.primal = data_;
  // The tangent of ALiBi's slopes meets the same distances as the slopes.
  whole_.tangent.layouts.query_offsets = problem_.layouts.query_offsets;
  whole_data_.tangent.query_offsets = data_.query_offsets;
}

}  // namespace attentile
