"""Jagged nested tensors, whose values are packed sequences."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._errors import ArgumentError, ArgumentTypeError
from attentile._native.operator import Options, Tensors


def jagged_axis(x: Tensor) -> int:
    """The one whose size is no number, and so equals none."""
    sizes = x.values().shape
    return next(axis for axis in range(1, x.dim()) if x.shape[axis] != sizes[axis - 1])


def nested_like(like: Any, values: Tensor, axis: int) -> Tensor:
    """With the same offsets, so that the two can be added, and padded to the same length."""
    from attentile._jagged_bounds import known_bounds

    sequences: tuple[Any, ...] = like.offsets(), like.lengths(), axis, *known_bounds(like)
    return torch.nested.nested_tensor_from_jagged(values, *sequences)


def check_alike(operation: str, names: Sequence[str], tensors: Sequence[Any]) -> None:
    """They must hold the same sequences. Offsets on a GPU are not read, as that would wait."""
    first = tensors[0]
    for name, x in zip(names, tensors, strict=True):
        if not isinstance(x, Tensor) or x.layout != torch.jagged:
            raise ArgumentTypeError(
                f"{operation}: {name} is not a jagged nested tensor, and another argument is; "
                "expected all of them to be, or none"
            )
        for own, expected in ((x.offsets(), first.offsets()), (x.lengths(), first.lengths())):  # type: ignore[attr-defined]
            if own is not expected and not _may_be_equal(own, expected):
                raise ArgumentError(
                    f"{operation}: {name} and {names[0]} hold different sequences; "
                    "expected the same offsets and lengths"
                )


def _may_be_equal(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return False
    return torch.compiler.is_compiling() or not a.is_cpu or bool((a == b).all())


def as_recurrence(cu_seqlens: int) -> Callable[[Any, Tensors, Options], Any]:
    """For an operation that takes offsets as its tensor of this number, and gives `out` first."""

    def run(operation: Any, tensors: Tensors, options: Options) -> Any:
        label, q = operation.label, tensors[0]
        by_token = [i for i, x in enumerate(tensors) if i < 3 or getattr(x, "is_nested", False)]
        names = [operation.tensor_names[i] for i in by_token]
        check_alike(label, names, [tensors[i] for i in by_token])
        if jagged_axis(q) != q.dim() - 2 or q.dim() > 4 or q.lengths() is not None:
            raise ArgumentError(
                f"{label}: q is jagged with shape {list(q.shape)}; expected "
                "[batch, heads, jagged tokens, features], with no gaps between the sequences"
            )
        if tensors[cu_seqlens] is not None:
            raise ArgumentError(f"{label}: cu_seqlens is given; a jagged q has its own offsets")
        packed = [x.values() if i in by_token else x for i, x in enumerate(tensors)]
        packed[cu_seqlens] = q.offsets()
        out, *others = operation(packed, options)
        return nested_like(q, out, out.dim() - 1), *others

    return run
