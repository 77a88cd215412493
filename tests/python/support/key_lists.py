"""Lists of keys for sparse attention, and the check of one call."""

import math

import pytest
import torch

from attentile import sparse
from support.check import check

OPTIONS = [
    *("scale", "causal", "top-left", "negative-offset", "offset-tensor", "ranges-per-sequence"),
    *("ranges-per-query", "mask", "softcap", "sinks", "lse", "deterministic"),
]
# The sizes of a block, then the queries, the keys and the entries of a list.
KINDS = {
    "keys": ((1, 1), 9, 150, 70),
    "blocks-of-keys": ((1, 16), 9, 150, 5),
    "blocks": ((128, 128), 150, 300, 2),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def call_of(kind, draw, list_heads=1, **sizes):
    block_size, queries, keys, entries = KINDS[kind]
    q, k, v = draw.qkv(queries, keys, **sizes)
    indices = draw_lists(draw, q, k, entries, heads=list_heads, block_size=block_size)
    return (q, k, v, indices), {"block_size": block_size}


def draw_lists(draw, q, k, entries, *, heads=1, block_size=(1, 1), void=0.15):
    """Entries in any order, some of them void and some twice."""
    blocks = math.ceil(k.shape[-2] / block_size[1])
    shape = (*q.shape[:-3], heads, math.ceil(q.shape[-2] / block_size[0]), entries)
    lists = draw.integers(0, blocks, *shape)
    return torch.where(draw.flags(*shape, chance=void), -1 - lists % 3, lists)


def check_sparse(family, q, k, v, indices, **options):
    """As `check`. The library's own choice on a GPU must not refuse the call."""
    results = check(family, q, k, v, function=sparse.attention, indices=indices, **options)
    assert results is not None or family.kernel is not None
    return results
