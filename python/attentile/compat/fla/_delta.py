"""fla's forms of the delta rule.

These arguments tune fla's kernels and change no result, so attentile has no use for them:
`cu_seqlens_cpu`, `chunk_indices`, `disable_recompute`, `safe_gate`, `use_graph` and `max_num_seqs`.
"""

from typing import Any

import torch
from torch import Tensor

from attentile._delta.functions import delta_rule
from attentile._errors import ArgumentError
from attentile.compat.fla._call import Call

Results = tuple[Tensor, Tensor | None]


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """The delta rule without a decay. `beta` is `[B, L, H]`."""
    call = Call("chunk_delta_rule", (q, k, v), scale, output_final_state, cu_seqlens, False, kwargs)
    return _run(call, _beta(call, beta), initial_state, use_qk_l2norm_in_kernel)


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Results:
    """As `chunk_delta_rule`. `beta` defaults to ones."""
    call = Call("fused_recurrent_delta_rule", (q, k, v), scale, output_final_state, cu_seqlens)
    return _run(call, _beta(call, beta), initial_state, use_qk_l2norm_in_kernel)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """`g` `[B, L, Hv]` is the log of the decay, or with `use_gate_in_kernel` the gate's input."""
    name, inputs = "chunk_gated_delta_rule", (q, k, v)
    call = Call(name, inputs, scale, output_final_state, cu_seqlens, state_v_first, kwargs)
    call.refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    decay = call.gate("g", g)
    if use_gate_in_kernel:
        decay = _gated(call, decay, A_log, dt_bias)
    beta = _beta(call, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(call, beta, initial_state, use_qk_l2norm_in_kernel, decay)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """As `chunk_gated_delta_rule`. `gk` `[B, L, Hv, D]` adds a decay for each feature."""
    name, inputs = "fused_recurrent_gated_delta_rule", (q, k, v)
    call = Call(name, inputs, scale, output_final_state, cu_seqlens, state_v_first, kwargs)
    call.refuse(gv=gv)
    decay, feature_decay = call.gate("g", g), call.gate("gk", gk, per_feature=True)
    if use_gate_in_kernel:
        decay = _gated(call, decay, A_log, dt_bias)
    beta = _beta(call, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(call, beta, initial_state, use_qk_l2norm_in_kernel, decay, feature_decay)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi Delta Attention, in which `g` `[B, L, Hv, D]` has a decay for each feature."""
    call = Call(
        "chunk_kda", (q, k, v), scale, output_final_state, cu_seqlens, state_v_first, kwargs
    )
    call.refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    decay = call.gate("g", g, per_feature=True)
    if use_gate_in_kernel:
        decay = _gated(call, decay, A_log, dt_bias, lower_bound)
    beta = _beta(call, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(call, beta, initial_state, use_qk_l2norm_in_kernel, None, decay)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """As `chunk_kda`."""
    name, inputs = "fused_recurrent_kda", (q, k, v)
    call = Call(name, inputs, scale, output_final_state, cu_seqlens, state_v_first, kwargs)
    decay = call.gate("g", g, per_feature=True)
    if use_gate_in_kernel:
        decay = _gated(call, decay, A_log, dt_bias, lower_bound)
    beta = _beta(call, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(call, beta, initial_state, use_qk_l2norm_in_kernel, None, decay)


def _beta(call: Call, beta: Any, sigmoid: bool = False, doubled: bool = False) -> Tensor:
    if doubled and not sigmoid:
        raise ArgumentError(
            f"{call.function}: allow_neg_eigval is set, so use_beta_sigmoid_in_kernel must be too"
        )
    gate: Tensor = call.v.new_ones(call.v.shape[:3]) if beta is None else call.gate("beta", beta)
    return gate.to(call.wide).sigmoid() * (2 if doubled else 1) if sigmoid else gate


def _gated(
    call: Call,
    g: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
) -> Tensor:
    """The log of the decay, from a gate's input `[B, Hv, L]` or `[B, Hv, L, D]`."""
    if g is None or (A_log is None and g.dim() == 3):
        raise ArgumentError(f"{call.function}: use_gate_in_kernel is set, so g and A_log must be")
    heads, features = g.shape[1], g.shape[3:]
    g = g.to(call.wide)
    if dt_bias is not None:
        call.check_shape("dt_bias", dt_bias.flatten(), [heads * features.numel()])
        g = g + dt_bias.reshape(heads, 1, *features)
    rate: Tensor | float = 1.0
    if A_log is not None:
        call.check_shape("A_log", A_log.flatten(), [heads])
        rate = A_log.to(call.wide).exp().reshape(heads, *[1] * (g.dim() - 2))
    if lower_bound is None:
        return -rate * torch.nn.functional.softplus(g)
    return lower_bound * torch.sigmoid(rate * g)


def _run(
    call: Call,
    beta: Tensor,
    initial_state: Tensor | None,
    l2_norm: bool,
    decay: Tensor | None = None,
    feature_decay: Tensor | None = None,
) -> Results:
    results = delta_rule(
        call.q,
        call.k,
        call.v,
        beta,
        log_decay=decay,
        feature_log_decay=feature_decay,
        scale=call.scale,
        l2_norm=l2_norm,
        cu_seqlens=call.cu_seqlens,
        initial_state=call.initial(initial_state),
        return_state=call.output_final_state,
    )
    if not call.output_final_state:
        return call.result(results), None
    return call.result(results[0]), call.final(results[1])
