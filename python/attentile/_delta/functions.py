"""attentile.delta_rule and attentile.delta_rule_with_states."""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import real
from attentile._delta.operations import DELTA_RULE, WITH_STATES
from attentile._explain import current_report
from attentile._native.no_derivative import needing_gradients, without_derivative


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    *,
    log_decay: Tensor | None = None,
    feature_log_decay: Tensor | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """The gated delta rule: linear attention that overwrites what its state holds for each key.

    For each token, `S = exp(log_decay + feature_log_decay)[:, None] * S`, then
    `S += outer(k, beta * (v - k @ S))`, and `out = scale * q @ S`.

    Args:
        q: `[..., Hk, L, D]`, with any strides and D up to 256. Batch axes of size 1 broadcast.
        k: `[..., Hk, L, D]`.
        v: `[..., Hv, L, Dv]`, with Dv up to 512. Value head h uses head `h // (Hv / Hk)`.
        beta: `[..., Hv, L]`, from 0 to 2. Like the decays, it has q's type or float32.
        log_decay: `[..., Hv, L]`, at most 0. -inf resets the state.
        feature_log_decay: `[..., Hv, L, D]`, likewise for each row of the state.
        scale: the default is `1 / sqrt(D)`.
        l2_norm: first divides q and k by `sqrt(sum(x ** 2) + 1e-6)`.
        cu_seqlens: int32 or int64 `[N + 1]`, the offsets of N sequences that are packed along the
            tokens of a single batch item. Both states are then `[N, Hv, D, Dv]`.
        initial_state: `[..., Hv, D, Dv]`, float32, or float64 if q is. The default is zeros.
        return_state: also return the state after the last token.

    Returns:
        `out`, `[..., Hv, L, Dv]` in q's memory order; or `(out, state)`. Both carry gradients, and
        both passes are deterministic.
    """
    tensors = (q, k, v, beta, log_decay, feature_log_decay, cu_seqlens, initial_state)
    scale = None if scale is None else real("delta_rule", "scale", scale)
    out, state = DELTA_RULE(tensors, (scale, bool(l2_norm), bool(return_state)))
    return (out, state) if return_state else out


def delta_rule_with_states(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    states: Tensor,
    state_indices: Tensor,
    *,
    log_decay: Tensor | None = None,
    feature_log_decay: Tensor | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`delta_rule` for serving, which advances each sequence's state in place by any tokens.

    Offsets and indices are read on the device, so one CUDA graph serves every step. A backward
    pass through the result raises.

    Args:
        q: `[N, Hk, L, D]`, with an item for each sequence; or a single item, with `cu_seqlens`.
            k, v, beta and the options are as in `delta_rule`.
        states: `[slots, Hv, D, Dv]`, float32, or float64 if q is.
        state_indices: int32 or int64 `[N]`. Sequence n starts from `states[state_indices[n]]`, and
            leaves its final state there. -1 skips the sequence, whose rows are then zeros. No
            other index may occur twice.

    Returns:
        `out`, with v's heads and features, in q's memory order.
    """
    name = "delta_rule_with_states"
    tensors = (q, k, v, beta, log_decay, feature_log_decay, cu_seqlens, states, state_indices)
    options = (None if scale is None else real(name, "scale", scale), bool(l2_norm))
    if sources := needing_gradients(tensors):
        with torch.no_grad():
            out: Tensor = WITH_STATES(tensors, options)
        out = without_derivative(name, out, sources)
    else:
        out = WITH_STATES(tensors, options)
    if not torch.compiler.is_compiling() and current_report() is None:
        # So that autograd notices if it has saved the states for some other backward pass.
        torch.autograd.graph.increment_version(states)
    return out
