"""flash-attn's ways to describe a cache, as the arguments of `attention_with_cache`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._arguments import integer
from attentile._attention.cached import attention_with_cache
from attentile._errors import ArgumentError
from attentile.compat._flash.arguments import check_integers, heads_first

_NO_END = (1 << 31) - 1


class Cache(NamedTuple):
    k: Tensor  # with the heads before the tokens
    v: Tensor
    lengths: Tensor
    table: Tensor | None

    def attend(
        self, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Any]:
        """On `[B, L, H, D]` or packed tensors. Returns the result, and the LSE or None."""
        batched = q.dim() == 4
        if batched:
            q = q.transpose(1, 2)
            k, v = (None if each is None else each.transpose(1, 2) for each in (k, v))
        results = attention_with_cache(
            q, self.k, self.v, self.lengths, k=k, v=v, page_table=self.table, **options
        )
        out, lse = results if options.get("return_lse") else (results, None)
        return out.transpose(1, 2) if batched else out, lse


def read_cache(
    function: str,
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    table: tuple[str, Tensor | None],
    appends: bool,
) -> Cache:
    """`table` is the page table, after the name that the function gives it."""
    k_cache, v_cache = heads_first(function, k_cache=k_cache, v_cache=v_cache)
    name, pages = table
    check_integers(function, "cache_batch_idx", cache_batch_idx, batch)
    check_integers(function, name, pages, batch if cache_batch_idx is None else "rows", "pages")
    if cache_batch_idx is not None and pages is not None:
        # A row that does not exist gets pages that do not exist.
        exists = (cache_batch_idx >= 0) & (cache_batch_idx < len(pages))
        pages = torch.nn.functional.pad(pages, (0, 0, 0, 1), value=-1)
        pages = pages[torch.where(exists, cache_batch_idx, -1)]
    elif cache_batch_idx is not None:
        pages = cache_batch_idx[:, None]  # each row of the cache is then one page
    elif pages is None and k_cache.shape[0] > batch:
        # Its first rows serve the batch. A single sequence must not broadcast over them all.
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if cache_seqlens is None:
        if appends:
            raise ArgumentError(f"{function}: k and v are given, so cache_seqlens must be too")
        cache_seqlens = k_cache.shape[2] * (1 if pages is None else pages.shape[1])
    if not isinstance(cache_seqlens, Tensor):
        length = integer(function, "cache_seqlens", cache_seqlens)
        cache_seqlens = k_cache.new_full((batch,), length, dtype=torch.int32)
    elif cache_seqlens.dim() == 0:
        cache_seqlens = cache_seqlens.expand(batch)
    check_integers(function, "cache_seqlens", cache_seqlens, batch)
    return Cache(k_cache, v_cache, cache_seqlens, pages)


def key_ranges(first: Tensor, end: Tensor | None = None) -> Tensor:
    """For all heads, from bounds that broadcast to `[..., L]`."""
    end = torch.full_like(first, _NO_END) if end is None else end
    bounds = torch.stack(torch.broadcast_tensors(first, end), dim=-1)
    return bounds.clamp(0, _NO_END).int().unsqueeze(-3)
