"""Where softmax attention's tensors have their batch and their heads."""

import torch

from attentile._attention.arguments import CachedInputs
from attentile._layout import broadcast_shape
from attentile._native.mapping import (
    Axes,
    Fold,
    MappedCall,
    Operand,
    into_batch_or_heads,
    into_sequences,
)
from attentile._native.operator import Tensors

DENSE_AXES = {
    **dict.fromkeys(("q", "k", "v", "out", "weights", "row_stats"), "...Hld"),
    **dict.fromkeys(("bias", "mask", "key_ranges"), "...hls"),
    "lse": "...Hl",
    "alibi_slopes": "...h",
    "query_offsets": "...",
    "sinks": "h",
}
# The lists always get the new batch axis. Without it their heads might pass for batch items.
SPARSE_AXES = DENSE_AXES | {"indices": "*Hld"}
PACKED_AXES = {
    **dict.fromkeys(("q", "k", "v", "out"), "tHd"),
    "lse": "Ht",
    "row_stats": "Ht2",
    "alibi_slopes": "h",
    "sinks": "h",
}
_CACHED_AXES = {
    **dict.fromkeys(("q", "k", "v", "out", "k_cache", "v_cache"), "bHld"),
    **dict.fromkeys(("bias", "mask", "key_ranges"), "bhls"),
    **dict.fromkeys(("cache_lengths", "query_offsets"), "b"),
    **dict.fromkeys(("sinks", "k_scale", "v_scale"), "h"),
    "lse": "bHl",
    "page_table": "bn@",
    "alibi_slopes": "bh",
}
_CACHES = ("k_cache", "v_cache")
_POOLS = dict.fromkeys(_CACHES, "pHld")


def fold_sparse(call: MappedCall) -> Fold | None:
    batch = broadcast_shape(*[call.shapes[name][:-3] for name in ("q", "k", "v")])
    lists = call.shapes["indices"]
    if not batch or not 2 <= len(lists) < len(batch) + 3:
        return into_batch_or_heads(call)
    if len(lists) > 2 and lists[-3] == batch[-1] > 1:  # folding would hide the missing axis
        return None
    padded = (*[1] * (len(batch) + 3 - len(lists)), *lists)
    return into_batch_or_heads(call._replace(shapes={**call.shapes, "indices": padded}))


def cached_axes(tensors: Tensors) -> Axes:
    inputs = CachedInputs(*tensors)
    axes = _CACHED_AXES if inputs.page_table is None else _CACHED_AXES | _POOLS
    return axes if inputs.cu_seqlens_q is None else axes | PACKED_AXES


def fold_cached(call: MappedCall) -> Fold | None:
    if any(len(call.shapes[name]) != 4 for name in _CACHES):
        return None
    if "page_table" not in call.shapes and not call.varying.issuperset(_CACHES):
        call = _as_paged(call)
    return into_sequences(call)


def _as_paged(call: MappedCall) -> MappedCall:
    """With each sequence as one page, the items can share a cache without a copy."""
    device = call.given("k_cache").tensor.device
    table = torch.arange(call.shapes["k_cache"][0], dtype=torch.int32, device=device)[:, None]
    return call._replace(
        operands=[
            Operand(x.name, table, False) if x.name == "page_table" else x for x in call.operands
        ],
        axes={**call.axes, **_POOLS},
        shapes={**call.shapes, "page_table": table.shape},
    )
