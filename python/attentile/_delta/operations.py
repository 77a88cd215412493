"""The delta rule as operations: their results, autocast and derivative."""

from collections.abc import Sequence
from typing import Any

import torch

from attentile._arguments import autocast
from attentile._delta import fallback
from attentile._delta.arguments import Inputs, out_layout, result_layouts
from attentile._jagged import as_recurrence
from attentile._native.mapping import into_sequences, without_batch
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import Options, Tensors

_BACKWARD = Backward("delta_rule")
_CU_SEQLENS = Inputs._fields.index("cu_seqlens")
_AXES = {
    **dict.fromkeys(
        ("q", "k", "v", "out", "feature_log_decay", "initial_state", "state"), "...Hld"
    ),
    **dict.fromkeys(("beta", "log_decay"), "...Hl"),
}
_PACKED_AXES = without_batch(_AXES)
_POOL_AXES = {"states": "pHde", "state_indices": "b@"}
_SERVING_AXES = {name: f"b{axes}" for name, axes in _PACKED_AXES.items()}


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """A gate keeps its precision: unless it has autocast's type already, it becomes float32."""
    q, k, v = (autocast(each, dtype) for each in tensors[:3])
    gates = [
        x if x is None or x.dtype == dtype else autocast(x, torch.float32) for x in tensors[3:6]
    ]
    return q, k, v, *gates, *tensors[6:]


def _gradients(saved: Tensors, options: Options, needed: Sequence[bool], given: Any) -> list[Any]:
    if given[0] is not None:
        return _BACKWARD.gradients((*saved, *given), options[:-1], needed)
    # Only the state was used, which nothing in q may reach.
    q, *others = saved
    no_q, grad_out = (
        q.new_zeros(shape[-1]).expand(*shape) for shape in (q.shape, out_layout(saved).shape)
    )
    tensors = (no_q, *others, grad_out, given[1])
    found = _BACKWARD.gradients(tensors, options[:-1], (False, *needed[1:]))
    return [torch.zeros_like(q) if needed[0] else None, *found[1:]]


# It gives out and the final state. Its backward pass needs nothing but the inputs.
DELTA_RULE = Operation(
    "delta_rule",
    result_layouts,
    formula=fallback.run,
    cast=_cast,
    derivative=Derivative(lambda tensors, *_: tensors, _gradients),
    axes=lambda tensors: _AXES if tensors[_CU_SEQLENS] is None else _PACKED_AXES,
    jagged=as_recurrence(_CU_SEQLENS),
)
WITH_STATES = Operation(
    "delta_rule_with_states",
    lambda tensors, _: [out_layout(tensors)],
    formula=fallback.run_with_states,
    cast=_cast,
    axes=lambda tensors: {
        **(_SERVING_AXES if tensors[_CU_SEQLENS] is None else _PACKED_AXES),
        **_POOL_AXES,
    },
    fold=into_sequences,
)
