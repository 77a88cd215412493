"""attentile.sparse.attention."""

from typing import Any

from torch import Tensor

from attentile._arguments import integer, pair
from attentile._attention.arguments import as_int32, read_options
from attentile._attention.operations import SPARSE
from attentile._errors import ArgumentError

_NAME = "sparse.attention"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    block_size: tuple[int, int] = (1, 1),
    scale: float | None = None,
    causal: bool = False,
    query_offset: int | Tensor | None = None,
    key_ranges: Tensor | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention in which each block of queries sees only the blocks of keys that it lists.

    The time follows the listed keys, and the others may hold anything. The remaining options are
    those of `attentile.attention`, and the ones that hide keys hide listed keys too.

    Args:
        q: `[..., Hq, L, D]`, with any strides. Batch axes of size 1 broadcast.
        k: `[..., Hk, S, D]`. Query head h uses head `h // (Hq / Hk)`.
        v: `[..., Hv, S, Dv]`, likewise. It may be `k[..., :Dv]`, which is then read once.
        indices: int32 or int64 `[..., Hi, ceil(L / bq), N]`, with Hi dividing Hq. Each row lists
            blocks of keys in any order. A negative entry is void, a block that is listed twice
            counts twice, and a row that lists nothing gives zeros.
        block_size: `(bq, bk)`, the queries and the keys in a block. `(1, 1)` lists single keys.

    Returns:
        `out`, `[..., Hq, L, Dv]`; with `return_lse`, also `lse`, `[..., Hq, L]`.
    """
    queries, keys = pair(_NAME, "block_size", block_size, "(queries, keys)")
    sizes = integer(_NAME, "block_size[0]", queries), integer(_NAME, "block_size[1]", keys)
    if sizes[0] < 1 or sizes[1] < 1:
        raise ArgumentError(f"{_NAME}: block_size is {sizes}; expected sizes of 1 or more")
    offsets, options = read_options(
        _NAME,
        scale,
        causal,
        query_offset=query_offset,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_lse,
    )
    offsets = as_int32(_NAME, "query_offset", offsets, k)
    key_ranges = as_int32(_NAME, "key_ranges", key_ranges, k)
    results = SPARSE(
        (q, k, v, None, sinks, offsets, key_ranges, mask, None, None, indices), (*options, *sizes)
    )
    return results[:2] if return_lse else results[0]
