"""attentile.linear_attention and attentile.causal_dot_product."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from attentile._arguments import check_tensors, is_jagged, real
from attentile._errors import ArgumentTypeError
from attentile._feature_map import read_feature_map
from attentile._layout import batch_and_heads
from attentile._linear.arguments import Inputs
from attentile._linear.operation import LINEAR
from attentile._saving import register_for_loading

_NAME = "linear_attention"


class LinearState(NamedTuple):
    """All that linear attention remembers of its keys: float32, or float64 if they are."""

    kv: Tensor  # [..., Hkv, D, Dv]
    k_sum: Tensor  # [..., Hkv, D]


register_for_loading(LinearState, "attentile", "attentile._linear.function")


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    feature_map: Literal["relu", "elu+1"] | None = None,
    normalize: bool = False,
    eps: float = 1e-6,
    scale: float = 1.0,
    log_decay: Tensor | None = None,
    feature_log_decay: Tensor | None = None,
    key_lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: tuple[Tensor, Tensor] | None = None,
    return_state: bool = False,
) -> Any:
    """Fused linear attention, in time and memory that are linear in the length.

    With f the feature map and `g = exp(log_decay)`, each key updates the state:
    `kv = g * kv + outer(f(k), v)` and `k_sum = g * k_sum + f(k)`. Then `out = scale * f(q) @ kv`.

    Args:
        q: `[..., Hq, L, D]`, with any strides. Batch axes of size 1 broadcast.
        k: `[..., Hkv, S, D]`. Query head h uses head `h // (Hq / Hkv)`.
        v: `[..., Hkv, S, Dv]`.
        causal: query t sees the state after key t, and L must equal S. Otherwise every query sees
            the final state.
        feature_map: is applied to q and k inside the kernel.
        normalize: divides by `scale * f(q) @ k_sum + eps`.
        log_decay: at most 0; broadcasts to `[..., Hkv, S]`; q's type or float32; needs `causal`.
            -inf resets the state, which separates packed documents.
        feature_log_decay: likewise, but `[..., Hkv, S, D]`, with a decay for each row of the state.
            It is added to `log_decay`, and limits D to 256 and Dv to 512.
        key_lengths: int32 or int64 `[B]`. Later keys leave the state untouched, whatever they hold.
        cu_seqlens: int32 or int64 `[N + 1]`, the offsets of N sequences that are packed along the
            tokens of a single batch item. The states then have N items.
        initial_state: the state before the first key, as an earlier call returned it.
        return_state: also return the state after the last key.

    Returns:
        `out`, `[..., Hq, L, Dv]` in q's memory order; or `(out, LinearState)`. Both carry
        gradients, and both passes are deterministic.
    """
    options = (
        real(_NAME, "scale", scale),
        real(_NAME, "eps", eps),
        bool(causal),
        bool(normalize),
        read_feature_map(_NAME, feature_map),
        bool(return_state),
    )
    kv, k_sum = (None, None) if initial_state is None else _state_tensors(initial_state)
    tensors = (q, k, v, log_decay, kv, k_sum, key_lengths, feature_log_decay, cu_seqlens)
    out, kv, k_sum = LINEAR(
        tensors if feature_log_decay is None and cu_seqlens is None else _expanded(tensors), options
    )[:3]
    return (out, LinearState(kv, k_sum)) if return_state else out


def causal_dot_product(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    """`out_i = sum over j <= i of (Q_i . K_j) V_j`, on `[N, H, L, E]`, as in fast-transformers."""
    out: Tensor = linear_attention(Q, K, V, causal=True)
    return out


def _expanded(tensors: Sequence[Any]) -> Inputs:
    """Beside these two options, the library lets only batch axes broadcast."""
    inputs = Inputs(*tensors)
    if is_jagged(inputs.q):
        return inputs
    LINEAR.check(tensors)
    heads = batch_and_heads(inputs.k, inputs.q, inputs.v)[-1:]
    tokens = [*heads, *inputs.k.shape[-2:-1]]
    return inputs._replace(
        log_decay=_with_axes(inputs.log_decay, tokens, kept=0),
        feature_log_decay=_with_axes(inputs.feature_log_decay, tokens, kept=1),
        initial_kv=_with_axes(inputs.initial_kv, heads, kept=2),
        initial_k_sum=_with_axes(inputs.initial_k_sum, heads, kept=1),
    )


def _with_axes(tensor: Tensor | None, sizes: Sequence[int], kept: int) -> Tensor | None:
    """Expands the axes before the last `kept` to `sizes`. The library refuses what does not fit."""
    if tensor is None or tensor.dim() < kept:
        return tensor
    outer = tensor.shape[: tensor.dim() - kept]
    batch = outer[: max(len(outer) - len(sizes), 0)]
    own = outer[len(batch) :]
    fits = all(size in (1, full) for size, full in zip(own[::-1], sizes[::-1], strict=False))
    if not fits or list(own) == list(sizes):
        return tensor
    return tensor.expand(*batch, *sizes, *tensor.shape[len(outer) :])


def _state_tensors(state: Any) -> Sequence[Any]:
    if isinstance(state, (tuple, list)) and len(state) == 2:
        check_tensors(_NAME, ("initial_state.kv", "initial_state.k_sum"), state, required=2)
        return state
    raise ArgumentTypeError(
        f"{_NAME}: initial_state is of type {type(state).__name__}; expected a pair (kv, k_sum)"
    )
