"""Hands a batched product to PyTorch's BLAS if that can take it as it lies, at full accuracy."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._layout import Spec, dense, dense_like
from attentile._native import entry
from attentile._native.abi import MAX_RANK
from attentile._native.entry import Entry, Tensors
from attentile._products import axes
from attentile._products.axes import Dims, Roles
from attentile._storage import bytes_held, bytes_spanned, check_storage

_LARGEST_INT = 2**31 - 1
_HALF_TYPES = (torch.float16, torch.bfloat16)
_GPU_SETTINGS: Any = torch.backends.cuda.matmul
_CPU_SETTINGS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]

_is_autocast_enabled = torch._C._is_any_autocast_enabled


class _View(NamedTuple):
    """[batch, rows, columns]."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def transposed(self) -> "_View":
        return _View(*((batch, columns, rows) for batch, rows, columns in self))


class Gemm(NamedTuple):
    """A view is None where bmm can do without it, since each costs the host about a launch."""

    left: _View | None
    right: _View | None
    result: _View | None
    spec: Spec  # of the result, as the caller sees it
    names: Sequence[str]  # of the factors
    spans: Sequence[int]  # their bytes

    @staticmethod
    def of(
        names: Sequence[str], factors: Sequence[Spec], views: Sequence[_View], spec: Spec
    ) -> "Gemm":
        left, right, result = (
            None if view == (tuple(tensor.shape), tuple(tensor.strides)) else view
            for tensor, view in zip((*factors, spec), views, strict=True)
        )
        contiguous = tuple(spec.strides) == tuple(dense(spec.shape, spec.dtype).strides)
        return Gemm(
            left,
            right,
            result if contiguous else views[2],
            spec,
            names,
            [bytes_spanned(each) for each in factors],
        )

    def run(self, left: Tensor, right: Tensor) -> Tensor:
        if bytes_held(left) < self.spans[0] or bytes_held(right) < self.spans[1]:
            check_storage("batched_matmul", self.names, (left, right))
        if self.left:
            left = left.as_strided(*self.left)
        if self.right:
            right = right.as_strided(*self.right)
        if self.result is None and not _is_autocast_enabled():  # which leaves `out=` alone
            return torch.bmm(left, right)
        shape, strides, dtype = self.spec
        result = entry.allocate(shape, strides, dtype=dtype, device=left.device)
        torch.bmm(left, right, out=result.as_strided(*self.result) if self.result else result)
        return result


def _view(tensor: Spec, roles: Roles, batch: Sequence[int]) -> _View | None:
    """The tensor as [batch, free, contracted], if BLAS can address it so."""
    own = [tensor.strides[axis] * (tensor.shape[axis] != 1) for axis in roles.batching]
    strides = [0] * (len(batch) - len(own)) + own
    count, step = 1, 0
    for size, stride in zip(reversed(batch), reversed(strides), strict=True):
        if count == 1:
            step = stride
        elif size != 1 and stride != step * count:
            return None
        count *= size
    rows, columns = tensor.shape[roles.free], tensor.shape[roles.contracted]
    down, along = tensor.strides[roles.free], tensor.strides[roles.contracted]
    # The stride of an axis of size 1 is ours to choose.
    along = 1 if columns == 1 else along
    down = down if rows != 1 else columns if along == 1 else 1
    if not ((along == 1 and down >= columns) or (down == 1 and along >= rows)):
        return None
    if max(count, rows, columns, down, along) > _LARGEST_INT:
        return None
    return _View((count, rows, columns), (step if count > 1 else rows * columns, down, along))


def _result_roles(rank: int) -> Roles:
    return Roles(tuple(range(rank - 2)), rank - 2, rank - 1)


def _valid_roles(x: Spec, y: Spec, dims: Dims) -> tuple[Roles, Roles] | None:
    """None for a call that is empty, or that the library would refuse."""
    roles = axes.both_roles(len(x.shape), len(y.shape), dims)
    if roles is None or 0 in (*x.shape, *y.shape) or max(len(x.shape), len(y.shape)) > MAX_RANK:
        return None
    of_x, of_y = roles
    pairs = zip(reversed(of_x.batching), reversed(of_y.batching), strict=False)
    clash = any(len({1, x.shape[i], y.shape[j]}) == 3 for i, j in pairs)
    same = x.dtype == y.dtype and x.shape[of_x.contracted] == y.shape[of_y.contracted]
    return roles if same and not clash else None


@functools.lru_cache(maxsize=1024)
def _forward_gemm(x: Spec, y: Spec, dims: Dims) -> Gemm | None:
    roles = _valid_roles(x, y, dims)
    if roles is None:
        return None
    out = dense(axes.result_shape(x.shape, y.shape, *roles), x.dtype)
    batch = out.shape[:-2]
    left, right = _view(x, roles[0], batch), _view(y, roles[1], batch)
    result = _view(out, _result_roles(len(out.shape)), batch)
    if not (left and right and result):
        return None
    return Gemm.of(("x", "y"), (x, y), (left, right.transposed(), result), out)


@functools.lru_cache(maxsize=1024)
def _gradient_gemm(x: Spec, y: Spec, grad_out: Spec, dims: Dims, side: int) -> Gemm | None:
    """The gradient of input `side` is grad_out, or its transpose, times the other input."""
    roles = _valid_roles(x, y, dims)
    if roles is None or grad_out.dtype != x.dtype:
        return None
    if list(grad_out.shape) != axes.result_shape(x.shape, y.shape, *roles):
        return None
    own, other = (y, x) if side else (x, y)
    batch = grad_out.shape[:-2]
    if math.prod(own.shape[axis] for axis in roles[side].batching) != math.prod(batch):
        return None  # a sum over the batch, for which BLAS would need a temporary
    spec = dense_like(torch.empty_strided(own.shape, own.strides, dtype=own.dtype, device="meta"))
    left = _view(grad_out, _result_roles(len(grad_out.shape)), batch)
    right, result = _view(other, roles[1 - side], batch), _view(spec, roles[side], batch)
    if not (left and right and result):
        return None
    views = left.transposed() if side else left, right, result
    return Gemm.of(("the gradient of out", "yx"[side]), (grad_out, other), views, spec)


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without instructions for a 16-bit type, PyTorch leaves BLAS for a slow loop."""
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return bool(torch.backends.mkldnn.is_available() and supported and supported())


def suits(tensors: Sequence[Tensor]) -> bool:
    """Whether PyTorch, as it is set now, keeps this library's promises for these tensors."""
    device, dtype, gpu = tensors[0].device, tensors[0].dtype, tensors[0].is_cuda
    for each in tensors[1:]:
        if each.device != device:
            return False
    if gpu and torch.are_deterministic_algorithms_enabled():
        return False
    if dtype == torch.float32:
        return (_GPU_SETTINGS if gpu else _CPU_SETTINGS).fp32_precision in ("none", "ieee")
    if dtype not in _HALF_TYPES:
        return dtype == torch.float64
    if gpu:
        return not (dtype == torch.float16 and _GPU_SETTINGS.allow_fp16_accumulation)
    return _cpu_multiplies(dtype)


def forward_gemm(x: Tensor, y: Tensor, dims: Dims) -> Gemm | None:
    return _forward_gemm(Spec.of(x), Spec.of(y), dims) if suits((x, y)) else None


def _explain(result: str) -> str:
    return f"batched_matmul: {result} runs on PyTorch's BLAS, which takes it without a copy\n"


class ForwardEntry(Entry[Dims]):
    def __call__(self, inputs: Any, options: Dims) -> list[Any]:
        gemm = forward_gemm(inputs[0], inputs[1], options)
        return [gemm.run(*inputs)] if gemm else super().__call__(inputs, options)

    def explain(self, inputs: Any, options: Dims) -> str:
        gemm = forward_gemm(inputs[0], inputs[1], options)
        return _explain("out") if gemm else super().explain(inputs, options)


class BackwardEntry(Entry[Any]):
    """Each gradient goes its own way."""

    def __call__(self, inputs: Any, options: Any) -> list[Any]:
        gemms, rest = self._divide(inputs, options)
        found = super().__call__(inputs, rest) if rest else [None, None]
        for side, gemm in gemms.items():
            found[side] = gemm.run(inputs[2], inputs[1 - side])
        return found

    def explain(self, inputs: Tensors, options: Any) -> str:
        gemms, rest = self._divide(inputs, options)
        texts = [_explain(f"the gradient of {'xy'[side]}") for side in gemms]
        return "".join(texts) + (super().explain(inputs, rest) if rest else "")

    @staticmethod
    def _divide(inputs: Any, call: Any) -> tuple[dict[int, Gemm], Any]:
        """What BLAS takes, and the call that is left for the library, if any is."""
        gemms = {}
        for side in (0, 1) if suits(inputs) else ():
            if call.wanted[side] and (
                gemm := _gradient_gemm(*map(Spec.of, inputs), call.options, side)
            ):
                gemms[side] = gemm
        wanted = tuple(each and side not in gemms for side, each in enumerate(call.wanted))
        return gemms, call._replace(wanted=wanted) if any(wanted) else None
