"""Softmax attention as its definition reads, in the type of its inputs."""

import math

import torch


def formula(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    window=None,
    query_offset=None,
    key_ranges=None,
    mask=None,
    bias=None,
    alibi_slopes=None,
    softcap=None,
    sinks=None,
    indices=None,
    block_size=(1, 1),
    dropout_gains=None,
    **_,
):
    """Returns out, lse and weights by name. `dropout_gains` multiplies the weights."""
    heads, queries, features = q.shape[-3:]
    keys = k.shape[-2]
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    head = torch.arange(heads, device=q.device)
    k, v = (each[..., head * each.shape[-3] // max(heads, 1), :, :] for each in (k, v))

    offset = keys - queries if query_offset is None else query_offset
    offset = torch.as_tensor(offset, device=q.device).long()[..., None, None, None]
    p = torch.arange(queries, device=q.device)[:, None] + offset
    j = torch.arange(keys, device=q.device)

    logits = (q @ k.mT).expand(*batch, heads, queries, keys)
    logits = logits * (1 / math.sqrt(features) if scale is None else scale)
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    if bias is not None:
        logits = logits + bias.to(q.dtype)
    if alibi_slopes is not None:
        logits = logits - (alibi_slopes.double()[..., None, None] * (p - j).abs()).to(q.dtype)

    left, right = window or (None, None)
    keep = torch.ones_like(logits, dtype=torch.bool)
    if causal:
        keep &= j <= p
    if left is not None:
        keep &= p - j <= left
    if right is not None:
        keep &= j - p <= right
    if key_ranges is not None:
        keep &= (key_ranges[..., 0, None] <= j) & (j < key_ranges[..., 1, None])
    if mask is not None:
        keep &= mask
    if indices is not None:
        times = times_listed(indices, block_size, heads, queries, keys)
        keep &= times > 0
        logits = logits + times.clamp(min=1).double().log().to(q.dtype)
    logits = logits.masked_fill(~keep, -math.inf)

    if sinks is not None:
        column = sinks.to(q.dtype)[:, None, None].expand(*batch, heads, queries, 1)
        logits = torch.cat([logits, column], dim=-1)
    alive = (logits != -math.inf).any(dim=-1, keepdim=True)
    logits = torch.where(alive, logits, 0)
    weights = (logits.softmax(dim=-1) * alive)[..., :keys]
    lse = torch.where(alive[..., 0], logits.logsumexp(dim=-1), -math.inf)
    if dropout_gains is not None:
        weights = weights * dropout_gains.to(q.dtype)
    return {"out": weights @ v, "lse": lse, "weights": weights}


def times_listed(indices, block_size, heads, queries, keys):
    """How often each query's list names each key, as [..., Hq, L, S]."""
    head, query, key = (torch.arange(n, device=indices.device) for n in (heads, queries, keys))
    lists = indices if indices.dim() > 2 else indices[None]
    blocks = torch.arange(-(-keys // block_size[1]), device=indices.device)
    times = (lists[..., None] == blocks).sum(dim=-2)
    times = times[..., head * lists.shape[-3] // max(heads, 1), :, :]
    return times[..., query // block_size[0], :][..., key // block_size[1]]
