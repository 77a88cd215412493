#include "blas.hpp"

#include <algorithm>
#include <limits>

namespace attentile::torch {
namespace {

// The axes of one tensor, counted from its first.
struct Roles {
  std::array<int, ATTENTILE_MAX_BATCHING_DIMS> batching{};
  int batch_rank = 0;
  int rows = 0;
  int columns = 0;

  Roles transposed() const { return {batching, batch_rank, columns, rows}; }
};

Roles last_two(const attentile_tensor& tensor) {
  return {{0, 1, 2, 3, 4, 5}, tensor.rank - 2, tensor.rank - 2, tensor.rank - 1};
}

// The rows are the free axis, and the columns the contracted one. The library has checked the axes.
Roles roles_of(const attentile_batched_matmul_args& args, int side) {
  const attentile_tensor& tensor = side == 0 ? args.x : args.y;
  const auto from_first = [&](int64_t axis) {
    return static_cast<int>(axis < 0 ? axis + tensor.rank : axis);
  };
  Roles roles = last_two(tensor);
  roles.columns = from_first(args.contracting_dims[side]);
  roles.rows = tensor.rank * (tensor.rank - 1) / 2 - roles.columns;  // the sum of the axes left
  for (int place = 0; place < roles.batch_rank; ++place) {
    if (args.has_batching_dims != 0)
      roles.batching[place] = from_first(args.batching_dims[side][place]);
    roles.rows -= roles.batching[place];
  }
  return roles;
}

// A tensor as [batch, rows, columns].
struct Matrices {
  const attentile_tensor* tensor;
  std::array<int64_t, 3> shape;
  std::array<int64_t, 3> strides;
};

// Nothing if BLAS cannot address it so. `whole` is the product, whose batch axes come first.
std::optional<Matrices> as_matrices(const attentile_tensor& tensor, const Roles& roles,
                                    const attentile_tensor& whole) {
  int64_t count = 1, step = 0;
  for (int back = 1; back <= whole.rank - 2; ++back) {
    const int64_t size = whole.shape[whole.rank - 2 - back];
    const int axis = back <= roles.batch_rank ? roles.batching[roles.batch_rank - back] : -1;
    const int64_t stride = axis < 0 || tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
    if (count == 1) step = stride;
    if (size != 1 && stride != step * count) return {};
    count *= size;
  }
  const int64_t rows = tensor.shape[roles.rows], columns = tensor.shape[roles.columns];
  // The stride of an axis of size 1 is ours to choose.
  const int64_t along = columns == 1 ? 1 : tensor.strides[roles.columns];
  const int64_t down = rows != 1 ? tensor.strides[roles.rows] : along == 1 ? columns : 1;
  const bool addressable = (along == 1 && down >= columns) || (down == 1 && along >= rows);
  if (!addressable || std::min({count, rows, columns}) == 0 ||
      std::max({count, rows, columns, down, along}) > std::numeric_limits<int32_t>::max()) {
    return {};
  }
  return Matrices{
      &tensor, {count, rows, columns}, {count > 1 ? step : rows * columns, down, along}};
}

// Computes left @ right into a result of the call, if BLAS takes all three.
bool multiply(Call& call, const char* label, const std::optional<Matrices>& result,
              const std::optional<Matrices>& left, const std::optional<Matrices>& right) {
  // A result that broadcasts is a sum over the batch, for which BLAS would need a temporary.
  if (!result || !left || !right || result->strides[0] == 0) return false;
  if (call.explains()) {
    call.add_text(std::string("batched_matmul: ") + label +
                  " runs on PyTorch's BLAS, which takes it without a copy\n");
    return true;
  }
  std::array<Tensor, 3> views;
  const auto view = [&](const Matrices& matrices, Tensor& owner) {
    const attentile_tensor& tensor = *matrices.tensor;
    TensorHandle handle = call.tensor_of(tensor);
    if (tensor.rank == 3 && std::equal(tensor.shape, tensor.shape + 3, matrices.shape.begin()) &&
        std::equal(tensor.strides, tensor.strides + 3, matrices.strides.begin())) {
      return handle;
    }
    check_libtorch(libtorch.aoti_torch__reinterpret_tensor(handle, 3, matrices.shape.data(),
                                                           matrices.strides.data(), 0, &handle));
    owner.reset(handle);
    return handle;
  };
  const auto bmm =
      call.device().is_gpu() ? libtorch.aoti_torch_cuda_bmm_out : libtorch.aoti_torch_cpu_bmm_out;
  check_libtorch(bmm(view(*result, views[0]), view(*left, views[1]), view(*right, views[2])));
  return true;
}

}  // namespace

bool multiply_by_blas(Call& call, const attentile_batched_matmul_args& args) {
  // Describing the result has checked the axes and sizes. The library reports a wrong type.
  return args.x.dtype == args.y.dtype &&
         multiply(call, "out", as_matrices(args.out, last_two(args.out), args.out),
                  as_matrices(args.x, roles_of(args, 0), args.out),
                  as_matrices(args.y, roles_of(args, 1).transposed(), args.out));
}

bool differentiate_by_blas(Call& call, const attentile_batched_matmul_args& args,
                           attentile_batched_matmul_gradients& gradients) {
  const attentile_context context = call.make_context();
  size_t unused = 0;
  check(attentile_batched_matmul_backward_workspace(&args, &gradients, &context, &unused));
  const attentile_tensor& given = gradients.out;
  bool all = true;
  for (const int side : {0, 1}) {
    attentile_tensor& gradient = side == 0 ? gradients.x : gradients.y;
    if (gradient.dtype == ATTENTILE_ABSENT) continue;
    const bool done = multiply(
        call, side == 0 ? "the gradient of x" : "the gradient of y",
        as_matrices(gradient, roles_of(args, side), given),
        as_matrices(given, side == 0 ? last_two(given) : last_two(given).transposed(), given),
        as_matrices(side == 0 ? args.y : args.x, roles_of(args, 1 - side), given));
    if (done) gradient.dtype = ATTENTILE_ABSENT;
    all = all && done;
  }
  return all;
}

}  // namespace attentile::torch
