"""Stand-ins for the functions that transformers' recurrent layers call.

Each takes the starts of packed documents, and then the arguments of the function that it replaces.
The keywords that a model merely hands on mean nothing here, as they mean nothing there.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from attentile._delta.functions import delta_rule
from attentile._layout import wide_type
from attentile._linear.function import linear_attention


def _chunked_delta_rule(
    starts: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """`g` has a decay for each head, or in KDA for each feature."""
    wide = wide_type(query.dtype)
    decay = _reset_at(starts, g.to(wide)).transpose(1, 2)
    q, k, v = (_with_adjacent_features(each).transpose(1, 2) for each in (query, key, value))
    results = delta_rule(
        q,
        k,
        v,
        (beta if beta.dtype == query.dtype else beta.to(wide)).transpose(1, 2),
        log_decay=decay if g.dim() == 3 else None,
        feature_log_decay=decay if g.dim() == 4 else None,
        l2_norm=use_qk_l2norm_in_kernel,
        initial_state=None if initial_state is None else initial_state.to(wide),
        return_state=output_final_state,
    )
    out, state = results if output_final_state else (results, None)
    return out.transpose(1, 2).contiguous(), state


def _recurrent_delta_rule(_: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    return _chunked_delta_rule(None, *args[:5], *([0, *args[5:]] if args[5:] else []), **kwargs)


def _mamba2_scan(
    starts: Tensor | None,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 0,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    """Decayed linear attention with C for the queries, B for the keys, and dt x for the values."""
    x, wide = _with_adjacent_features(hidden_states), wide_type(hidden_states.dtype)
    dt = dt.to(wide) if dt_bias is None else dt.to(wide) + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    # The heads of a group share B and C, so the groups become a batch axis.
    groups = (B.shape[2], x.shape[2] // B.shape[2])
    v = (x * dt[..., None]).to(x.dtype).unflatten(2, groups).movedim(1, 3)
    q, k = (
        _with_adjacent_features(each.to(x.dtype))[:, :, :, None].movedim(1, 3) for each in (C, B)
    )
    state = None
    if initial_states is not None:
        kv = initial_states.to(wide).mT.unflatten(1, groups)
        state = kv, kv.new_zeros(kv.shape[:-1])
    results = linear_attention(
        q.expand(*v.shape[:-1], -1),
        k.expand(*v.shape[:-1], -1),
        v,
        causal=True,
        log_decay=_reset_at(starts, dt * A).unflatten(2, groups).movedim(1, 3),
        initial_state=state,
        return_state=return_final_states,
    )
    out = (results[0] if return_final_states else results).movedim(3, 1).flatten(2, 3)
    if D is not None:
        out = torch.addcmul(out, x, D[:, None].to(out.dtype))
    if z is not None:
        out = out * functional.silu(z)
    out = out.to(x.dtype).contiguous()
    return (out, results[1].kv.flatten(1, 2).mT.contiguous()) if return_final_states else out


def _mamba2_step(
    _: Tensor | None,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **__: Any,
) -> Tensor:
    """One token, in place. Each head's dt, A and D arrive repeated for its features."""
    out, final = _mamba2_scan(
        None,
        hidden_states[:, None],
        dt[:, None, :, 0],
        A[:, 0, 0],
        B[:, None],
        C[:, None],
        D=None if D is None else D[:, 0],
        dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state,
        dt_softplus=dt_softplus,
        return_final_states=True,
        z=None if z is None else z[:, None],
    )
    state.copy_(final)
    return torch.squeeze(out, 1)


def _no_fused_layer(*_: Any, **__: Any) -> None:
    """Tells a Mamba-2 layer to call its convolution and its scan, even if mamba_ssm is there."""


def _convolution(
    starts: Tensor | None,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Causal and depthwise, on `[B, channels, tokens]`. A cache may have put its tokens first."""
    x, tokens, taps = hidden_states.to(weight.dtype), hidden_states.shape[-1], weight.shape[-1]
    reach = (taps - 1) * dilation
    if starts is None:
        out = functional.conv1d(x, weight[:, None], bias, 1, reach, dilation, len(weight))
        out = out[..., :tokens]
    else:
        document = functional.pad(starts.cumsum(-1), (reach + tokens - starts.shape[1], 0))[:, None]
        x, wide = functional.pad(x, (reach, 0)), wide_type(x.dtype)
        out = (
            weight.new_zeros(len(weight), 1, dtype=wide) if bias is None else bias[:, None].to(wide)
        )
        for tap in range(taps):
            seen = slice(tap * dilation, tap * dilation + tokens)
            own = torch.where(document[..., seen] == document[..., reach:], x[..., seen], 0)
            out = torch.addcmul(out, own, weight[:, tap, None])
        out = out.to(weight.dtype)
    out = out if activation is None else ACT2FN[activation](out)
    return out.to(hidden_states.dtype)


def _reset_at(starts: Tensor | None, log_decay: Tensor) -> Tensor:
    """A layer that keeps states to roll back to runs its last tokens apart, so `starts` is cut."""
    if starts is None:
        return log_decay
    starts = starts[:, : log_decay.shape[1]]
    return log_decay.masked_fill(
        starts.view(*starts.shape, *[1] * (log_decay.dim() - 2)), -math.inf
    )


def _with_adjacent_features(x: Tensor) -> Tensor:
    """The convolution leaves tokens adjacent, and the result would follow that order."""
    return x if x.stride(-1) == 1 else x.contiguous()


RECURRENCES: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _chunked_delta_rule,
    "torch_recurrent_gated_delta_rule": _recurrent_delta_rule,
    "chunk_kimi_delta_attention": _chunked_delta_rule,
    "recurrent_kimi_delta_attention": _recurrent_delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba2_selective_state_update": _mamba2_step,
    "mamba2_split_conv1d_scan_combined": _no_fused_layer,
}
CONVOLUTIONS: dict[str, Callable[..., Any]] = {"causal_conv1d_fn": _convolution}
