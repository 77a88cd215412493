#include "delta/gpu/linear_copies.hpp"

namespace attentile::cuda::delta_kernels {
namespace {

using Tensors = DeltaOperands<Tensor>;
using Operand = Tensor Tensors::*;

class Copies {
 public:
  Copies(const LinearStandIns& plan, const DeltaData& data, std::byte* workspace)
      : plan_(plan), problem_(plan.given) {
    for_each_delta_operand(
        [&](const char*, Tensor& given, Tensor& stand_in, const Layout& layout, void* address,
            const Layout& own_layout, int64_t offset) {
          if (layout.present()) given = {address, layout};
          if (own_layout.present()) stand_in = {workspace + offset, own_layout};
        },
        given_, stand_ins_, problem_.layouts, data, plan.layouts, plan.offsets);
    // With no query head, the kernels get queries and gradients of zeros.
    if (problem_.queries_per_state == 0) {
      given_.q = given_.out = given_.grad_out = given_.denominators = {};
    }
  }

  void fill(void* stream) const {
    for (const LinearCopy& copy :
         {features(&Tensors::q, false), features(&Tensors::k, true), values(&Tensors::v),
          decays(&Tensors::feature_log_decay, problem_.key_features),
          decays(&Tensors::log_decay, 1), results(&Tensors::grad_out),
          states(&Tensors::initial_state, given_.initial_sum, false),
          states(&Tensors::grad_final_state, given_.grad_final_sum, true)}) {
      if (copy.stand_in.data != nullptr) launch_copy_in(copy, stream);
    }
  }

  void empty(void* stream) const {
    for (const LinearCopy& copy :
         {results(&Tensors::out), states(&Tensors::final_state, given_.final_sum, true),
          features(&Tensors::grad_q, false), features(&Tensors::grad_k, true),
          values(&Tensors::grad_v), decays(&Tensors::grad_feature_log_decay, problem_.key_features),
          decays(&Tensors::grad_log_decay, 1),
          states(&Tensors::grad_initial_state, given_.grad_initial_sum, false)}) {
      if (!copy.stand_in.layout.present()) continue;
      if (copy.caller.data != nullptr) launch_copy_out(copy, stream);
      if (copy.sums.data == nullptr) continue;
      // The sums go by themselves, since they may broadcast differently.
      LinearCopy sums = copy;
      sums.caller = copy.sums;
      sums.columns = 1;
      if (sums.stand_in.data != nullptr) {
        sums.stand_in.data = static_cast<float*>(sums.stand_in.data) + copy.columns;
      }
      launch_copy_out(sums, stream);
    }
  }

 private:
  LinearCopy rows(Operand operand, int64_t columns, bool of_keys) const {
    LinearCopy copy;
    copy.batch = problem_.batch;
    copy.heads = plan_.heads;
    copy.rows = problem_.tokens;
    copy.columns = static_cast<int>(columns);
    copy.stand_in = stand_ins_.*operand;
    copy.caller = given_.*operand;
    copy.is_gradient = problem_.backward;
    if (of_keys) {
      copy.group = static_cast<int>(larger<int64_t>(problem_.queries_per_state, 1));
      copy.key_lengths = given_.key_lengths;
    }
    return copy;
  }

  LinearCopy features(Operand operand, bool of_keys) const {
    LinearCopy copy = rows(operand, problem_.key_features, of_keys);
    copy.map = problem_.feature_map;
    copy.mapped_input = of_keys ? given_.k : given_.q;
    return copy;
  }

  LinearCopy decays(Operand operand, int64_t columns) const { return rows(operand, columns, true); }

  LinearCopy values(Operand operand) const {
    LinearCopy copy = rows(operand, problem_.value_features, true);
    copy.has_extra = plan_.has_sums;
    copy.extra = 1;
    return copy;
  }

  LinearCopy results(Operand operand) const {
    LinearCopy copy = rows(operand, problem_.value_features, false);
    copy.has_extra = plan_.has_sums;
    copy.divides = problem_.normalize && copy.caller.data != nullptr;
    copy.eps = static_cast<float>(problem_.eps);
    copy.denominators = given_.denominators;
    copy.out = given_.out;
    return copy;
  }

  LinearCopy states(Operand operand, const Tensor& sums, bool first_only) const {
    LinearCopy copy = values(operand);
    if (problem_.packed()) copy.batch.sizes[0] = problem_.sequences;
    copy.rows = problem_.key_features;
    copy.extra = 0;
    copy.sums = sums;
    copy.first_only = first_only;
    copy.key_lengths = {};
    return copy;
  }

  const LinearStandIns& plan_;
  const DeltaProblem& problem_;
  Tensors given_;
  Tensors stand_ins_;
};

}  // namespace

DeltaData fill_stand_ins(const LinearStandIns& plan, const DeltaData& data, std::byte* workspace,
                         void* stream) {
  Copies(plan, data, workspace).fill(stream);
  DeltaData used = data;
  for_each_delta_operand(
      [&](const char*, void*& address, const Layout& layout, int64_t offset) {
        if (layout.present()) address = workspace + offset;
      },
      used, plan.layouts, plan.offsets);
  return used;
}

void empty_stand_ins(const LinearStandIns& plan, const DeltaData& data, std::byte* workspace,
                     void* stream) {
  Copies(plan, data, workspace).empty(stream);
}

}  // namespace attentile::cuda::delta_kernels
