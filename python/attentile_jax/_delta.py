"""The gated delta rule."""

from typing import Any

from jax.typing import ArrayLike

from attentile_jax._call import Operation
from attentile_jax._run import real, run

_NAME = "delta_rule"
_DELTA_RULE = Operation(
    _NAME,
    {
        **dict.fromkeys(["q", "k", "v", "out", "feature_log_decay"], 3),
        "beta": 2,
        "log_decay": 2,
        "initial_state": 3,
        "final_state": 3,
    },
    per_token=("q", "k", "v", "out", "beta", "log_decay", "feature_log_decay"),
)


def delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    beta: ArrayLike,
    *,
    log_decay: ArrayLike | None = None,
    feature_log_decay: ArrayLike | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    cu_seqlens: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    tokens_first: bool = False,
) -> Any:
    """The gated delta rule: linear attention that overwrites what its state holds for each key.

    The arguments are those of `attentile.delta_rule`, and this one.

    Args:
        tokens_first: in q, k, v, beta, the decays and `out`, the tokens come before the heads.

    Returns:
        `out`, or `(out, state)`. Both carry gradients.
    """
    arrays = {
        "q": q,
        "k": k,
        "v": v,
        "beta": beta,
        "log_decay": log_decay,
        "feature_log_decay": feature_log_decay,
        "cu_seqlens": cu_seqlens,
        "initial_state": initial_state,
    }
    options = {"scale": real(_NAME, "scale", scale), "l2_norm": bool(l2_norm)}
    wanted = {"out": True, "final_state": return_state}
    results = run(_DELTA_RULE, arrays, options, wanted, tokens_first)
    return (results["out"], results["final_state"]) if return_state else results["out"]
