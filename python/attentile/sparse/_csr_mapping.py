"""Joins the CSR matrices of all items of a `vmap` into one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import MAX_RANK
from attentile._native.mapping import Fold, IntoBatch, MappedCall, Operand

RESULT = ("values", "row_offsets", "columns")


def _parts(matrix: str) -> tuple[str, str, str]:
    return matrix, f"{matrix}_row_offsets", f"{matrix}_columns"


class _Joined:
    """The items' entries one after another, followed by all their unused room."""

    def __init__(self, offsets: Tensor, capacity: int) -> None:
        offsets = offsets.long()
        used = offsets[:, -1:].clamp(0, capacity)
        starts = used.cumsum(0) - used
        entry = torch.arange(capacity, device=offsets.device)
        unused_starts = used.sum() + (capacity - used).cumsum(0) - capacity
        self.places = entry + torch.where(entry < used, starts, unused_starts)
        # An item whose offsets are bad must not pass for a good one with its neighbour's entries.
        good = (offsets[:, :1] == 0) & (offsets[:, -1:] == used)
        ends = torch.where(good, offsets[:, 1:] + starts, -1)
        self.offsets = torch.nn.functional.pad(ends.flatten(), (1, 0))

    def join(self, entries: Tensor) -> Tensor:
        flat = entries.flatten()
        return torch.empty_like(flat).scatter(0, self.places.flatten(), flat)

    def split(self, entries: Tensor) -> Tensor:
        return entries[self.places]


class CsrFold(IntoBatch):
    """For operands that are dense or CSR, and a result of either kind.

    The options begin with the shape of each of `matrices`. `counts` says that the last option is
    the number of items that have been joined, whose results must have equally many entries.
    """

    def __init__(self, call: MappedCall, matrices: Sequence[str], counts: bool) -> None:
        super().__init__(call._replace(forward=False))
        shapes, size = call.options[: len(matrices)], call.size
        self.batch_rank = max([self.batch_rank, *(len(shape) - 2 for shape in shapes)])
        self.joined: dict[str, _Joined] = {}
        self.shared: set[str] = set()
        options = list(call.options)
        for index, (name, shape) in enumerate(zip(matrices, shapes, strict=True)):
            parts = _parts(name)
            # One operand, at least, must bring the new axis.
            if call.varying.isdisjoint(parts) and not call.varying.isdisjoint(matrices):
                self.shared.update(parts)
                continue
            options[index] = (size, *[1] * (self.batch_rank + 2 - len(shape)), *shape)
            if parts[1] in call.shapes:
                self._join(parts)
        if RESULT[1] in call.shapes:
            self._join(RESULT)
        self.options = (*options[:-1], options[-1] * size) if counts else tuple(options)

    def _join(self, parts: Sequence[str]) -> None:
        offsets = self.call.given(parts[1]).padded(1, self.call.size)
        self.joined |= dict.fromkeys(parts, _Joined(offsets, self.call.shapes[parts[2]][0]))

    def fold(self, operand: Operand) -> Tensor:
        if operand.name in self.shared:
            return operand.tensor  # type: ignore[no-any-return]
        if (joined := self.joined.get(operand.name)) is None:
            return super().fold(operand)
        if operand.name.endswith("row_offsets"):
            return joined.offsets
        return joined.join(operand.padded(1, self.call.size))

    def unfold(self, name: str, tensor: Tensor, shape: Sequence[int] | None) -> Tensor:
        size = self.call.size
        if name in self.joined:
            return self.joined[name].split(tensor)
        if name not in RESULT:
            return super().unfold(name, tensor, shape)
        if name != "row_offsets":
            return tensor.view(size, tensor.shape[0] // size)
        ends = tensor[1:].view(size, (tensor.shape[0] - 1) // size)
        starts = torch.arange(size, device=tensor.device)[:, None] * (tensor[-1] // size)
        return torch.nn.functional.pad(ends - starts, (1, 0))


def csr_axes(tensors: Sequence[Any]) -> dict[str, str]:
    """Of the dense ones among a conversion's or a product's matrices."""
    dense = [name for name, columns in zip("ab", tensors[2::3], strict=False) if columns is None]
    return dict.fromkeys((*dense, "out"), "...ij")


def fold_csr(call: MappedCall, matrices: Sequence[str], counts: bool) -> Fold | None:
    for name in matrices:
        values, offsets, columns = (call.shapes.get(each) for each in _parts(name))
        if columns is not None and not (offsets and len(offsets) == 1 and columns == values):
            return None  # COO, or a mistake for the library to name
    if call.size == 0:
        return None
    fold = CsrFold(call, matrices, counts)
    return (
        fold if fold.batch_rank + max(len(x) - 3 for x in call.axes.values()) < MAX_RANK else None
    )
