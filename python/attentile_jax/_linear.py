"""Linear attention."""

from typing import Any, Literal, NamedTuple

import jax
from jax.typing import ArrayLike

from attentile_jax._call import Operation
from attentile_jax._run import real, run

_NAME = "linear_attention"
_FEATURE_MAPS = (None, "relu", "elu+1")  # numbered as attentile_feature_map
_LINEAR = Operation(
    _NAME,
    {
        **dict.fromkeys(["q", "k", "v", "out", "feature_log_decay", "initial_kv", "final_kv"], 3),
        **dict.fromkeys(["log_decay", "denominators", "initial_k_sum", "final_k_sum"], 2),
        "key_lengths": 0,
    },
    per_token=("q", "k", "v", "out", "log_decay", "feature_log_decay"),
)


class LinearState(NamedTuple):
    """All that linear attention remembers of its keys: float32, or float64 if they are."""

    kv: jax.Array  # [..., Hkv, D, Dv]
    k_sum: jax.Array  # [..., Hkv, D]


def linear_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    feature_map: Literal["relu", "elu+1"] | None = None,
    normalize: bool = False,
    eps: float = 1e-6,
    scale: float = 1.0,
    log_decay: ArrayLike | None = None,
    feature_log_decay: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    initial_state: tuple[ArrayLike, ArrayLike] | None = None,
    return_state: bool = False,
    tokens_first: bool = False,
) -> Any:
    """Fused linear attention, in time and memory that are linear in the length.

    The arguments are those of `attentile.linear_attention`, and this one.

    Args:
        tokens_first: in q, k, v, the decays and `out`, the tokens come before the heads.

    Returns:
        `out`, or `(out, LinearState)`. Both carry gradients.
    """
    if not isinstance(feature_map, str | None) or feature_map not in _FEATURE_MAPS:
        raise ValueError(
            f"{_NAME}: feature_map is {feature_map!r}; expected None, 'relu' or 'elu+1'"
        )
    state: Any = (None, None) if initial_state is None else initial_state
    if not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(
            f"{_NAME}: initial_state is of type {type(state).__name__}; expected a pair (kv, k_sum)"
        )
    arrays = {
        "q": q,
        "k": k,
        "v": v,
        "log_decay": log_decay,
        "feature_log_decay": feature_log_decay,
        "key_lengths": key_lengths,
        "cu_seqlens": cu_seqlens,
        "initial_kv": state[0],
        "initial_k_sum": state[1],
    }
    options = {
        "scale": real(_NAME, "scale", scale),
        "eps": real(_NAME, "eps", eps),
        "causal": bool(causal),
        "normalize": bool(normalize),
        "feature_map": _FEATURE_MAPS.index(feature_map),
    }
    wanted = {"out": True, "final_kv": return_state, "final_k_sum": return_state}
    saved = ("out", "denominators") if normalize else ()
    results = run(_LINEAR, arrays, options, wanted, tokens_first, saved)
    if return_state:
        return results["out"], LinearState(results["final_kv"], results["final_k_sum"])
    return results["out"]
