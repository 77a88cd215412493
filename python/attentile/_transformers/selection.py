"""Sparse attention in which the model lists the keys, or blocks of keys, that each query sees."""

from typing import Any

import torch
from torch import Tensor

from attentile._errors import UnsupportedError
from attentile._transformers import NAMES


def selected_keys(indices: Tensor, block_size: int, heads: int, keys: int) -> Tensor:
    """A bool mask from `[B, L, N]` or `[B, Hi, L, N]` indices. Those out of range are void."""
    if indices.dim() == 3:
        indices = indices[:, None]
    blocks = -(-keys // block_size)
    column = torch.where((indices >= 0) & (indices < blocks), indices, blocks).long()
    kept = column.new_zeros((*column.shape[:-1], blocks + 1), dtype=torch.bool)
    kept = kept.scatter(-1, column, True)
    if block_size > 1:
        kept = kept.repeat_interleave(block_size, dim=-1)
    if 1 < kept.shape[1] < heads:
        kept = kept.repeat_interleave(heads // kept.shape[1], dim=1)
    return kept[..., :keys]


def block_size_of(layer: torch.nn.Module) -> int:
    """No argument gives it: transformers' own kernels take it from the layer's indexer too."""
    size = getattr(getattr(layer, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise UnsupportedError(
            f"attentile: {type(layer).__name__} passes block_indices but has no "
            "indexer.block_size; choose another attn_implementation"
        )
    return size


def keep_masks_beside_blocks(layer: torch.nn.Module) -> None:
    """An indexer of blocks may drop the mask, padding and all, unless it takes us for sdpa."""
    indexer: Any = getattr(layer, "indexer", None)
    config = getattr(indexer, "config", None)
    if hasattr(indexer, "block_size") and not (config is None or isinstance(config, _SeenAsSdpa)):
        indexer.config = _SeenAsSdpa(config)


class _SeenAsSdpa:
    """A live view of a config, so the model can still change to another implementation."""

    def __init__(self, config: Any) -> None:
        self.viewed = config

    @property
    def _attn_implementation(self) -> Any:
        name = self.viewed._attn_implementation
        return "sdpa" if name in NAMES else name

    def __getattr__(self, name: str) -> Any:
        if name == "viewed" or name.startswith("__"):  # copy and pickle ask before __init__
            raise AttributeError(name)
        return getattr(self.viewed, name)
