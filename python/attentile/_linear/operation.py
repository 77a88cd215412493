"""Linear attention as an operation: its results, autocast and derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast
from attentile._linear import fallback
from attentile._linear.arguments import Options, result_layouts
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import Tensors

_NORMALIZE = Options._fields.index("normalize")
_BACKWARD = Backward("linear_attention")


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    q, k, v = (autocast(each, dtype) for each in tensors[:3])
    log_decay, feature_log_decay = (autocast(tensors[i], torch.float32) for i in (3, 7))
    return q, k, v, log_decay, *tensors[4:7], feature_log_decay, tensors[8]


def _save(tensors: Tensors, options: Any, results: Any) -> Tensors:
    # Only the normaliser's derivative needs `out`, so without it a caller may overwrite that.
    return *tensors, *((results[0], results[3]) if options[_NORMALIZE] else (None, None))


def _gradients(saved: Tensors, options: Any, needed: Sequence[bool], given: Any) -> list[Any]:
    if given[0] is not None:
        return _BACKWARD.gradients((*saved, *given), options, needed)
    # Only the state was used, which nothing in q may reach.
    q, *others, out, denominators = saved
    out_layout: Any = result_layouts(saved[:-2], options)[0]
    grad_out = _zero_rows(q, out_layout.shape)
    if options[_NORMALIZE]:
        out, denominators = grad_out, torch.zeros_like(denominators)
    tensors = (_zero_rows(q, q.shape), *others, out, denominators, grad_out, *given[1:])
    found = _BACKWARD.gradients(tensors, options, (False, *needed[1:]))
    return [torch.zeros_like(q) if needed[0] else None, *found[1:]]


def _zero_rows(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(shape[-1]).expand(*shape)


# It gives out, kv and k_sum.
LINEAR = Operation(
    "linear_attention",
    result_layouts,
    formula=fallback.run,
    cast=_cast,
    derivative=Derivative(_save, _gradients),
    hidden=1,
)
