"""The role of each axis in a batched product. The library reports what is wrong with a bad call."""

from collections.abc import Sequence
from typing import NamedTuple

from attentile._layout import broadcast_shape


class Roles(NamedTuple):
    """Axes of one tensor, counted from its first."""

    batching: tuple[int, ...]
    free: int
    contracted: int


def find_roles(rank: int, contracted: int, batching: Sequence[int] | None) -> Roles | None:
    """None unless every axis gets exactly one role."""
    named = [*(range(rank - 2) if batching is None else batching), contracted]
    if rank < 2 or len(named) != rank - 1 or not all(-rank <= axis < rank for axis in named):
        return None
    named = [axis % rank for axis in named]
    free = [axis for axis in range(rank) if axis not in named]
    return Roles(tuple(named[:-1]), free[0], named[-1]) if len(free) == 1 else None


def both_roles(x_rank: int, y_rank: int, axes: Sequence[int] | None) -> tuple[Roles, Roles] | None:
    """`axes` is the operator's list, which bindings/torch/products.cpp describes."""
    x_contracted, y_contracted, *batching = axes or (-1, -2)
    half = 1 + len(batching) // 2
    of_x = find_roles(x_rank, x_contracted, batching[1:half] if batching else None)
    of_y = find_roles(y_rank, y_contracted, batching[half:] if batching else None)
    return None if of_x is None or of_y is None else (of_x, of_y)


def result_shape(x: Sequence[int], y: Sequence[int], of_x: Roles, of_y: Roles) -> list[int]:
    batch = broadcast_shape([x[i] for i in of_x.batching], [y[i] for i in of_y.batching])
    return [*batch, x[of_x.free], y[of_y.free]]
