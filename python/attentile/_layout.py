"""Shapes and strides of results, as the library gives them, but for symbolic sizes too."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        return Spec(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self, beside: Tensor) -> Tensor:
        """An uninitialised tensor with this layout on the device of another."""
        return beside.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Spec:
    """A layout without gaps. `order` lists the axes from the outermost; by default, row-major."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return Spec(tuple(shape), tuple(strides), dtype)


def dense_like(tensor: Tensor, shape: Sequence[int] | None = None) -> Spec:
    """A layout without gaps in the tensor's memory order. `shape` may have more leading axes."""
    shape = tensor.shape if shape is None else shape
    extra = len(shape) - tensor.dim()
    if extra < 0:  # a bad call, which the library refuses
        return dense(shape, tensor.dtype)
    order = [*range(extra), *(extra + axis for axis in _memory_order(tensor))]
    return dense(shape, tensor.dtype, order)


def _memory_order(tensor: Tensor) -> list[int]:
    """The axes from the outermost. One whose stride says nothing keeps its place."""
    order = list(range(tensor.dim()))
    if tensor.numel() == 0:
        return order
    sizes, strides = tensor.shape, tensor.stride()
    places = [axis for axis in order if sizes[axis] != 1 and strides[axis] != 0]
    for place, axis in zip(places, sorted(places, key=lambda axis: -strides[axis]), strict=True):
        order[place] = axis
    return order


def broadcast_shape(*shapes: Sequence[int]) -> list[int]:
    """What the shapes broadcast to. Sizes that clash are left for the library to report."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
    return result


def batch_and_heads(owner: Tensor, *others: Tensor) -> list[int]:
    """The batch axes that all broadcast to, then the heads of `owner` if any of them has heads."""
    if all(each.dim() <= 2 for each in (owner, *others)):
        return []
    batch = broadcast_shape(*[each.shape[:-3] for each in (owner, *others)])
    return [*batch, owner.shape[-3] if owner.dim() > 2 else 1]


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type of statistics such as the LSE."""
    return dtype if dtype == torch.float64 else torch.float32
