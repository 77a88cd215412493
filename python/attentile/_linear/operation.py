"""Linear attention as an operation: its results, autocast and derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast
from attentile._errors import UnsupportedError
from attentile._jagged import as_recurrence
from attentile._linear import fallback
from attentile._linear.arguments import Inputs, Options, result_layouts
from attentile._native.derivative import Derivative, Term
from attentile._native.mapping import without_batch
from attentile._native.operation import Backward, Operation
from attentile._native.operator import Tensors

_NORMALIZE = Options._fields.index("normalize")
_BACKWARD = Backward("linear_attention")
_AXES = {
    **dict.fromkeys(("q", "k", "v", "out", "kv", "initial_kv", "feature_log_decay"), "...Hld"),
    **dict.fromkeys(("k_sum", "initial_k_sum", "denominators", "log_decay"), "...Hd"),
    "key_lengths": "...",
}
_Q, _K, _V, _KV, _K_SUM = map(Inputs._fields.index, ("q", "k", "v", "initial_kv", "initial_k_sum"))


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


def _terms(tensors: Tensors, options: Any, tangents: Tensors) -> list[Term]:
    """`out` is q times the state, which is k times v plus the initial state."""
    moved, given = Inputs(*tangents), Options(*options)
    curved = {
        "with a feature_map": given.feature_map,
        "with normalize": given.normalize,
        "by a decay": moved.log_decay is not None or moved.feature_log_decay is not None,
    }
    for why in (why for why, holds in curved.items() if holds):
        raise UnsupportedError(
            f"linear_attention: second derivatives and forward-mode ones are not supported {why}"
        )

    def or_zeros(place: int) -> Tensor:
        x = tangents[place]
        return _zero_rows(tensors[place], tensors[place].shape) if x is None else x

    terms = []
    if moved.q is not None:
        terms.append(Term({_Q: moved.q}, options))
    if moved.k is not None or moved.initial_k_sum is not None:
        replaced = {_K: or_zeros(_K), _KV: None, _K_SUM: moved.initial_k_sum}
        terms.append(Term(replaced, options, (0, 1, 2) if given.return_state else (0,)))
    if moved.v is not None or moved.initial_kv is not None:
        replaced = {_V: or_zeros(_V), _KV: moved.initial_kv, _K_SUM: None}
        terms.append(Term(replaced, options, (0, 1) if given.return_state else (0,)))
    return terms


def _zero_rows(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(shape[-1]).expand(*shape)


# It gives out, kv and k_sum.
LINEAR = Operation(
    "linear_attention",
    result_layouts,
    formula=fallback.run,
    cast=_cast,
    derivative=Derivative(_save, _gradients, terms=_terms),
    axes=lambda tensors: _AXES if Inputs(*tensors).cu_seqlens is None else without_batch(_AXES),
    jagged=as_recurrence(Inputs._fields.index("cu_seqlens")),
    hidden=1,
)
