"""attentile.attention_scores, attentile.triangular_matmul and attentile.batched_matmul."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from attentile._arguments import autocast, autocast_type, check_tensors, integer, real, signed_real
from attentile._attention.fallback import applies as falls_back
from attentile._dispatch import needs_dispatcher, refuse_tangents
from attentile._errors import ArgumentError, ArgumentTypeError
from attentile._explain import current_report
from attentile._linear.entries import FEATURE_MAPS
from attentile._products import repeats
from attentile._products.autograd import (
    BATCHED,
    SCORES,
    TRIANGULAR,
    Operation,
    copy_into,
    needs_gradient,
)
from attentile._products.axes import Dims
from attentile._products.entries import MAX_BATCHING_DIMS, Backward, ScoreOptions, TriangularOptions


def attention_scores(
    q: Tensor,
    k: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    feature_map: Literal["relu", "elu+1"] | None = None,
    fill: float | None = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """The score matrix `scale * f(q) @ f(k).mT`, with f the feature map.

    Args:
        q: `[..., Hq, L, D]`, with any strides. Batch axes of size 1 broadcast.
        k: `[..., Hkv, S, D]`. Query head h uses head `h // (Hq / Hkv)`.
        scale: the default is `1 / sqrt(D)`.
        causal: computes only the elements with `j <= i + S - L`.
        fill: with `causal`, what the other elements hold. None leaves them untouched.
        out: is written instead of a new tensor. It may have any strides, and overlap no input.

    Returns:
        `[..., Hq, L, S]`: `out`, or else a contiguous tensor.
    """
    name = SCORES.name
    if not isinstance(feature_map, str | None) or feature_map not in FEATURE_MAPS:
        raise ArgumentError(
            f"{name}: feature_map is {feature_map!r}; expected None, 'relu' or 'elu+1'"
        )
    options = ScoreOptions(
        None if scale is None else real(name, "scale", scale),
        bool(causal),
        FEATURE_MAPS.index(feature_map),
        None if fill is None else signed_real(name, "fill", fill),
    )
    return _run(SCORES, q, k, options, out)


def triangular_matmul(
    p: Tensor, v: Tensor, *, transpose: bool = False, out: Tensor | None = None
) -> Tensor:
    """`tril(p, S - L) @ v`. What p holds above that diagonal never matters, even if it is NaN.

    Args:
        p: `[..., Hq, L, S]`, with any strides. Batch axes of size 1 broadcast.
        v: `[..., Hkv, S, Dv]`. Head h of p uses head `h // (Hq / Hkv)`.
        transpose: computes `tril(p, S - L).mT @ v` instead, so v has L tokens and the result S.
        out: is written instead of a new tensor. It may have any strides, and overlap no input.

    Returns:
        `[..., Hq, L, Dv]`: `out`, or else a tensor in v's memory order.
    """
    return _run(TRIANGULAR, p, v, TriangularOptions(bool(transpose)), out)


def batched_matmul(
    x: Tensor,
    y: Tensor,
    *,
    contracting_dims: Sequence[int] = (-1, -2),
    batching_dims: Sequence[Sequence[int]] | None = None,
) -> Tensor:
    """A batched matrix product over any axes, with nothing permuted in memory.

    Each tensor has one contracted axis and one free axis; the rest are batching axes.

    Args:
        contracting_dims: the axis of x and the axis of y that are summed over.
        batching_dims: x's batching axes and y's, matched by position; a size of 1 broadcasts. The
            default is all but the last two, so it is required if another axis is contracted.

    Returns:
        A contiguous `[batch..., x's free axis, y's free axis]`.
    """
    given = contracting_dims, batching_dims
    result = repeats.run(x, y, given)
    if result is None:
        dims = _read_dims(contracting_dims, batching_dims)
        result = _run(BATCHED, x, y, dims, None)
        repeats.learn(x, y, given, dims)
    return result


def _read_dims(contracting_dims: Any, batching_dims: Any) -> Dims:
    contracting = _axes("contracting_dims", _pair("contracting_dims", contracting_dims))
    if batching_dims is None:
        return Dims(contracting, None, None)
    of_x, of_y = (_axes("batching_dims", each) for each in _pair("batching_dims", batching_dims))
    if len(of_x) != len(of_y) or len(of_x) > MAX_BATCHING_DIMS:
        raise ArgumentError(
            f"{BATCHED.name}: batching_dims has {len(of_x)} axes of x and {len(of_y)} of y; "
            f"expected the same number, at most {MAX_BATCHING_DIMS}"
        )
    return Dims(contracting, of_x, of_y)


def _pair(name: str, value: Any) -> Sequence[Any]:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return value
    raise ArgumentTypeError(f"{BATCHED.name}: {name} is {value!r}; expected a pair: x's, then y's")


def _axes(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list, range)):
        raise ArgumentTypeError(f"{BATCHED.name}: {name} holds {value!r}; expected a tuple of axes")
    return tuple([integer(BATCHED.name, f"an axis in {name}", axis) for axis in value])


def _run(
    operation: Operation, first: Tensor, second: Tensor, options: Any, out: Tensor | None
) -> Tensor:
    check_tensors(operation.name, (*operation.inputs, "out"), (first, second, out), required=2)
    # As in PyTorch, autocast leaves a call with `out` alone.
    if out is None and (dtype := autocast_type(first)) is not None:
        first, second = autocast(first, dtype), autocast(second, dtype)
    elsewhere = falls_back(first)
    if out is not None:
        _check_out(operation, first, second, out, options, elsewhere)
    elif elsewhere and not torch.compiler.is_compiling():
        operation.native.forward.validate((first, second), options)
    if (report := current_report()) is not None:
        return _explain(report, operation, first, second, options, out)
    if elsewhere:
        result = operation.formula(first, second, options)
        return result if out is None else copy_into(out, result, options)
    refuse_tangents(operation.name, (first, second, out))
    if out is not None:
        return operation.run_into(first, second, out, options)
    fresh: Tensor = operation.run(first, second, options)
    return fresh


def _check_out(
    operation: Operation, first: Tensor, second: Tensor, out: Tensor, options: Any, elsewhere: bool
) -> None:
    """What the library cannot see, or will not if the result is copied to `out`."""
    if torch.compiler.is_compiling():
        (spec,) = operation.native.forward.result_specs((first, second), options)
        if spec is not None and (list(out.shape) != list(spec.shape) or out.dtype != spec.dtype):
            raise ArgumentError(f"{operation.name}: out does not have the result's shape and type")
        return
    tracked = needs_gradient(first, second, out)
    owner = out if out._base is None else out._base
    if tracked and owner.requires_grad and owner.is_leaf:
        raise ArgumentError(
            f"{operation.name}: out is a leaf that requires a gradient, or a view of one"
        )
    if elsewhere or (tracked and needs_dispatcher((first, second, out))):
        operation.native.into.validate((first, second, out), options)


def _explain(
    report: list[str],
    operation: Operation,
    first: Tensor,
    second: Tensor,
    options: Any,
    out: Tensor | None,
) -> Tensor:
    native = operation.native
    (spec,) = native.forward.result_specs((first, second), options)
    assert spec is not None
    zeros = spec.empty(first).zero_()
    if falls_back(first):
        report.append(
            f"{operation.name}: runs on PyTorch's own operators, because attentile has no kernel "
            f"for {first.dtype} on {first.device.type}"
        )
        return zeros
    if out is None:
        report.append(native.forward.explain((first, second), options))
    else:
        report.append(native.into.explain((first, second, out), options))
    if not needs_gradient(first, second):
        return zeros
    call = Backward(options, (first.requires_grad, second.requires_grad))
    report.append(native.backward.explain((first, second, zeros), call))
    # Or the next layer would omit its backward pass.
    return zeros.requires_grad_().clone()
