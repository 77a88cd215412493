"""The tensors, options and results of linear attention's operator, in their order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attentile._layout import Spec, batch_and_heads, dense, dense_like, wide_type


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor | None
    initial_kv: Tensor | None
    initial_k_sum: Tensor | None
    key_lengths: Tensor | None
    feature_log_decay: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float
    eps: float
    causal: bool
    normalize: bool
    feature_map: int
    return_state: bool


def result_layouts(tensors: Sequence[Any], given: Sequence[Any]) -> list[Spec | None]:
    """Of out, kv, k_sum and the denominators."""
    q, k, v = tensors[:3]
    options, wide = Options(*given), wide_type(q.dtype)
    rows = [*batch_and_heads(q, k, v), *q.shape[-2:-1]]
    heads, cu_seqlens = batch_and_heads(k, q, v), Inputs(*tensors).cu_seqlens
    if cu_seqlens is not None:
        heads = [max(cu_seqlens.numel() - 1, 0), *heads[-1:]]
    k_sum = [*heads, *k.shape[-1:]]
    return [
        dense_like(q, [*rows, *v.shape[-1:]]),
        dense([*k_sum, *v.shape[-1:]], wide) if options.return_state else None,
        dense(k_sum, wide) if options.return_state else None,
        dense(rows, wide) if options.normalize else None,
    ]
