"""Reads flash-attn's arguments, and reports mistakes under the names that it gives them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_axes, check_tensors, integer, pair, real
from attentile._errors import ArgumentError, ArgumentTypeError

BATCHED = ("batch", "tokens", "heads", "features")
PACKED = BATCHED[1:]

Window = Sequence[int] | Tensor


def heads_first(function: str, **tensors: Any) -> list[Tensor]:
    check_axes(function, BATCHED, **tensors)
    return [tensor.transpose(1, 2) for tensor in tensors.values()]


def unstacked(
    function: str, name: str, stacked: Tensor, count: int, axes: Sequence[str]
) -> Sequence[Tensor]:
    """Views of the tensors that are stacked on the axis before the heads."""
    check_tensors(function, [name], [stacked], required=1)
    if stacked.dim() != len(axes) + 1 or stacked.shape[-3] != count:
        expected = ", ".join([*axes[:-2], str(count), *axes[-2:]])
        raise ArgumentError(
            f"{function}: {name} has shape {list(stacked.shape)}; expected [{expected}]"
        )
    return stacked.unbind(-3)


def check_integers(function: str, name: str, tensor: Any, *shape: int | str) -> None:
    """None passes. An axis that is given by a name may have any size."""
    check_tensors(function, [name], [tensor], required=0)
    if tensor is None:
        return
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(
            f"{function}: {name} has type {tensor.dtype}; expected torch.int32 or torch.int64"
        )
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.dim() != len(shape) or any(not isinstance(a, str) and a != b for a, b in sizes):
        expected = ", ".join(map(str, shape))
        raise ArgumentError(
            f"{function}: {name} has shape {list(tensor.shape)}; expected [{expected}]"
        )


def whole_number(function: str, name: str, value: Any) -> int:
    """Code written for flash-attn often passes a tensor of one element."""
    return integer(function, name, value.item() if _is_number(value) else value)


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def spoiled_unless(valid: Tensor, x: Tensor, problem: str, values: Tensor, expected: str) -> Tensor:
    """The rule for bad values in a tensor: an error on the CPU, and NaN where that would wait."""
    if torch.compiler.is_compiling() or not (x.is_cpu or _may_wait(x)):
        return torch.where(valid, x, torch.nan)
    if not valid.all():
        raise ArgumentError(f"{problem} is {values.tolist()}; expected {expected}")
    return x


def _may_wait(x: Tensor) -> bool:
    asked = os.environ.get("ATTENTILE_CHECK") == "1"
    return asked and x.is_cuda and not torch.cuda.is_current_stream_capturing()


def score_options(
    function: str, scale: float | None, causal: bool, window_size: Window, softcap: float
) -> dict[str, Any]:
    """As attentile's own options."""
    given = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    sides = [
        whole_number(function, "a side of window_size", side)
        for side in pair(function, "window_size", given)
    ]
    return {
        "scale": None if scale is None else real(function, "softmax_scale", scale),
        "causal": bool(causal),
        "window": tuple(None if side < 0 else side for side in sides),
        "softcap": None if real(function, "softcap", softcap) <= 0 else softcap,
    }


def is_batch_invariant(function: str, num_splits: int) -> bool:
    """Callers fix the number of splits so that the batch has no say in a sequence's bits."""
    return integer(function, "num_splits", num_splits) > 0
