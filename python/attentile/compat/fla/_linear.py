"""fla's forms of linear attention. `cu_seqlens_cpu` only spares fla a wait, and is not needed."""

from typing import Any

import torch
from torch import Tensor

from attentile._linear.function import linear_attention
from attentile.compat.fla._call import Call

Results = tuple[Tensor, Any]
_EPS = 1e-10


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Results:
    """Gated linear attention. `g` `[B, L, H, D]` is the log of a decay for each feature."""
    call = Call("chunk_gla", (q, k, v), scale, output_final_state, cu_seqlens, state_v_first)
    call.refuse(return_intermediate_states=return_intermediate_states)
    return _run(call, initial_state, feature_decay=call.gate("g", g, per_feature=True))


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """As `chunk_gla`, with `gk` for `g`. `reverse` runs each sequence from its last token."""
    name, inputs = "fused_recurrent_gla", (q, k, v)
    call = Call(name, inputs, scale, output_final_state, cu_seqlens, state_v_first, kwargs)
    call.refuse(gv=gv)
    decay = call.gate("gk", gk, per_feature=True)
    return _run(call, initial_state, feature_decay=decay, reverse=reverse, buffer=out)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """`g` `[B, L, H]` is the log of a decay for each token, and `g_gamma` `[H]` of a fixed one."""
    name, inputs = "chunk_simple_gla", (q, k, v)
    call = Call(name, inputs, scale, output_final_state, cu_seqlens, state_v_first, kwargs)
    return _run(call, initial_state, _decay(call, g, g_gamma))


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """As `chunk_simple_gla`. `reverse` runs each sequence from its last token."""
    name, inputs = "fused_recurrent_simple_gla", (q, k, v)
    call = Call(name, inputs, scale, output_final_state, cu_seqlens, state_v_first, kwargs)
    return _run(call, initial_state, _decay(call, g, g_gamma), reverse=reverse, buffer=out)


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | tuple[Tensor, Tensor] | None = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> Results:
    """With `normalize`, a state is a pair, whose second part is the keys' sum `[N, 1, H, D]`."""
    call = Call("chunk_linear_attn", (q, k, v), scale, output_final_state, cu_seqlens)
    return _run(call, initial_state, normalize=normalize)


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | tuple[Tensor, Tensor] | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> Results:
    """As `chunk_linear_attn`, but it does not normalise by default."""
    call = Call("fused_recurrent_linear_attn", (q, k, v), scale, output_final_state, cu_seqlens)
    return _run(call, initial_state, normalize=normalize, reverse=reverse, buffer=out)


def _decay(call: Call, g: Tensor | None, g_gamma: Tensor | None) -> Tensor | None:
    decay: Tensor | None = call.gate("g", g)
    if g_gamma is None:
        return decay
    call.check_shape("g_gamma", g_gamma, call.v.shape[1:2])
    fixed = g_gamma.to(call.wide)[:, None].expand(call.v.shape[:3])
    return fixed if decay is None else decay + fixed


def _initial_state(call: Call, given: Any, normalize: bool) -> list[Tensor] | None:
    kv, k_sum = given if normalize and isinstance(given, tuple) else (given, None)
    if kv is None and k_sum is None:
        return None
    shape = (call.sequences, call.v.shape[1], call.k.shape[-1])
    if k_sum is None:
        k_sum = call.q.new_zeros(shape[0], 1, *shape[1:])
    call.check_shape("the keys' sum in initial_state", k_sum, (shape[0], 1, *shape[1:]))
    k_sum = k_sum[:, 0].to(call.wide)
    return [k_sum.new_zeros(*shape, call.v.shape[-1]) if kv is None else call.initial(kv), k_sum]


def _run(
    call: Call,
    initial_state: Any,
    decay: Tensor | None = None,
    feature_decay: Tensor | None = None,
    normalize: bool = False,
    reverse: bool = False,
    buffer: Tensor | None = None,
) -> Results:
    def in_order(x: Any) -> Any:
        return x.flip(2) if reverse and x is not None else x

    def sequences_in_order(state: Any) -> Any:
        """Packed sequences change places when their tokens are reversed."""
        swapped = reverse and call.cu_seqlens is not None and state is not None
        return [each.flip(0) for each in state] if swapped else state

    offsets = call.cu_seqlens
    if reverse and offsets is not None:
        offsets = call.q.shape[2] - torch.flip(offsets, [0])
    results = linear_attention(
        *map(in_order, (call.q, call.k, call.v)),
        causal=True,
        normalize=normalize,
        eps=_EPS,
        scale=call.scale,
        log_decay=in_order(decay),
        feature_log_decay=in_order(feature_decay),
        cu_seqlens=offsets,
        initial_state=sequences_in_order(_initial_state(call, initial_state, normalize)),
        return_state=call.output_final_state,
    )
    if not call.output_final_state:
        return call.result(in_order(results), buffer), None
    kv, k_sum = sequences_in_order(results[1])
    state = (kv, k_sum[:, None]) if normalize else call.final(kv)
    return call.result(in_order(results[0]), buffer), state
