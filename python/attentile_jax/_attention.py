"""Softmax attention, with attentile's arguments and with those of jax.nn."""

import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from attentile_jax._call import Operation
from attentile_jax._run import integer, real, run

_NAME = "attention"
_ATTENTION = Operation(
    _NAME,
    {
        **dict.fromkeys(["q", "k", "v", "out", "row_stats", "weights"], 3),
        **dict.fromkeys(["key_ranges", "mask", "bias"], 3),
        "lse": 2,
        "alibi_slopes": 1,
        "query_offsets": 0,
    },
    per_token=("q", "k", "v", "out"),
)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: ArrayLike | None = None,
    key_ranges: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_weights: bool = False,
    tokens_first: bool = False,
) -> Any:
    """Fused softmax attention. All options combine; a row that sees no key gives zeros.

    The arguments are those of `attentile.attention`, and these two.

    Args:
        dropout_key: the random key that a `dropout_p` above 0 needs.
        tokens_first: q, k, v and `out` are `[..., tokens, heads, features]`, and not
            `[..., heads, tokens, features]`.

    Returns:
        `out`; or a tuple of it, then `lse` and `weights` as asked for. All three carry gradients.
    """
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        raise TypeError(f"{_NAME}: window is {window!r}; expected a pair (left, right)")
    left, right = window or (None, None)
    is_uniform = isinstance(query_offset, numbers.Number)
    options = {
        "scale": real(_NAME, "scale", scale),
        "softcap": real(_NAME, "softcap", softcap),
        "dropout_p": real(_NAME, "dropout_p", dropout_p),
        "query_offset": integer(_NAME, "query_offset", query_offset) if is_uniform else None,
        "window_left": integer(_NAME, "a side of window", left),
        "window_right": integer(_NAME, "a side of window", right),
        "causal": bool(causal),
        "deterministic": bool(deterministic),
        "batch_invariant": bool(batch_invariant),
    }
    arrays = {
        "q": q,
        "k": k,
        "v": v,
        "key_ranges": key_ranges,
        "mask": mask,
        "bias": bias,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "query_offsets": None if is_uniform else query_offset,
    }
    if options["dropout_p"]:
        if dropout_key is None:
            raise ValueError(f"{_NAME}: dropout_p is {dropout_p}; expected a dropout_key with it")
        arrays["dropout_seed"] = jax.random.bits(dropout_key, (2,), jnp.uint32)
    wanted = {"out": True, "lse": return_lse, "weights": return_weights}
    results = run(_ATTENTION, arrays, options, wanted, tokens_first, saved=("out", "row_stats"))
    if len(results) == 1:
        return results["out"]
    return tuple(results[name] for name in wanted if name in results)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """A replacement for `jax.nn.dot_product_attention`, on `[batch, tokens, heads, features]`.

    It always runs attentile's kernels, whichever `implementation` is named. A row that sees no key
    gives zeros, and a residual of -inf.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f"{_NAME}: implementation is {implementation!r}; expected None, 'xla' or 'cudnn'"
        )
    q = query if isinstance(query, jax.Array) else jnp.asarray(query)
    factor: Any = scale
    if isinstance(scale, jax.core.Tracer):  # the kernels take only a constant
        if scale.shape:
            raise TypeError(f"{_NAME}: scale has shape {scale.shape}; expected a number")
        wide = jnp.promote_types(q.dtype, jnp.float32)
        q, factor = (q.astype(wide) * scale.astype(wide)).astype(q.dtype), 1.0
    if bias is not None and jnp.asarray(bias).dtype not in (q.dtype, jnp.float32):
        bias = jnp.asarray(bias, jnp.promote_types(q.dtype, jnp.float32))
    window = _pair(local_window_size)
    # The kernels' own window is constant, and contains the query.
    is_unusual = any(not isinstance(side, numbers.Integral) or side < 0 for side in window or ())
    limits = query_seq_lengths, key_value_seq_lengths, window if is_unusual else None
    results = attention(
        q,
        key,
        value,
        scale=factor,
        causal=is_causal,
        window=None if is_unusual else window,
        query_offset=0,
        key_ranges=None if all(each is None for each in limits) else _key_ranges(q, *limits),
        mask=mask,
        bias=bias,
        return_lse=return_residual,
        tokens_first=True,
    )
    out, lse = results if return_residual else (results, None)
    # As in jax.nn, a query without a batch axis gets a result without one.
    added = tuple(axis for axis in range(out.ndim - q.ndim) if out.shape[axis] == 1)
    out = out.squeeze(added) if added else out
    if lse is None:
        return out
    residual = jax.lax.stop_gradient(lse).swapaxes(-1, -2).astype(out.dtype)
    return out, residual.reshape(out.shape[:-1])


def _pair(size: Any) -> Any:
    if size is None:
        return None
    sides = tuple(size) if np.iterable(size) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, numbers.Real | jax.Array) for side in sides):
        raise TypeError(f"{_NAME}: local_window_size is {size!r}; expected a number or two")
    return sides


def _key_ranges(q: jax.Array, query_lengths: Any, key_lengths: Any, window: Any) -> jax.Array:
    """Each query sees the keys in its window and before its sequence's length, unless padded."""
    *batch, queries, _, _ = (1,) * (3 - q.ndim) + q.shape
    rows = jnp.arange(queries).reshape(*(1 for _ in batch or (1,)), 1, queries)

    def checked(name: str, given: ArrayLike) -> jax.Array:
        lengths, shape = jnp.asarray(given), tuple(batch) or (1,)
        if not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise TypeError(f"{_NAME}: {name} has type {lengths.dtype}; expected int32")
        if lengths.shape != shape:
            raise ValueError(f"{_NAME}: {name} has shape {lengths.shape}; expected {shape}")
        return lengths.astype(int)[..., None, None]

    starts: ArrayLike = 0
    ends: ArrayLike = 2**31 - 1
    if window is not None:
        left, right = (jnp.floor(jnp.clip(side, -(2**30), 2**30)).astype(int) for side in window)
        starts, ends = rows - left, rows + right + 1
    if key_lengths is not None:
        ends = jnp.minimum(ends, checked("key_value_seq_lengths", key_lengths))
    if query_lengths is not None:
        ends = jnp.where(rows < checked("query_seq_lengths", query_lengths), ends, 0)
    return jnp.stack(jnp.broadcast_arrays(starts, ends), axis=-1, dtype=jnp.int32)
