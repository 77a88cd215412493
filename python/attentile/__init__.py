"""Fused attention kernels for CPUs and NVIDIA GPUs."""

from attentile import compat, distributed, sparse
from attentile._attention.cached import attention_with_cache
from attentile._attention.dense import attention
from attentile._attention.merge import merge_attention
from attentile._attention.packed import attention_varlen
from attentile._attention.sdpa import scaled_dot_product_attention
from attentile._delta.functions import delta_rule, delta_rule_with_states
from attentile._explain import explain
from attentile._linear.function import LinearState, causal_dot_product, linear_attention
from attentile._native.library import version as _version
from attentile._override import override_sdpa
from attentile._products.function import attention_scores, batched_matmul, triangular_matmul
from attentile._registrations import register_with_pytorch as _register_with_pytorch
from attentile._transformers.register import register_transformers

__all__ = [
    "LinearState",
    "attention",
    "attention_scores",
    "attention_varlen",
    "attention_with_cache",
    "batched_matmul",
    "causal_dot_product",
    "compat",
    "delta_rule",
    "delta_rule_with_states",
    "distributed",
    "explain",
    "linear_attention",
    "merge_attention",
    "override_sdpa",
    "register_transformers",
    "scaled_dot_product_attention",
    "sparse",
    "triangular_matmul",
]

__version__ = _version()

_register_with_pytorch()
