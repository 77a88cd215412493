"""A small call of every operation that takes all the tensors it can, by name."""

import torch

import attentile
from attentile import sparse
from attentile.compat import fast_transformers, flash_attn

_TOKEN_MAJOR = dict.fromkeys("qkv", (2, 6, 2, 16))
_HEAD_MAJOR = dict.fromkeys("qkv", (2, 2, 6, 16))
_PACKED = dict.fromkeys("qkv", (12, 2, 16))
_SLOPES = {"alibi_slopes": (2, 2)}
_LEARNED = {**_SLOPES, "sinks": (2,)}


def _offsets(like):
    return torch.tensor([0, 5, 12], dtype=torch.int32, device=like.device)


def _lengths(like):
    return torch.tensor([1, 2], dtype=torch.int32, device=like.device)


def _lists(like):
    """Three keys for each query, shared by the heads."""
    return torch.arange(18, dtype=torch.int32, device=like.device).view(1, 6, 3) * 5 % 6


def _csr(values):
    """Two matrices of 6 x 16."""
    entries = torch.arange(len(values), device=values.device)
    offsets = torch.arange(0, len(values) + 1, 2, device=values.device)
    return sparse.BatchedCSR(offsets, entries * 5 % 16, values, (2, 6, 16))


def _vnm(values):
    """One matrix of 16 x 16."""
    pattern = torch.arange(256.0, device=values.device).view(16, 16).to(values.dtype)
    return sparse.VNM.from_dense(pattern, 16, 2, 4).with_values(values)


def _linear(kv, k_sum, **tensors):
    options = {"causal": True, "feature_map": "elu+1", "normalize": True}
    return attentile.linear_attention(**tensors, **options, initial_state=(kv, k_sum))


def _delta_with_states(states, **tensors):
    indices = _lengths(states) - 1
    return attentile.delta_rule_with_states(
        **tensors, states=states, state_indices=indices, l2_norm=True
    )


def _recurrent(q, k, v, kv, k_sum):
    return fast_transformers.RecurrentLinearAttention(16)(q, k, v, (kv, k_sum))[0]


_STATE = {"kv": (2, 2, 16, 16), "k_sum": (2, 2, 16)}
_DECAYS = {"log_decay": (2, 2, 6), "feature_log_decay": (2, 2, 6, 16)}
_GATED = {**_HEAD_MAJOR, **_DECAYS, "beta": (2, 2, 6)}
_FLOAT32 = {*_STATE, "initial_state", "states", "first_lse", "second_lse"}

# Each function returns one tensor.
OPERATIONS = {
    "attention": (attentile.attention, {**_HEAD_MAJOR, **_LEARNED, "bias": (6, 6)}),
    "sdpa": (
        attentile.scaled_dot_product_attention,
        {**dict.fromkeys(("query", "key", "value"), (2, 2, 6, 16)), "attn_mask": (6, 6)},
    ),
    "varlen": (
        lambda q, **rest: attentile.attention_varlen(
            q, cu_seqlens_q=_offsets(q), cu_seqlens_k=_offsets(q), **rest
        ),
        {**_PACKED, **_LEARNED},
    ),
    "cache": (
        lambda q, **rest: attentile.attention_with_cache(q, cache_lengths=_lengths(q), **rest),
        {
            **_HEAD_MAJOR,
            **_LEARNED,
            "bias": (6, 8),
            **dict.fromkeys(("k_cache", "v_cache"), (2, 2, 8, 16)),
        },
    ),
    "merge": (
        lambda first, second, first_lse, second_lse: attentile.merge_attention(
            [first, second], [first_lse, second_lse]
        )[0],
        {"first": (2, 6, 16), "second": (2, 6, 16), "first_lse": (2, 6), "second_lse": (2, 6)},
    ),
    "linear": (_linear, {**_HEAD_MAJOR, **_STATE, "log_decay": (2, 2, 6)}),
    "linear-by-feature": (_linear, {**_HEAD_MAJOR, **_STATE, **_DECAYS}),
    "delta": (
        lambda **tensors: attentile.delta_rule(**tensors, l2_norm=True),
        {**_GATED, "initial_state": _STATE["kv"]},
    ),
    "delta-states": (_delta_with_states, {**_GATED, "states": _STATE["kv"]}),
    "scores": (attentile.attention_scores, dict.fromkeys("qk", (2, 6, 16))),
    "triangular": (attentile.triangular_matmul, {"p": (2, 6, 6), "v": (2, 6, 16)}),
    "blas": (attentile.batched_matmul, {"x": (2, 6, 16), "y": (2, 16, 6)}),
    "batched": (attentile.batched_matmul, {"x": (2, 1, 6, 16), "y": (1, 3, 16, 6)}),
    "csr-from-dense": (lambda x: sparse.BatchedCSR.from_dense(x).values, {"x": (2, 6, 16)}),
    "csr-to-dense": (lambda values: _csr(values).to_dense(), {"values": (24,)}),
    "csr-to": (lambda values: _csr(values).to(torch.float64).values, {"values": (24,)}),
    "csr-through-torch": (
        lambda values: sparse.BatchedCSR.from_torch(_csr(values).to_torch()).values,
        {"values": (24,)},
    ),
    "csr-dense": (lambda a, b: sparse.bmm(_csr(a), b), {"a": (24,), "b": (16, 8)}),
    "csr-csr": (lambda a, b: sparse.bmm(_csr(a), _csr(b).mT).values, {"a": (24,), "b": (24,)}),
    "vnm-from-dense": (lambda x: sparse.VNM.from_dense(x, 16, 2, 4).values, {"x": (16, 16)}),
    "vnm-to": (lambda values: _vnm(values).to(torch.float64).values, {"values": (16, 8)}),
    "vnm-dense": (lambda a, b: sparse.bmm(_vnm(a), b), {"a": (16, 8), "b": (2, 16, 8)}),
    "dense-vnm": (lambda a, b: sparse.bmm(a, _vnm(b)), {"a": (2, 6, 16), "b": (16, 8)}),
    "sparse-scores": (
        lambda q, k: sparse.scores(q, k, top_k=3, feature_map="elu+1").values,
        dict.fromkeys("qk", (2, 6, 16)),
    ),
    "sparse-attention": (
        lambda q, **rest: sparse.attention(q, indices=_lists(q), **rest),
        {**_HEAD_MAJOR, "sinks": (2,)},
    ),
    "select": (
        lambda **tensors: sparse.select(**tensors, top_k=3),
        {"q": (2, 2, 6, 16), "k": (2, 6, 16), "weights": (2, 2, 6)},
    ),
    "flash": (flash_attn.flash_attn_func, {**_TOKEN_MAJOR, **_SLOPES}),
    "flash-packed": (flash_attn.flash_attn_qkvpacked_func, {"qkv": (2, 6, 3, 2, 16), **_SLOPES}),
    "flash-varlen": (
        lambda q, k, v, **rest: flash_attn.flash_attn_varlen_func(
            q, k, v, _offsets(q), _offsets(q), 7, 7, **rest
        ),
        {**_PACKED, **_SLOPES},
    ),
    "flash-cache": (
        lambda q, **rest: flash_attn.flash_attn_with_kvcache(q, cache_seqlens=_lengths(q), **rest),
        {**_TOKEN_MAJOR, **_SLOPES, **dict.fromkeys(("k_cache", "v_cache"), (2, 8, 2, 16))},
    ),
    "fast-transformers": (
        fast_transformers.CausalLinearAttention(16),
        dict.fromkeys(("queries", "keys", "values"), (2, 6, 2, 16)),
    ),
    "recurrent": (_recurrent, {**dict.fromkeys("qkv", (2, 2, 16)), **_STATE}),
}
WITHOUT_BACKWARD = ("cache", "flash-cache", "delta-states")
WITH_FLOATING_RESULTS = [each for each in OPERATIONS if each != "select"]


def arguments_of(operation, draw):
    """Each starts some way into a storage of its own, and ends with it."""
    tensors = {}
    for name, (first, *rest) in OPERATIONS[operation][1].items():
        tensor = draw.normal(first + 1, *rest, dtype=torch.float32 if name in _FLOAT32 else None)
        tensor = tensor.sigmoid() if name == "beta" else tensor
        tensors[name] = (-tensor.abs() if name in _DECAYS else tensor)[1:]
    return tensors
