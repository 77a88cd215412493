"""attentile's kernels for JAX, on the CPU and on NVIDIA GPUs. This does not import PyTorch."""

from attentile_jax._attention import attention, dot_product_attention
from attentile_jax._delta import delta_rule
from attentile_jax._library import version as _version
from attentile_jax._linear import LinearState, linear_attention

__all__ = ["LinearState", "attention", "delta_rule", "dot_product_attention", "linear_attention"]
__version__ = _version()
