"""attentile.attention_scores, attentile.triangular_matmul and attentile.batched_matmul."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from attentile._arguments import MAX_RANK, integer, needs_gradient, pair, real
from attentile._errors import ArgumentError, ArgumentTypeError
from attentile._explain import current_report
from attentile._feature_map import read_feature_map
from attentile._native.operation import Operation
from attentile._native.operator import Options, Tensors
from attentile._native.passes import in_forward_mode
from attentile._products import blas
from attentile._products.operations import (
    BATCHED,
    SCORES,
    SCORES_INTO,
    TRIANGULAR,
    TRIANGULAR_INTO,
    check_out,
    copy_into,
)

_MAX_BATCHING_DIMS = MAX_RANK - 2
_LAST_TWO = (-1, -2)
_AXES_OF_BMM = (2, 1, 1, 0, 0)  # as _read_dims gives them
_pair = functools.partial(pair, BATCHED.name, meaning="(x's, y's)")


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
    options = (
        None if scale is None else real(name, "scale", scale),
        bool(causal),
        read_feature_map(name, feature_map),
        None if fill is None else real(name, "fill", fill),
    )
    return _run(SCORES, SCORES_INTO, (q, k), options, out)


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
    return _run(TRIANGULAR, TRIANGULAR_INTO, (p, v), (bool(transpose),), out)


def batched_matmul(
    x: Tensor,
    y: Tensor,
    *,
    contracting_dims: Sequence[int] = _LAST_TWO,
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
    axes = _read_dims(contracting_dims, batching_dims)
    if (axes is None or axes == _AXES_OF_BMM) and (
        plain := blas.try_plain_product(x, y)
    ) is not None:
        return plain
    out: Tensor = BATCHED((x, y), (axes, True))
    return out


def _read_dims(contracting: Any, batching_dims: Any) -> Sequence[int] | None:
    """As the operator's one list of axes."""
    if contracting is _LAST_TWO and batching_dims is None:
        return None
    contracted = _axes("contracting_dims", _pair("contracting_dims", contracting))
    if batching_dims is None:
        return [*contracted]
    of_x, of_y = _pair("batching_dims", batching_dims)
    of_x, of_y = _axes("batching_dims", of_x), _axes("batching_dims", of_y)
    if len(of_x) != len(of_y) or len(of_x) > _MAX_BATCHING_DIMS:
        raise ArgumentError(
            f"{BATCHED.name}: batching_dims has {len(of_x)} axes of x and {len(of_y)} of y; "
            f"expected the same number, at most {_MAX_BATCHING_DIMS}"
        )
    return *contracted, len(of_x), *of_x, *of_y


def _axes(name: str, value: Any) -> Sequence[int]:
    if not isinstance(value, (tuple, list, range)):
        raise ArgumentTypeError(f"{BATCHED.name}: {name} holds {value!r}; expected a tuple of axes")
    for axis in value:
        if type(axis) is not int or not -MAX_RANK <= axis < MAX_RANK:
            return [integer(BATCHED.name, f"an axis in {name}", axis) for axis in value]
    return value


def _run(
    product: Operation, into: Operation, factors: Tensors, options: Options, out: Tensor | None
) -> Tensor:
    if out is None:
        fresh: Tensor = product(factors, options)
        return fresh
    tensors, compiling = (*factors, out), torch.compiler.is_compiling()
    trains = in_forward_mode() or (
        torch.is_grad_enabled() and needs_gradient([x for x in tensors if isinstance(x, Tensor)])
    )
    if compiling or trains:
        into.check(tensors)
        if compiling:
            check_out(product, tensors, options)
        else:
            into.validate(tensors, options)
    if not trains:
        into(tensors, options)
        if not compiling and current_report() is None:
            torch.autograd.graph.increment_version(out)
        return out
    # An operator that writes to an argument cannot have a derivative. As in PyTorch, autocast
    # leaves a call with `out` alone.
    with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
        result: Tensor = product(factors, options)
    if current_report() is not None:
        return result
    try:
        copy_into(out, result, product, options)
    except RuntimeError as error:
        if "leaf" not in str(error):
            raise
        raise ArgumentError(
            f"{product.name}: out is a leaf that requires a gradient, or a view of one"
        ) from None
    return out
