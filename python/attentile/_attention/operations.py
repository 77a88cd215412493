"""Dense, packed and sparse attention as operations: their results, autocast and derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast, autocast_unless_float32
from attentile._attention import (
    fallback,
    jagged,
    packed_fallback,
    packed_tangent,
    second,
    sparse_fallback,
    tangent,
)
from attentile._attention.arguments import DETERMINISTIC, RETURN_LSE, RETURN_WEIGHTS
from attentile._attention.axes import DENSE_AXES, PACKED_AXES, SPARSE_AXES, fold_sparse
from attentile._layout import Spec, batch_and_heads, dense, dense_like, wide_type
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import Options, Tensors


def _layouts(
    q: Tensor, out: Sequence[int], rows: Sequence[int], keys: int, options: Options
) -> list[Spec | None]:
    return [
        dense_like(q, out),
        dense(rows, wide_type(q.dtype)) if options[RETURN_LSE] else None,
        dense([*rows, keys], q.dtype) if options[RETURN_WEIGHTS] else None,
        dense([*rows, 2], wide_type(q.dtype)),
    ]


def _dense_layouts(tensors: Tensors, options: Options) -> list[Spec | None]:
    q, k, v = tensors[:3]
    rows = [*batch_and_heads(q, k, v), *q.shape[-2:-1]]
    return _layouts(q, [*rows, *v.shape[-1:]], rows, k.shape[-2] if k.dim() > 1 else 0, options)


def _packed_layouts(tensors: Tensors, options: Options) -> list[Spec | None]:
    q, _, v = tensors[:3]
    return _layouts(q, [*q.shape[:-1], *v.shape[-1:]], q.shape[:-1][::-1], 0, options)


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    q, k, v = (autocast(each, dtype) for each in tensors[:3])
    return q, k, v, *[autocast_unless_float32(each, dtype) for each in tensors[3:]]


def _settle_determinism(_: Tensors, options: Options) -> Options:
    """As in PyTorch's own operators, the global switch counts when the backward pass runs."""
    settled = list(options)
    if settled[DETERMINISTIC] is None:
        settled[DETERMINISTIC] = torch.are_deterministic_algorithms_enabled()
    return settled


def _derivative(backward: Backward, **higher: Any) -> Derivative:
    def gradients(saved: Tensors, options: Options, needed: Any, given: Any) -> list[Any]:
        grad_out, grad_lse, grad_weights = given
        if grad_out is None:
            grad_out = torch.zeros_like(saved[-2])
        tensors = (*saved, grad_out, grad_lse, grad_weights)
        return backward.gradients(tensors, (*options, False), needed)

    return Derivative(
        lambda tensors, _, results: (*tensors, results[0], results[3]), gradients, **higher
    )


# After the forward pass's options it takes `partial_rows`, as the C struct describes it.
DENSE_BACKWARD = Backward("attention", settle=_settle_determinism)
PACKED_BACKWARD = Backward("attention_varlen", settle=_settle_determinism)
# All give out, lse and weights.
DENSE = Operation(
    "attention",
    _dense_layouts,
    axes=DENSE_AXES,
    jagged=lambda *call: jagged.attend(PACKED, *call),
    formula=fallback.run,
    cast=_cast,
    derivative=_derivative(DENSE_BACKWARD, tangents=tangent.tangents, second=second.second),
    hidden=1,
)
PACKED: Operation = Operation(
    "attention_varlen",
    _packed_layouts,
    axes=PACKED_AXES,
    formula=packed_fallback.run,
    cast=_cast,
    derivative=_derivative(
        PACKED_BACKWARD,
        tangents=packed_tangent.tangents,
        second=packed_tangent.second,
    ),
    hidden=1,
)
SPARSE = Operation(
    "sparse_attention",
    _dense_layouts,
    axes=SPARSE_AXES,
    fold=fold_sparse,
    formula=sparse_fallback.run,
    cast=_cast,
    derivative=_derivative(Backward("sparse_attention", "sparse.attention", _settle_determinism)),
    hidden=1,
    label="sparse.attention",
)


def row_stats_of(lse: Tensor) -> Tensor:
    """For a backward pass with `partial_rows`. An infinite LSE marks a row that sees no key."""
    dead = lse.isinf()
    residues = torch.zeros_like(lse).masked_fill(dead, -torch.inf)
    return torch.stack([lse.masked_fill(dead, 0), residues], dim=-1)
