"""Sparse attention in which the model lists the keys, or blocks of keys, that each query sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from attentile._errors import UnsupportedError

# Fetching a listed key takes as long as multiplying it by this many rows of a dense call.
_ROWS_PER_FETCH = {"cpu": 8, "cuda": 128}
# Hopper fetches a large block once for many lists, and a score then takes as long as this many.
_LARGE_BLOCK, _SCORES_PER_SCORE = 64, 5
# Below this many listed scores, making a mask would take longer than either kernel.
_FEW_SCORES = 1 << 17


class Selection(NamedTuple):
    """A model's lists mean what a mask would: an entry out of range is void, and counts once."""

    indices: Tensor  # [B, Hi, L, N]
    block_size: int = 1

    @staticmethod
    def of(indices: Tensor, block_size: int = 1) -> "Selection":
        return Selection(indices[:, None] if indices.dim() == 3 else indices, block_size)

    def lists(self, keys: int) -> Tensor:
        """The same selection as `sparse.attention` takes it."""
        ordered = self._voided(keys, -1).int().sort(dim=-1, descending=True).values
        repeats = torch.nn.functional.pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
        return ordered.masked_fill(repeats[..., : ordered.shape[-1]], -1)

    def mask(self, heads: int, keys: int) -> Tensor:
        """Bool `[B, 1 or heads, L, keys]`."""
        blocks = -(-keys // self.block_size)
        kept = self.indices.new_zeros((*self.indices.shape[:-1], blocks + 1), dtype=torch.bool)
        kept = kept.scatter(-1, self._voided(keys, blocks).long(), True)
        if self.block_size > 1:
            kept = kept.repeat_interleave(self.block_size, dim=-1)
        if 1 < kept.shape[1] < heads:
            kept = kept.repeat_interleave(heads // kept.shape[1], dim=1)
        return kept[..., :keys]

    def beats_a_mask(self, query: Tensor, key: Tensor) -> bool:
        """A dense call fetches each key once for many queries, and lists fetch it for each.

        So where few heads share their keys, a long prompt is faster under a mask unless it lists
        a small share of them.
        """
        batch, heads, queries = query.shape[:3]
        listed = queries * self.indices.shape[-1] * self.block_size
        if batch * heads * listed <= _FEW_SCORES:
            return True
        fetch = _ROWS_PER_FETCH["cuda" if query.is_cuda else "cpu"]
        sharing_keys = heads // key.shape[1]
        sharing_lists = min(sharing_keys, heads // self.indices.shape[1])
        cost = max(fetch // sharing_lists, 1)
        if self.block_size >= _LARGE_BLOCK and _has_hoppers_kernels(query):
            cost = min(cost, _SCORES_PER_SCORE)
        return listed * cost <= key.shape[2] * max(fetch // sharing_keys, queries)

    def _voided(self, keys: int, void: int) -> Tensor:
        in_range = (self.indices >= 0) & (self.indices < -(-keys // self.block_size))
        return torch.where(in_range, self.indices, void)


def _has_hoppers_kernels(x: Tensor) -> bool:
    return (
        x.is_cuda and x.element_size() == 2 and torch.cuda.get_device_capability(x.device)[0] == 9
    )


def block_size_of(layer: torch.nn.Module) -> int:
    """No argument gives it: transformers' own kernels take it from the layer's indexer too."""
    size = getattr(getattr(layer, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise UnsupportedError(
            f"attentile: {type(layer).__name__} passes block_indices but has no "
            "indexer.block_size; choose another attn_implementation"
        )
    return size
