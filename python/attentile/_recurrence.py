"""What the formulas of the delta rule and of linear attention share, in PyTorch's operators."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import outside_graphs
from attentile._errors import ArgumentError


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = tensor.device.type
    return contextlib.nullcontext() if device == "meta" else torch.autocast(device, enabled=False)


def decayed(state: Tensor, log_decay: Tensor) -> Tensor:
    """A reset is masked, since a factor of 0 would not clear NaN."""
    resets = log_decay == -torch.inf
    return state.masked_fill(resets, 0) * log_decay.masked_fill(resets, 0).exp()


@outside_graphs
def packed_spans(operation: str, cu_seqlens: Tensor, tokens: int) -> list[slice]:
    """The tokens of each sequence."""
    offsets = [0] * len(cu_seqlens) if cu_seqlens.is_meta else cu_seqlens.tolist()
    for index, (before, offset) in enumerate(itertools.pairwise([0, *offsets])):
        if not before <= offset <= tokens:
            raise ArgumentError(
                f"{operation}: cu_seqlens[{index}] is {offset}; "
                f"expected {before} to {tokens}, the tokens of q"
            )
    return list(itertools.starmap(slice, itertools.pairwise(offsets)))


def joined(outs: Sequence[Tensor], spans: Sequence[slice], zeros: Tensor) -> Tensor:
    """The rows of the sequences, with those of `zeros` wherever there is none."""
    if not spans:
        return zeros
    before, after = zeros[..., : spans[0].start, :], zeros[..., spans[-1].stop :, :]
    return torch.cat([before, *outs, after], dim=-2)
