"""The delta rule in PyTorch's own operators, for float64 on a GPU and other kinds of device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import outside_graphs
from attentile._delta.arguments import Inputs, out_layout, state_layout
from attentile._errors import ArgumentError
from attentile._layout import wide_type
from attentile._recurrence import decayed, joined, packed_spans, without_autocast

_NORM_EPSILON = 1e-6


def run(tensors: Sequence[Any], options: Sequence[Any], name: str = "delta_rule") -> list[Tensor]:
    """Returns out and the final state."""
    inputs = Inputs(*tensors)
    out = out_layout(inputs).empty(inputs.q).zero_()
    state = state_layout(inputs).empty(inputs.q).zero_()
    if inputs.state is not None:
        state = state + inputs.state
    if out.is_meta or state.numel() == 0:
        return [out, state]
    with without_autocast(out):
        rows = _widened(inputs, *options[:2])
        if inputs.cu_seqlens is None:
            found, state = _recurrence(state, *rows)
        else:
            spans = packed_spans(name, inputs.cu_seqlens, out.shape[-2])
            results = [
                _recurrence(start, *(x.reshape(x.shape[-3:])[:, span] for x in rows))
                for start, span in zip(state, spans, strict=True)
            ]
            zeros = out.reshape(out.shape[-3:]).to(state.dtype)
            found = joined([each[0] for each in results], spans, zeros)
            state = torch.stack([each[1] for each in results])
    return [out.copy_(found), state]


def run_with_states(tensors: Sequence[Any], options: Sequence[Any]) -> Tensor:
    name, (*rows, cu_seqlens, states, indices) = "delta_rule_with_states", tensors
    if states.is_meta:
        return out_layout(tensors).empty(states)
    live = _live_sequences(name, indices, len(states))
    start = states.new_zeros(len(indices), *states.shape[1:])
    start[live] = states[indices[live]]
    shape = state_layout((*rows, cu_seqlens, None)).shape
    out, final = run((*rows, cu_seqlens, start.view(shape)), options, name)
    states[indices[live]] = final.view(start.shape)[live]
    spans = None if cu_seqlens is None else packed_spans(name, cu_seqlens, out.shape[-2])
    for sequence in set(range(len(indices))) - set(live):
        if spans is None:
            (out if out.dim() > 3 else out[None])[sequence] = 0
        else:
            out[..., spans[sequence], :] = 0
    return out


@outside_graphs
def _live_sequences(name: str, indices: Tensor, slots: int) -> list[int]:
    users: dict[int, int] = {}
    for sequence, index in enumerate(indices.tolist()):
        if not -1 <= index < slots:
            raise ArgumentError(
                f"{name}: state_indices[{sequence}] is {index}; "
                f"expected one of the {slots} states, counted from 0, or -1"
            )
        if index >= 0 and users.setdefault(index, sequence) != sequence:
            raise ArgumentError(
                f"{name}: state_indices[{users[index]}] and state_indices[{sequence}] are both "
                f"{index}; expected a state for each sequence"
            )
    return list(users.values())


def _widened(inputs: Inputs, scale: float | None, l2_norm: bool) -> list[Tensor]:
    """q, k, v, beta and the decay, each with the value heads and an axis of features."""
    wide = wide_type(inputs.q.dtype)
    q, k, v, beta = (x.to(wide) for x in (inputs.q, inputs.k, inputs.v, inputs.beta[..., None]))
    if l2_norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt() for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[-3] // k.shape[-3], dim=-3) for x in (q, k))
    log_decay = torch.zeros_like(beta)
    if inputs.log_decay is not None:
        log_decay = log_decay + inputs.log_decay[..., None]
    if inputs.feature_log_decay is not None:
        log_decay = log_decay + inputs.feature_log_decay
    return [q, k, v, beta, log_decay]


def _recurrence(state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    outs = [state[..., :0, :]]
    for q, k, v, beta, log_decay in zip(*(x.unsqueeze(-2).unbind(-3) for x in rows), strict=True):
        state = decayed(state, log_decay.mT)
        state = state + k.mT * (beta * (v - k @ state))
        outs.append(q @ state)
    return torch.cat(outs, dim=-2), state
