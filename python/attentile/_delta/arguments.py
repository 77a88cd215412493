"""The tensors and results of the delta rule's operators, in their order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attentile._layout import Spec, batch_and_heads, dense, dense_like, wide_type


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    log_decay: Tensor | None
    feature_log_decay: Tensor | None
    cu_seqlens: Tensor | None
    state: Tensor | None  # the initial one; or the pool, which its indices follow


def out_layout(tensors: Sequence[Any]) -> Spec:
    q, k, v = tensors[:3]
    return dense_like(q, [*batch_and_heads(v, q, k), *q.shape[-2:-1], *v.shape[-1:]])


def state_layout(tensors: Sequence[Any]) -> Spec:
    q, k, v, *_, cu_seqlens, _ = Inputs(*tensors)
    heads = batch_and_heads(v, q, k)
    if cu_seqlens is not None:
        heads = [max(cu_seqlens.numel() - 1, 0), *heads[-1:]]
    return dense([*heads, *k.shape[-1:], *v.shape[-1:]], wide_type(q.dtype))


def result_layouts(tensors: Sequence[Any], options: Sequence[Any]) -> list[Spec | None]:
    """Of out and the final state. The options are scale, l2_norm and return_state."""
    return [out_layout(tensors), state_layout(tensors) if options[-1] else None]
