"""Which keys each query sees, in the terms that the kernels take."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attentile._errors import ArgumentTypeError
from attentile._transformers.selection import Selection

Window = tuple[int | None, int | None]

UNBOUNDED: Window = (None, None)
CAUSAL: Window = (None, 0)


@dataclass
class Documents:
    """Causal documents, counted through the whole batch. A query sees `reach` earlier keys."""

    offsets: Tensor
    longest: int
    reach: int
    _same: Tensor | None = None

    def start_at(self, offsets: Tensor) -> bool:
        """Every layer asks about the same tensor, and only the first waits for the device."""
        if offsets is not self._same and torch.equal(offsets.to(self.offsets), self.offsets):
            self._same = offsets
        return offsets is self._same


class Visibility(NamedTuple):
    """The options of `attention` that hide keys. `documents` says the same as all of them."""

    window: Window = UNBOUNDED
    ranges: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    documents: Documents | None = None
    selection: Selection | None = None  # never beside documents

    def within(self, first: Tensor, end: Tensor) -> "Visibility":
        """Also hides the keys outside these bounds, which broadcast to `[B, 1, L]`."""
        if self.ranges is not None:
            first = torch.maximum(first, self.ranges[..., 0])
            end = torch.minimum(end, self.ranges[..., 1])
        ranges = torch.stack(torch.broadcast_tensors(first, end), dim=-1).int()
        return self._replace(ranges=ranges, documents=None)

    def among(self, selection: Selection) -> "Visibility":
        """Also hides the keys that are not listed, of which there are no lists so far."""
        return self._replace(selection=selection, documents=None)

    def without_lists(self, heads: int, keys: int) -> "Visibility":
        """The same keys, with any selection written into the mask."""
        if self.selection is None:
            return self
        kept = self.selection.mask(heads, keys)
        return self._replace(mask=kept if self.mask is None else kept & self.mask, selection=None)


def read_mask(mask: Tensor, layer: str) -> Visibility:
    """The meaning of a plain tensor, which the model or its user made."""
    if mask.dtype == torch.bool:
        return Visibility(mask=mask)
    if mask.is_floating_point():
        return Visibility(bias=mask)
    if mask.dtype == torch.int32 and mask.dim() == 4 and mask.shape[-1] == 2:
        return Visibility(ranges=mask)
    raise ArgumentTypeError(
        f"attentile: {layer} passes an attention_mask of {mask.dtype} with shape "
        f"{list(mask.shape)}; expected a bool or float mask, or int32 key ranges [B, 1, L, 2]"
    )
