"""Rotary position embeddings, which PyTorch's operators apply ahead of the kernel."""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_axes
from attentile._errors import ArgumentError
from attentile._layout import wide_type
from attentile.compat._flash.arguments import spoiled_unless
from attentile.compat._flash.sequences import Sequences


class Rotary:
    """`starts` is the position of each sequence's first new token."""

    def __init__(
        self, function: str, cos: Any, sin: Any, interleaved: bool, starts: Tensor, k: Tensor | None
    ) -> None:
        check_axes(function, ("positions", "pairs"), rotary_cos=cos, rotary_sin=sin)
        if k is None:
            raise ArgumentError(f"{function}: rotary_cos is given, so k and v must be too")
        if not len(cos) or 2 * cos.shape[1] > k.shape[-1]:
            raise ArgumentError(
                f"{function}: rotary_cos has shape {list(cos.shape)}; expected one or more "
                f"positions of at most {k.shape[-1] // 2} pairs"
            )
        if sin.shape != cos.shape:
            raise ArgumentError(
                f"{function}: rotary_sin has shape {list(sin.shape)}; expected {list(cos.shape)}"
            )
        self.function, self.cos, self.sin = function, cos, sin
        self.interleaved, self.starts = interleaved, starts

    def apply(self, x: Tensor, sequences: Sequences | None = None, advances: bool = True) -> Tensor:
        """Unless it `advances`, every token takes the position of its sequence's first."""
        if sequences is None:
            steps = torch.arange(x.shape[1] if advances else 1, device=x.device)
            position = self.starts[:, None] + steps
        else:
            position = sequences.spread(self.starts) + sequences.position * advances
            position = position * sequences.inside
        known = position.clamp(0, len(self.cos) - 1)
        cos, sin = (each[known, None].to(wide_type(x.dtype)) for each in (self.cos, self.sin))
        cos = spoiled_unless(
            (known == position)[..., None, None],
            cos,
            f"{self.function}: the position of the new tokens",
            self.starts,
            f"all of them within the {len(self.cos)} rows of rotary_cos",
        )
        pairs = cos.shape[-1]
        turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
        axis = -1 if self.interleaved else -2
        a, b = turned.unflatten(-1, (pairs, 2) if self.interleaved else (2, pairs)).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2)
        return torch.cat([turned.to(x.dtype), rest], dim=-1)
