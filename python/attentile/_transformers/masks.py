"""The mask function. It finds key ranges wherever they express a model's mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attentile._transformers.documents import with_documents
from attentile._transformers.lazy_mask import LazyMask, write_out
from attentile._transformers.loading import expects_bool_masks
from attentile._transformers.visibility import CAUSAL, Visibility

_SCAN_ELEMENTS = 1 << 24


class Runs(NamedTuple):
    """The first key and the end of each row of a mask, and whether all keys between are kept."""

    first: Tensor
    end: Tensor
    unbroken: Tensor


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,  # an int, or with a static cache a tensor
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    config: object = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """Returns the `[B, 1, L, S]` mask that sdpa or eager attention gets, or None for all keys."""

    def dense(first_query: int, queries: int, padding: Tensor | None = None) -> Any:
        return masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=queries,
            kv_length=kv_length,
            q_offset=q_offset + first_query,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=padding,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )

    def finish(visibility: Visibility | None) -> Tensor:
        visibility = visibility or Visibility(mask=dense(0, q_length, attention_mask))
        form = torch.bool if expects_bool_masks(config) else dtype
        element = torch.empty((), dtype=form, device=device)
        outline = element.expand(batch_size, 1, q_length, kv_length)
        if type(outline) is not Tensor:  # an exporter's stand-in cannot be given another class
            return write_out(outline, visibility)
        return LazyMask.of(outline, visibility)

    real_keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real_keys is not None:
        real_keys = real_keys[:, kv_offset : kv_offset + kv_length].bool()

    # While a graph is being recorded, nothing may depend on the values in a tensor.
    blind = is_tracing(attention_mask)
    if q_length == 0 or kv_length == 0 or (blind and (real_keys is not None or use_vmap)):
        return finish(None)

    if real_keys is not None and real_keys.all():
        real_keys = None
    causal = mask_function is masking_utils.causal_mask_function
    full = mask_function is masking_utils.bidirectional_mask_function
    if real_keys is None:
        if full and allow_is_bidirectional_skip:
            return None
        growing_cache = (
            not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
        )
        if causal and growing_cache:
            return finish(Visibility(CAUSAL))

    if causal or full:
        position = torch.arange(q_length, device=device) + (q_offset - kv_offset)
        first = torch.zeros_like(position)
        end = position + 1 if causal else first + kv_length
    else:
        first, end, unbroken = _scan(dense, batch_size, q_length, kv_length, blind)
        if blind:
            # The library's own patterns (windows, chunks, packed documents) leave no gaps. Should
            # another, this index is out of range, and the graph stops without the host waiting.
            first = torch.stack([first, first]).index_select(0, 2 * (~unbroken).long().view(1))[0]
        elif not unbroken:
            return finish(None)
    if real_keys is not None:
        padding = _runs(real_keys[:, None, None])
        if not padding.unbroken:
            return finish(None)
        first, end = torch.maximum(first, padding.first), torch.minimum(end, padding.end)

    # Contiguous, so that a compiled step meets the same strides with and without padding.
    ranges = torch.stack([first, end], dim=-1).int().expand(batch_size, 1, q_length, 2).contiguous()
    may_be_packed = not (causal or full or blind) and real_keys is None and q_length == kv_length
    visibility = Visibility(ranges=ranges)
    return finish(with_documents(visibility) if may_be_packed else visibility)


def _runs(mask: Tensor) -> Runs:
    keys = mask.shape[-1]
    key = torch.arange(keys, dtype=torch.int32, device=mask.device)
    first = torch.where(mask, key, keys).amin(dim=-1)
    end = torch.where(mask, key + 1, 0).amax(dim=-1)
    count = mask.sum(dim=-1, dtype=torch.int32)
    return Runs(first, end, (count >= end - first).all())


def _scan(
    dense: Callable[[int, int], Tensor], batch: int, queries: int, keys: int, blind: bool
) -> Runs:
    """The runs of any mask, taken a block of queries at a time so that memory stays linear."""
    if blind:
        return _runs(dense(0, queries))  # the compiler fuses the mask into the reductions
    step = max(_SCAN_ELEMENTS // max(batch * keys, 1), 1)
    blocks = []
    for start in range(0, queries, step):
        block = dense(start, min(step, queries - start))
        blocks.append(_runs(block[:1] if block.stride(0) == 0 else block))
    firsts, ends, unbroken = zip(*blocks, strict=True)
    return Runs(torch.cat(firsts, dim=-1), torch.cat(ends, dim=-1), torch.stack(unbroken).all())
