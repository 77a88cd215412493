"""Linear attention in PyTorch's own operators, for float64 on a GPU and other kinds of device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._feature_map import mapped
from attentile._layout import broadcast_shape, wide_type
from attentile._linear.arguments import Inputs, Options, result_layouts
from attentile._masked import masked_product
from attentile._recurrence import decayed, joined, packed_spans, without_autocast

_CHUNK = 64


def run(tensors: Sequence[Any], given: Sequence[Any]) -> list[Tensor | None]:
    """Returns out, kv and k_sum."""
    inputs, options = Inputs(*tensors), Options(*given)
    with without_autocast(inputs.q):
        find = _sums_and_state if inputs.cu_seqlens is None else _packed_sums_and_states
        sums, state = find(inputs, options)
    out, total = sums[..., :-1], sums[..., -1:]
    if options.normalize:
        total = total + options.eps
        out = torch.where(total == 0, 0, out / total.masked_fill(total == 0, 1))
    results = out, state[..., :-1], state[..., -1]
    return [
        None if spec is None else results[i].to(spec.dtype).reshape(spec.shape)
        for i, spec in enumerate(result_layouts(inputs, options)[:3])
    ]


def _packed_sums_and_states(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    assert inputs.cu_seqlens is not None
    tokens = inputs.q.shape[-2]
    spans = packed_spans("linear_attention", inputs.cu_seqlens, tokens)

    def run_on(span: slice, index: int | None) -> tuple[Tensor, Tensor]:
        def rows(x: Tensor | None) -> Any:
            return None if x is None else x.reshape(x.shape[-3:])[..., span, :]

        log_decay = None if inputs.log_decay is None else rows(inputs.log_decay[..., None])[..., 0]
        kv, k_sum = (
            None if x is None or index is None else x[index]
            for x in (inputs.initial_kv, inputs.initial_k_sum)
        )
        q, k, v, by_feature = map(rows, (inputs.q, inputs.k, inputs.v, inputs.feature_log_decay))
        sequence = Inputs(q, k, v, log_decay, kv, k_sum, None, by_feature, None)
        return _sums_and_state(sequence, options)

    # A sequence of nothing gives the shapes, even if there is no other.
    sums, state = run_on(slice(0, 0), None)
    results = [run_on(span, index) for index, span in enumerate(spans)]
    zeros = sums.new_zeros(*sums.shape[:-2], tokens, sums.shape[-1])
    states = torch.stack([state, *(each[1] for each in results)])[1:]
    return joined([each[0] for each in results], spans, zeros), states


def _sums_and_state(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """v gets one more feature, which is 1. An axis after the key heads holds each one's group."""
    wide = wide_type(inputs.q.dtype)
    q, k, v = (x.to(wide) if x.dim() > 2 else x[None].to(wide) for x in inputs[:3] if x is not None)
    heads, keys = k.shape[-3:-1]
    visible = torch.ones(keys, 1, dtype=torch.bool, device=k.device)
    if inputs.key_lengths is not None:
        positions = torch.arange(keys, device=k.device)[:, None]
        visible = positions < inputs.key_lengths[..., None, None, None]
    k = torch.where(visible, mapped(torch.where(visible, k, 0), options.feature_map), 0)
    v = torch.where(visible, torch.nn.functional.pad(v, (0, 1), value=1), 0)
    q = (
        mapped(q, options.feature_map).unflatten(-3, (heads, q.shape[-3] // max(heads, 1)))
        * options.scale
    )

    batch = broadcast_shape(q.shape[:-4], k.shape[:-3], v.shape[:-3])
    state = k.new_zeros(*batch, heads, k.shape[-1], v.shape[-1])
    if inputs.initial_kv is not None and inputs.initial_k_sum is not None:
        kv = state[..., :-1] + inputs.initial_kv
        state = torch.cat([kv, state[..., -1:] + inputs.initial_k_sum[..., None]], dim=-1)
    if not options.causal or keys == 0:
        state = state + k.mT @ v
        return q @ state[..., None, :, :], state

    log_decay = k.new_zeros(()) if inputs.log_decay is None else inputs.log_decay.to(wide)
    log_decay = torch.where(visible, log_decay[..., None], 0)
    sums = []
    if inputs.feature_log_decay is not None:
        log_decay = log_decay + torch.where(visible, inputs.feature_log_decay, 0)
        for token in range(keys):
            query, key, value, log = (x[..., token, None, :] for x in (q, k, v, log_decay))
            state = decayed(state, log.mT) + key.mT * value
            sums.append(query @ state[..., None, :, :])
        return torch.cat(sums, dim=-2), state
    for first in range(0, keys, _CHUNK):
        chunks = (x[..., first : first + _CHUNK, :] for x in (q, k, v, log_decay))
        chunk_sums, state = _causal_chunk(state, *chunks)
        sums.append(chunk_sums)
    return torch.cat(sums, dim=-2), state


def _causal_chunk(state: Tensor, *chunks: Tensor) -> tuple[Tensor, Tensor]:
    """What a reset or the order of time hides is masked, since a weight of 0 would not hide NaN."""
    q, k, v, log_decay = chunks
    documents = (log_decay == -torch.inf).cumsum(-2)
    sees, sees_state = (documents == documents.mT).tril(), documents == 0
    # Summed for each pair, since the difference of two running sums is NaN after a reset.
    after = torch.ones(k.shape[-2], k.shape[-2], dtype=torch.bool, device=k.device).tril(-1)
    pair_decay = torch.where(after, log_decay, 0).cumsum(-2).where(sees, 0).exp()
    state_decay = log_decay.cumsum(-2).where(sees_state, 0).exp()

    k_rows, v_rows, pairs, seen, since_state, first, old = (
        x.unsqueeze(-3) for x in (k, v, pair_decay, sees, state_decay, sees_state, state)
    )
    weights = masked_product(q, k_rows.mT, out_mask=seen) * pairs
    from_state = (since_state * (q.where(first, 0) @ old)).where(first, 0)
    sums = masked_product(weights, v_rows, seen) + from_state

    lasts = sees[..., -1:, :].mT
    added = (k.where(lasts, 0).mT * pair_decay[..., -1:, :]) @ v.where(lasts, 0)
    return sums, state.where(sees_state[..., -1:, :], 0) * state_decay[..., -1:, :] + added
