"""Sparse attention in PyTorch's own operators, for float64 on a GPU and other kinds of device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._attention import fallback
from attentile._attention.arguments import Inputs
from attentile._layout import wide_type


def run(tensors: Sequence[Any], options: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Dense attention, with the logarithm of how often each key is listed as its bias."""
    inputs, indices = Inputs(*tensors[:-1]), tensors[-1]
    q, k, v = inputs[:3]
    times = _times_listed(indices, q, k.shape[-2], *options[-2:])
    listed = (times > 0).flatten(0, -2).any(dim=0)[:, None]
    mask = times != 0 if inputs.mask is None else inputs.mask & (times != 0)
    k, v = (torch.where(listed, each, 0) for each in (k, v))
    dense = inputs._replace(k=k, v=v, mask=mask, bias=times.clamp(min=1).log())
    return fallback.run(dense, options[:-2])


def _times_listed(
    indices: Tensor, q: Tensor, keys: int, block_queries: int, block_keys: int
) -> Tensor:
    """`[..., Hq, L, S]`, with NaN in the rows whose list has an entry past the last block."""
    lists = indices.long() if indices.dim() > 2 else indices.long()[None]
    blocks = -(-keys // block_keys)
    # The first and the last slot count the void entries and the bad ones.
    times = lists.new_zeros(*lists.shape[:-1], blocks + 2)
    times = times.scatter_add(-1, lists.clamp(-1, blocks) + 1, torch.ones_like(lists))
    times = torch.where(times[..., -1:] > 0, math.nan, times[..., 1:-1].to(wide_type(q.dtype)))
    heads = q.shape[-3] if q.dim() > 2 else 1
    times = times.repeat_interleave(heads // max(lists.shape[-3], 1), dim=-3)
    query, key = (torch.arange(count, device=q.device) for count in (q.shape[-2], keys))
    return times[..., query // block_queries, :][..., key // block_keys]
