"""One step of transformers' continuous batching, as calls that read its cache in place.

That cache has one row, a slot, for each token. A step lists the slots that each sequence reads and
writes, or, if it only decodes, gives a table of pages instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._attention.cached import attention_with_cache
from attentile._attention.merge import merge_attention
from attentile._attention.packed import attention_varlen


class Group(NamedTuple):
    """Layers that use the same slots, each in its own cache."""

    number: int
    page_size: int
    window: int | None  # the slots are then a ring of this many
    sentinel: int  # the slot that stands for a new token among those that a ring reads
    trash: int  # the slot that padding writes to


class Pages(NamedTuple):
    table: Tensor
    lengths: Tensor
    written: Tensor  # the slot of each new token


def _group_of(cache: Any, layer: int) -> Group:
    if hasattr(cache, "layer_to_allocator"):
        owner = cache.layer_to_allocator[layer]
        number, page_size = owner.index, owner.tokens_per_page
        window = getattr(owner, "sliding_window", None)
    else:  # transformers 5.17
        owner, page_size = cache, cache.block_size
        number = cache.layer_index_to_group_indices[layer][0]
        window = getattr(cache.group_cache_managers[number], "sliding_window", None)
    return Group(number, page_size, window, owner.sentinel_index, owner.write_trash_index)


def _slots_of(cache: Any, layer: int) -> tuple[Tensor, Tensor]:
    """The keys and the values, `[slots, Hkv, D]`."""
    if hasattr(cache, "layer_to_allocator"):
        keys, values = cache.layer_to_allocator[layer]._kv_token_views[layer]
        return keys[: len(values)], values
    index = cache.layer_index_to_group_indices[layer][1]
    return cache.key_cache[index], cache.value_cache[index]


class PagedStep:
    """It reaches the layers as `attentile_step`, and keeps the tables that they share."""

    def __init__(self, given: dict[str, Any], in_place: bool) -> None:
        self.given, self.in_place = given, in_place
        self.offsets = given["cu_seq_lens_q"]
        self.longest = self._renamed("q")
        self.updated_layer: int | None = None  # which may differ from the layer's own index
        self._pages: dict[int, Pages] = {}

    def _renamed(self, side: str) -> Any:
        return self.given.get(f"max_length_{side}", self.given.get(f"max_seqlen_{side}"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, module: Any, *inputs: Tensor, **options: Any) -> Tensor:
        """From a layer's q, k and v `[1, H, tokens, D]` to its `[1, tokens, H, Dv]`."""
        layer = module.layer_idx if self.updated_layer is None else self.updated_layer
        self.updated_layer = None
        q, k, v = (each[0].transpose(0, 1) for each in inputs)
        out: Tensor = self._attend(layer, q, k, v, options)
        return out[None].contiguous()

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Any:
        """`k` and `v` are the new tokens, or if the step is not in place, the whole contexts."""
        group = _group_of(self.given["cache"], layer)
        options |= {"causal": True, "window": (group.window and group.window - 1, None)}
        options["max_seqlen_q"] = self.longest
        if not self.in_place:
            key_offsets = _of_group(self.given["cu_seq_lens_k"], group)
            return attention_varlen(q, k, v, self.offsets, key_offsets, **options)

        keys, values = _slots_of(self.given["cache"], layer)
        values = values[..., : v.shape[-1]]
        reads = self.given["block_table"] is not None or len(self.given["read_index"][group.number])
        if not reads:
            written = self.given["write_index"][group.number]
            out = attention_varlen(q, k, v, self.offsets, self.offsets, **options)
        else:
            if group.number not in self._pages:
                self._pages[group.number] = self._find_pages(group)
            table, lengths, written = self._pages[group.number]
            size = 1 if group.window else group.page_size
            k_pool, v_pool = [x.unflatten(0, (-1, size)).transpose(1, 2) for x in (keys, values)]
            cached = {"page_table": table, "cu_seqlens_q": self.offsets}
            if not self._overwrites_too_soon(group):
                _write(keys, values, written, k, v)
                return attention_with_cache(q, k_pool, v_pool, lengths, **cached, **options)
            options["return_lse"] = True
            new = attention_varlen(q, k, v, self.offsets, self.offsets, **options)
            options |= {"sinks": None, "query_offset": lengths}
            old = attention_with_cache(q, k_pool, v_pool, lengths, **cached, **options)
            out = merge_attention([new[0], old[0]], [new[1].T, old[1].T])[0]
        _write(keys, values, written, k, v)
        return out

    def _overwrites_too_soon(self, group: Group) -> bool:
        """In a ring, a sequence's later tokens replace keys that its earlier ones still see."""
        return group.window is not None and self.longest > 1

    def _find_pages(self, group: Group) -> Pages:
        key_offsets = _of_group(self.given["cu_seq_lens_k"], group)
        lengths, size = key_offsets.diff(), group.page_size
        if self.given["block_table"] is not None:
            table = self.given["block_table"][group.number]
            last = (lengths - 1).clamp(min=0).long()
            written = table.gather(1, last[:, None] // size)[:, 0].long() * size + last % size
            return Pages(table, lengths, torch.where(lengths > 0, written, group.trash))

        read, written = (self.given[name][group.number] for name in ("read_index", "write_index"))
        most = _of_group(self._renamed("k"), group)
        if group.window is not None:  # a ring may start anywhere in a page
            most, size = min(most, group.window), 1
        starts = key_offsets[:-1, None] + torch.arange(0, most, size, device=read.device)
        table = read[starts.clamp(max=len(read) - 1)]
        if self._overwrites_too_soon(group):
            lengths = lengths - self.offsets.diff()
        elif group.window is not None:
            own = written[self.offsets[:-1].clamp(max=len(written) - 1)]
            table = torch.where(table == group.sentinel, own[:, None], table)
        return Pages((table // size).int(), lengths, written)


def _of_group(value: Any, group: Group) -> Any:
    if not isinstance(value, dict):
        return value
    return value["full_attention" if group.window is None else "sliding_attention"]


def _write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Not the kernels' append, as requests with one prompt may write to the same slot."""
    keys.index_copy_(0, slots, k)
    values.index_copy_(0, slots, v)
