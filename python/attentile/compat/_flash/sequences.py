"""Packed sequences, for the calls that need to know which sequence each token belongs to."""

import torch
from torch import Tensor

from attentile.compat._flash.arguments import check_integers, spoiled_unless


class Sequences:
    """Nothing here waits for the device, and bad offsets give no index out of range."""

    def __init__(self, function: str, name: str, offsets: Tensor, tokens: int) -> None:
        check_integers(function, name, offsets, "batch + 1")
        self._problem, self.offsets, self.tokens = f"{function}: {name}", offsets, tokens
        self.starts, self.lengths = offsets[:-1].long(), offsets.diff().long()
        token = torch.arange(tokens, device=offsets.device)
        following = torch.searchsorted(offsets.long().contiguous(), token, right=True)
        self.inside = (following > 0) & (following < len(offsets))
        self.item = (following - 1).clamp(0, max(len(offsets) - 2, 0))
        self.position = token - offsets[self.item]

    def checked(self, x: Tensor, longest: int | None = None) -> Tensor:
        """`x`, if the offsets are valid."""
        longest = self.tokens if longest is None else longest
        valid = ((self.offsets >= 0) & (self.offsets <= self.tokens)).all()
        valid &= ((self.lengths >= 0) & (self.lengths <= longest)).all()
        expected = f"offsets from 0 to {self.tokens} that rise by 0 to {longest}"
        return spoiled_unless(valid, x, self._problem, self.offsets, expected)

    def spread(self, values: Tensor) -> Tensor:
        """For each token, its sequence's entry."""
        return (
            values[self.item] if len(values) else values.new_zeros(self.tokens, *values.shape[1:])
        )

    def padded(self, packed: Tensor, longest: int) -> Tensor:
        """`[tokens, H, D]` as `[B, longest, H, D]`, with zeros past each length."""
        position = torch.arange(longest, device=packed.device)
        token = (self.starts[:, None] + position).clamp(0, self.tokens)
        token = torch.where(position < self.lengths[:, None], token, self.tokens)
        return torch.nn.functional.pad(self.checked(packed, longest), (0, 0, 0, 0, 0, 1))[token]

    def packed(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Results `[B, longest, H, Dv]` and `[B, H, longest]` in the shapes of a packed call."""
        batch, longest = out.shape[:2]
        row = self.item * longest + self.position.clamp(0, max(longest - 1, 0))
        row = torch.where(self.inside, row, batch * longest).clamp(max=batch * longest)
        out = torch.nn.functional.pad(out.flatten(0, 1), (0, 0, 0, 0, 0, 1))
        lse = torch.nn.functional.pad(lse.transpose(0, 1).flatten(1), (0, 1), value=-torch.inf)
        return out[row], lse[:, row]
