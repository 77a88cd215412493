"""Makes one call of an operation out of the calls for all items of a `vmap`.

An operation's `Axes` spell the last axes of each tensor and result, a letter for each.

    ...  first: batch axes that broadcast. `*` stands for ones that do not
    b    the only batch axis, and p the axis of a pool that all sequences index
    H    heads. With h, a size of 1 broadcasts and is no group
    @    last, and no axis: the tensor holds indices into the pools

Other letters only hold a place. A tensor that is not listed is the same for every item.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._arguments import MAX_RANK
from attentile._native.operator import Options

Axes = Mapping[str, str]
SEED = "dropout_seed"


def own_axes(spelling: str) -> str:
    """Those after the batch axes."""
    return spelling.lstrip(".*").rstrip("@")


def has_batch(spelling: str) -> bool:
    return spelling.startswith((".", "*"))


def without_batch(axes: Axes) -> Axes:
    """For a call whose sequences are packed along the tokens of one item."""
    return {name: own_axes(spelling) for name, spelling in axes.items()}


def axis_of(spelling: str, letters: str) -> int | None:
    """Counted from the end."""
    own = own_axes(spelling)
    return next((i - len(own) for i, letter in enumerate(own) if letter in letters), None)


class Operand(NamedTuple):
    """A gradient or a tangent has the name of its tensor."""

    name: str
    tensor: Any
    mapped: bool  # along its first axis

    def padded(self, rank: int, size: int) -> Tensor:
        """With `size` items along a first axis, and `rank` more axes."""
        x: Tensor = self.tensor if self.mapped else self.tensor[None]
        x = x[(slice(None), *(None,) * (rank + 1 - x.dim()))]
        return x.expand(size, *x.shape[1:])


class MappedCall(NamedTuple):
    size: int
    operands: Sequence[Operand]
    options: Options
    axes: Axes
    shapes: Mapping[str, Sequence[int]]  # of one item, for the tensors that are given
    varying: frozenset[str]  # those that are mapped, or that get a gradient for each item
    written: frozenset[str]
    forward: bool  # whether its only operands are the operation's own tensors

    @property
    def first(self) -> str:
        return self.operands[0].name

    def given(self, name: str) -> Operand:
        return next(each for each in self.operands if each.name == name)

    def all_varying(self, *letters: str) -> bool:
        """Whether each tensor that varies has one of these in its spelling."""
        spellings = [self.axes.get(name, "") for name in self.varying - {SEED}]
        return all(any(letter in each for letter in letters) for each in spellings)


class Fold:
    """A way to hide the items in an axis that the operation has."""

    def __init__(self, call: MappedCall) -> None:
        self.call, self.options = call, call.options

    def inputs(self) -> list[Any]:
        # The items' dropout differs by their places in the batch, so one seed serves all.
        return [
            None if x.tensor is None else x.tensor[0] if x.name == SEED else self.fold(x)
            for x in self.call.operands
        ]

    def fold(self, operand: Operand) -> Tensor:
        raise NotImplementedError

    def unfold(self, name: str, tensor: Tensor, shape: Sequence[int] | None) -> Tensor:
        """Gives a result or a gradient a first axis of items, each of `shape` if that is known."""
        raise NotImplementedError


class IntoBatch(Fold):
    """A new first batch axis. Nothing is copied."""

    def __init__(self, call: MappedCall) -> None:
        super().__init__(call)
        self.batch_rank = _batch_rank(call)

    @staticmethod
    def takes(call: MappedCall) -> bool:
        if not (has_batch(call.axes.get(call.first, "")) and call.all_varying(".", "*")):
            return False
        # With dropout all passes must fold alike, though only some give a gradient for each item.
        if SEED in call.shapes and not all(has_batch(call.axes.get(x, ".")) for x in call.shapes):
            return False
        return _batch_rank(call) + max(len(own_axes(x)) for x in call.axes.values()) < MAX_RANK

    def fold(self, operand: Operand) -> Tensor:
        call, spelling = self.call, self.call.axes.get(operand.name, "")
        shared = call.forward and not operand.mapped and operand.name != call.first
        if not has_batch(spelling) or (shared and spelling[0] == "."):
            return operand.tensor  # type: ignore[no-any-return]
        return operand.padded(self.batch_rank + len(own_axes(spelling)), call.size)

    def unfold(self, name: str, tensor: Tensor, shape: Sequence[int] | None) -> Tensor:
        return tensor if shape is None else tensor.reshape(self.call.size, *shape)


def _batch_rank(call: MappedCall) -> int:
    spelt = [(shape, call.axes.get(name, "")) for name, shape in call.shapes.items()]
    return max([0, *(len(shape) - len(own_axes(x)) for shape, x in spelt if has_batch(x))])


class IntoHeads(Fold):
    """Each item's heads follow those of the one before, which keeps the groups together."""

    @staticmethod
    def takes(call: MappedCall) -> bool:
        return call.size > 0 and not call.written and call.all_varying("H", "h")

    def fold(self, operand: Operand) -> Tensor:
        call, spelling = self.call, self.call.axes.get(operand.name, "")
        axis, shape = axis_of(spelling, "Hh"), call.shapes[operand.name]
        broadcasts = "h" in spelling and self._heads(operand.name) == 1
        if axis is None or (broadcasts and operand.name not in call.varying):
            return operand.tensor  # type: ignore[no-any-return]
        # With fewer axes than the others, its heads could be mistaken for a batch.
        rank = _batch_rank(call) + len(own_axes(spelling)) if has_batch(spelling) else -axis
        x = operand.padded(max(len(shape), rank), call.size)
        if broadcasts:
            x = x.expand(*x.shape[:axis], self._heads(call.first), *x.shape[axis:][1:])
        return x.movedim(0, axis - 1).flatten(axis - 1, axis)

    def unfold(self, name: str, tensor: Tensor, shape: Sequence[int] | None) -> Tensor:
        axis, size = axis_of(self.call.axes[name], "Hh"), self.call.size
        assert axis is not None
        assert shape is not None
        x: Tensor = tensor.unflatten(axis, (size, tensor.shape[axis] // size)).movedim(axis - 1, 0)
        return x.sum_to_size(size, *[1] * (x.dim() - 1 - len(shape)), *shape).reshape(size, *shape)

    def _heads(self, name: str) -> int:
        axis, shape = axis_of(self.call.axes[name], "Hh"), self.call.shapes[name]
        return shape[axis] if axis is not None and len(shape) >= -axis else 1


class IntoSequences(Fold):
    """For a forward pass with one batch axis: each item's sequences follow the last item's.

    Pools are joined too if they are mapped.
    """

    def __init__(self, call: MappedCall) -> None:
        super().__init__(call)
        self.sequences = max(self._sequences(name) for name in call.shapes)
        self.pools = [name for name in call.shapes if call.axes.get(name, "").startswith("p")]
        self.joins_pools = any(name in call.varying for name in self.pools)

    def is_possible(self) -> bool:
        call = self.call
        first = call.axes[call.first]
        if not (first.startswith("b") and len(call.shapes[call.first]) == len(first)):
            return False
        if call.size == 0 or not call.all_varying("b", "p"):
            return False
        if any(self._sequences(name) not in (1, self.sequences) for name in call.shapes):
            return False
        if self.joins_pools and not call.varying.issuperset(self.pools):
            return False
        written = [call.given(name) for name in call.written]
        return all(_can_join(x.tensor) for x in written if x.mapped)

    def fold(self, operand: Operand) -> Tensor:
        call, spelling = self.call, self.call.axes.get(operand.name, "")
        if operand.name in self.pools and self.joins_pools:
            return operand.tensor.flatten(0, 1)  # type: ignore[no-any-return]
        broadcasts = "h" in spelling and not operand.mapped and self._sequences(operand.name) == 1
        if not spelling.startswith("b") or broadcasts:
            return operand.tensor  # type: ignore[no-any-return]
        x = operand.padded(len(own_axes(spelling)), call.size)
        if "@" in spelling and self.joins_pools:
            x = self._into_joined_pools(x)
        return x.expand(call.size, self.sequences, *x.shape[2:]).flatten(0, 1)

    def unfold(self, name: str, tensor: Tensor, shape: Sequence[int] | None) -> Tensor:
        return tensor.unflatten(0, (self.call.size, self.sequences))  # type: ignore[no-any-return]

    def _sequences(self, name: str) -> int:
        spelling, shape = self.call.axes.get(name, ""), self.call.shapes[name]
        has_axis = spelling.startswith("b") and len(shape) == len(own_axes(spelling))
        return shape[0] if has_axis else 1

    def _into_joined_pools(self, indices: Tensor) -> Tensor:
        """An index outside its own pool stays outside them all."""
        size, slots = self.call.size, self.call.shapes[self.pools[0]][0]
        starts = torch.arange(size, dtype=indices.dtype, device=indices.device) * slots
        moved = indices + starts.view(size, *[1] * (indices.dim() - 1))
        return torch.where(indices < 0, indices, torch.where(indices < slots, moved, size * slots))


def _can_join(x: Tensor) -> bool:
    """Whether the first two axes make one without a copy."""
    return x.dim() > 1 and (1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1))


def into_sequences(call: MappedCall) -> Fold | None:
    fold = IntoSequences(call)
    return fold if fold.is_possible() else None


def into_batch_or_heads(call: MappedCall) -> Fold | None:
    """None if the items must run one by one."""
    if SEED in call.shapes and SEED not in call.varying:  # all items drop the same weights
        return None
    for name, shape in call.shapes.items():
        heads = axis_of(call.axes.get(name, ""), "H")
        if heads is not None and len(shape) < -heads - 1:  # folding would hide the mistake
            return None
    if IntoBatch.takes(call):
        return IntoBatch(call)
    return IntoHeads(call) if IntoHeads.takes(call) else None
