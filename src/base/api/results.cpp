#include "base/api/results.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "base/failure.hpp"

namespace attentile::api {
namespace {

using AxisOrder = std::array<int, ATTENTILE_MAX_RANK>;  // from the outermost

AxisOrder natural_order() {
  AxisOrder order;
  std::iota(order.begin(), order.end(), 0);
  return order;
}

attentile_tensor without_gaps(const Argument& model, const Shape& shape, ElementType type,
                              const AxisOrder& order) {
  attentile_tensor result{};
  result.dtype = static_cast<int32_t>(type);
  result.device_type = model.view().device_type;
  result.device_index = model.view().device_index;
  result.rank = shape.rank();
  std::ranges::copy(shape, result.shape);
  uint64_t step = 1;  // it may wrap, as the pass refuses a result that is too large
  for (int place = shape.rank() - 1; place >= 0; --place) {
    result.strides[order[place]] = static_cast<int64_t>(step);
    step *= static_cast<uint64_t>(std::max<int64_t>(result.shape[order[place]], 1));
  }
  return result;
}

}  // namespace

Argument input(const char* name, const attentile_tensor& view) {
  const Argument argument(name, &view);
  require_present(argument);
  check_view(argument);
  return argument;
}

Shape broadcast(std::initializer_list<Shape> shapes) {
  Shape result;
  const int rank = std::ranges::max_element(shapes, {}, &Shape::rank)->rank();
  for (int axis = rank - 1; axis >= 0; --axis) {
    int64_t size = 1;
    for (const Shape& shape : shapes) size = size == 1 ? shape.from_end(axis) : size;
    result.append(size);
  }
  return result;
}

Shape batch_and_heads(const Argument& owner, std::initializer_list<Argument> tensors) {
  Shape batch;
  for (const Argument& each : tensors) batch = broadcast({batch, each.shape().without_last(3)});
  const bool has_heads = std::ranges::max_element(tensors, {}, &Argument::rank)->rank() > 2;
  return has_heads ? batch.followed_by({owner.size_from_end(2)}) : batch;
}

attentile_tensor row_major(const Argument& model, const Shape& shape, ElementType type) {
  return without_gaps(model, shape, type, natural_order());
}

attentile_tensor in_order_of(const Argument& model, const Shape& shape) {
  const auto stride = [&](int axis) {
    return model.empty() ? 0 : std::abs(model.stride_from_end(shape.rank() - 1 - axis));
  };
  // An insertion sort, in which an axis whose stride says nothing keeps its place.
  AxisOrder order = natural_order();
  for (int next = 1; next < shape.rank(); ++next) {
    if (stride(next) == 0) continue;
    for (int place = next, before = next - 1; before >= 0; --before) {
      if (stride(order[before]) == 0) continue;
      if (stride(order[before]) >= stride(next)) break;
      std::swap(order[before], order[place]);
      place = before;
    }
  }
  return without_gaps(model, shape, model.type(), order);
}

attentile_tensor describe_csr(attentile_csr& out, const attentile_tensor* result,
                              const Argument& model, const Shape& shape, int64_t capacity) {
  if (result != &out.row_offsets && result != &out.columns && result != &out.values) {
    refuse_result();
  }
  out.rank = shape.rank();
  std::ranges::copy(shape, out.shape);
  if (result == &out.columns) return row_major(model, {capacity}, ElementType::int32);
  if (result == &out.values) return row_major(model, {capacity}, model.type());
  uint64_t rows = 1;  // it may wrap, as the pass refuses a result that is too large
  for (const int64_t size : shape.without_last(1)) rows *= static_cast<uint64_t>(size);
  return row_major(model, {static_cast<int64_t>(rows + 1)}, ElementType::int64);
}

void refuse_result() {
  fail(Fault::invalid_argument,
       "result is not the address of a result in args; expected one such as &args.out");
}

}  // namespace attentile::api

attentile_status attentile_gradient_result(const attentile_tensor* tensor,
                                           attentile_tensor* gradient) {
  using namespace attentile::api;
  return guarded("gradient_result", [&] {
    require_destination(gradient, "gradient");
    const attentile::Argument model = input("tensor", attentile::Argument("", tensor).view());
    attentile_tensor described = in_order_of(model, model.shape());
    described.data = gradient->data;
    *gradient = described;
  });
}
