"""Makes a layer that chooses its keys hand them over as lists, and not as an `[L, S]` mask."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from attentile._transformers import NAMES
from attentile._transformers.layer_code import globals_named
from attentile._transformers.lazy_mask import LazyMask
from attentile._transformers.selection import Selection
from attentile._transformers.visibility import Visibility

# From 5.27 on, such a layer calls this function of its module before it attends.
_MASK_BUILDER = "build_attention_mask_from_topk"


def keep_lists(layer: torch.nn.Module) -> None:
    kind: type = type(layer)
    for module, name in globals_named(kind):
        if name == _MASK_BUILDER:
            _wrap_mask_builder(module)
    # An indexer of blocks may drop the mask, padding and all, unless it takes us for sdpa.
    indexer: Any = getattr(layer, "indexer", None)
    config = getattr(indexer, "config", None)
    if hasattr(indexer, "block_size") and not (config is None or isinstance(config, _SeenAsSdpa)):
        indexer.config = _SeenAsSdpa(config)


@functools.cache
def _wrap_mask_builder(module: str) -> None:
    names = vars(sys.modules[module])
    theirs = names[_MASK_BUILDER]

    @functools.wraps(theirs)
    def build(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        element = query_states.new_empty(())
        # An exporter's stand-in for a tensor cannot be given another class.
        if config._attn_implementation not in NAMES or type(element) is not Tensor:
            return theirs(config, topk_indices, query_states, kv_length)
        selection = Selection.of(topk_indices)
        outline = element.expand(*selection.indices.shape[:-1], kv_length)
        return LazyMask.of(outline, Visibility(selection=selection))

    names[_MASK_BUILDER] = build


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
