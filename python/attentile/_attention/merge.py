"""attentile.merge_attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_tensors
from attentile._errors import ArgumentError, ArgumentTypeError
from attentile._layout import Spec, broadcast_shape, dense, dense_like, wide_type
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import Options, Tensors

_NAME = "merge_attention"
_MAX_PARTS = 8
_SLOTS = 2 * _MAX_PARTS  # the operator takes outs[0], lses[0], outs[1] and so on


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins the results of attention over disjoint sets of keys into the result over all of them.

    Exactly one part should have been given the `sinks`. A row of a part whose LSE is -inf counts
    for nothing, whatever it holds; if every part's is, the row gets zeros and an LSE of -inf.

    Args:
        outs: one or more tensors `[..., Hq, L, Dv]`, or a tensor that stacks them. Batch axes of
            size 1 broadcast. float32, float16 and bfloat16 may be mixed.
        lses: as many tensors `[..., Hq, L]`, as `return_lse` gives them.

    Returns:
        `(out, lse)`, both with gradients. `out` has the first part's memory order, and the parts'
        type if they all have the same, and otherwise float32.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(outs) != len(lses) or not outs:
        raise ArgumentError(
            f"{_NAME}: there are {len(outs)} outs and {len(lses)} lses; "
            "expected as many of each, and at least one"
        )
    parts = _broadcast(outs, lses)
    mixed = any(each.dtype != outs[0].dtype for each in outs)
    # Results between the rounds are wide, so that any number of parts is rounded only once.
    rounds = len(parts) > _SLOTS
    while len(parts) > _SLOTS:
        groups = [parts[first : first + _SLOTS] for first in range(0, len(parts), _SLOTS)]
        parts = [each for group in groups for each in _run(group, wide=True)]
    out, lse = _run(parts, mixed)
    return out.to(outs[0].dtype) if rounds and not mixed else out, lse


def _parts(name: str, given: object) -> list[Tensor]:
    if isinstance(given, Tensor) and given.dim() > 0:
        given = given.unbind()
    if not isinstance(given, (tuple, list)):
        raise ArgumentTypeError(
            f"{_NAME}: {name} is of type {type(given).__name__}; expected a sequence of tensors"
        )
    check_tensors(_NAME, [f"{name}[{part}]" for part in range(len(given))], given, len(given))
    return list(given)


def _broadcast(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> list[Tensor]:
    """Each out and then its lse, all with one batch shape."""
    batch = broadcast_shape(*[each.shape[:-3] for each in outs])
    shape = [*batch, *outs[0].shape[-3:]]
    parts = []
    for part, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        sizes = zip(out.shape[:-3][::-1], batch[::-1], strict=False)
        if out.shape[-3:] != outs[0].shape[-3:] or any(a != 1 and a != b for a, b in sizes):
            raise ArgumentError(
                f"{_NAME}: outs[{part}] has shape {list(out.shape)}; expected {shape}"
            )
        if lse.shape != out.shape[:-1]:
            raise ArgumentError(
                f"{_NAME}: lses[{part}] has shape {list(lse.shape)}; "
                f"expected {list(out.shape[:-1])}"
            )
        whole = list(out.shape) == shape
        parts += [out, lse] if whole else [out.expand(shape), lse.expand(shape[:-1])]
    return parts


def _run(parts: Sequence[Tensor], wide: bool) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _MERGE((*parts, *[None] * (_SLOTS - len(parts))), (wide,))
    return results


def _layouts(parts: Tensors, options: Options) -> list[Spec]:
    out, wide = dense_like(parts[0]), wide_type(parts[0].dtype)
    return [
        Spec(out.shape, out.strides, wide if options[0] else out.dtype),
        dense(out.shape[:-1], wide),
    ]


def _in_pytorch(parts: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    outs = [each for each in parts[::2] if each is not None]
    lses = torch.stack(list(parts[1 : 2 * len(outs) : 2]))
    dead = lses == -math.inf
    empty = dead.all(0)
    lses = lses.masked_fill(empty, 0)
    values = torch.stack([each.to(lses.dtype) for each in outs]).masked_fill(dead[..., None], 0)
    out = (lses.softmax(0)[..., None] * values).sum(0)
    return out if options[0] else out.to(outs[0].dtype), lses.logsumexp(0).masked_fill(
        empty, -math.inf
    )


def _gradients(parts: Tensors, _: Options, needed: Sequence[bool], given: Any) -> list[Any]:
    grad_out, grad_lse = given
    if grad_out is None:
        grad_out = parts[0].new_zeros(()).expand(parts[0].shape)
    return _BACKWARD.gradients((*parts, grad_out, grad_lse), (), needed)


_BACKWARD = Backward(_NAME)
_MERGE = Operation(
    _NAME,
    _layouts,
    formula=_in_pytorch,
    derivative=Derivative(lambda parts, *_: parts, _gradients),
    axes={
        f"{name}{part}": axes
        for part in (*range(_MAX_PARTS), "")
        for name, axes in (("out", "*Hld"), ("lse", "*Hl"))
    },
    tensor_labels=[f"{name}[{part}]" for part in range(_MAX_PARTS) for name in ("outs", "lses")],
)
