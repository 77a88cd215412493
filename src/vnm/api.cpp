// The C ABI of V:N:M matrices.
#include "attentile/attentile.h"
#include "base/api/operation.hpp"
#include "base/api/target.hpp"
#include "vnm/cpu/run.hpp"
#include "vnm/gpu/run.hpp"

namespace attentile::api {
namespace {

struct LaunchVnm {
  void operator()(const vnm::Validated& call, const vnm::CpuPlan& plan, std::byte* workspace,
                  const Context& context) const {
    cpu::run_vnm(call, plan, workspace, context.threads());
  }

  void operator()(const vnm::Validated& call, const vnm::GpuPlan& plan, std::byte* workspace,
                  const Context& context) const {
    if constexpr (kWithCuda) cuda::run_vnm(call, plan, workspace, context.queue());
  }
};

template <vnm::Task kTask>
struct VnmConversion : vnm::Validated {
  explicit VnmConversion(const attentile_vnm_conversion_args* args) : Validated(kTask, args) {}
};

constexpr Operation<VnmConversion<vnm::Task::prune>, LaunchVnm> kVnmPrune("vnm_prune");
constexpr Operation<VnmConversion<vnm::Task::convert>, LaunchVnm> kVnmConvert("vnm_convert");
constexpr Operation<vnm::Validated, LaunchVnm> kVnmProduct("vnm_product");

}  // namespace
}  // namespace attentile::api

using attentile::api::kVnmConvert;
using attentile::api::kVnmProduct;
using attentile::api::kVnmPrune;
using Conversion = attentile_vnm_conversion_args;
using Product = attentile_vnm_product_args;

attentile_status attentile_vnm_prune(const Conversion* args, const attentile_context* context) {
  return kVnmPrune.run(context, args);
}

attentile_status attentile_vnm_prune_workspace(const Conversion* args,
                                               const attentile_context* context, size_t* bytes) {
  return kVnmPrune.workspace(bytes, context, args);
}

attentile_status attentile_vnm_prune_explain(const Conversion* args,
                                             const attentile_context* context, const char** text) {
  return kVnmPrune.explain(text, context, args);
}

attentile_status attentile_vnm_convert(const Conversion* args, const attentile_context* context) {
  return kVnmConvert.run(context, args);
}

attentile_status attentile_vnm_convert_workspace(const Conversion* args,
                                                 const attentile_context* context, size_t* bytes) {
  return kVnmConvert.workspace(bytes, context, args);
}

attentile_status attentile_vnm_convert_explain(const Conversion* args,
                                               const attentile_context* context,
                                               const char** text) {
  return kVnmConvert.explain(text, context, args);
}

attentile_status attentile_vnm_product(const Product* args, const attentile_context* context) {
  return kVnmProduct.run(context, args);
}

attentile_status attentile_vnm_product_workspace(const Product* args,
                                                 const attentile_context* context, size_t* bytes) {
  return kVnmProduct.workspace(bytes, context, args);
}

attentile_status attentile_vnm_product_explain(const Product* args,
                                               const attentile_context* context,
                                               const char** text) {
  return kVnmProduct.explain(text, context, args);
}
