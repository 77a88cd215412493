"""Runs an operation on each rank's own part of its DTensors. Importing it loads DTensor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from attentile._errors import ArgumentError
from attentile._layout import Spec, dense_like
from attentile._native.mapping import SEED, Axes, axis_of, has_batch, own_axes
from attentile._native.operator import Options, Tensors, as_tuple

_HEADS = 0  # any other way to split a call is a batch axis, counted from the last as -1
Split = dict[str, int]  # for each tensor and result that is split, its axis


def run_sharded(operation: Any, tensors: Tensors, options: Options) -> Any:
    """A tensor that is sharded in any way but by batch or heads is gathered first."""
    named = {x: y for x, y in zip(operation.tensor_names, tensors, strict=True) if y is not None}
    sharded = {name: x for name, x in named.items() if isinstance(x, DTensor)}
    mesh = next(iter(sharded.values())).device_mesh
    for name, x in sharded.items():
        if x.device_mesh != mesh:
            raise ArgumentError(
                f"{operation.label}: {name} is on {x.device_mesh}; expected {mesh}, as the others"
            )
    specs = operation.layouts(tensors, options)[: operation.visible]
    results = {x: y for x, y in zip(operation.result_names, specs, strict=False) if y is not None}
    shapes = {name: x.shape for name, x in (*named.items(), *results.items())}
    axes = operation.axes_of(tensors) if operation.splits(options) else {}
    splits = _choose_splits(mesh, sharded, axes, shapes, [*results, *operation.written])

    local = [
        None if name not in named else _local(operation, name, named[name], mesh, splits)
        for name in operation.tensor_names
    ]
    found = as_tuple(operation(local, options))
    return operation.as_returned(
        [
            _from_local(found[index], mesh, _placements(name, splits, Replicate()), results[name])
            if name in results
            else None
            for index, name in enumerate(operation.result_names)
        ]
    )


def _axis(spelling: str, way: int, rank: int) -> int | None:
    if way == _HEADS:
        axis = axis_of(spelling, "Hh")
    elif has_batch(spelling):
        axis = way - len(own_axes(spelling))
    else:
        axis = axis_of(spelling, "b") if way == -1 else None
    return None if axis is None or axis < -rank else axis + rank


def _choose_splits(
    mesh: Any,
    sharded: Mapping[str, Any],
    axes: Axes,
    shapes: Mapping[str, Sequence[int]],
    outputs: Sequence[str],
) -> list[Split]:
    """Each axis of the mesh splits the call as the first tensor does for which that is possible."""
    splits: list[Split] = []
    ways: list[int | None] = []
    for index in range(mesh.ndim):
        chosen: tuple[int | None, Split] = None, {}
        wishes = [
            way
            for name, x in sharded.items()
            if type(x.placements[index]) is Shard
            for way in range(-x.dim(), 1)
            if _axis(axes.get(name, ""), way, x.dim()) == x.placements[index].dim
        ]
        for way in wishes:
            ranks = math.prod([mesh.size(i) for i, each in enumerate([*ways, way]) if each == way])
            split = _split(way, ranks, axes, shapes)
            if all(name in split for name in outputs):
                chosen = way, split
                break
        ways.append(chosen[0])
        splits.append(chosen[1])
    return splits


def _split(way: int, ranks: int, axes: Axes, shapes: Mapping[str, Sequence[int]]) -> Split:
    """It is empty if a group of heads would lie on several ranks."""
    split, sizes = {}, []
    for name, shape in shapes.items():
        axis = _axis(axes.get(name, ""), way, len(shape))
        if axis is not None and shape[axis] != 1:
            split[name] = axis
            sizes.append(shape[axis])
    if all(size == sizes[0] for size in sizes):
        return split
    return split if way == _HEADS and all(size % ranks == 0 for size in sizes) else {}


def _placements(name: str, splits: Sequence[Split], if_whole: Any) -> list[Any]:
    """`if_whole` is for an axis of the mesh that splits the call, but not this tensor."""
    return [
        Shard(each[name]) if name in each else if_whole if each else Replicate() for each in splits
    ]


def _local(operation: Any, name: str, x: Tensor, mesh: Any, splits: Sequence[Split]) -> Tensor:
    if name == SEED:  # the ranks usually draw the same one
        part = 0
        for index in [index for index, each in enumerate(splits) if each]:
            part = part * mesh.size(index) + mesh.get_local_rank(index)
        return x + part
    whole: Any = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh)
    placements, gradient = (_placements(name, splits, each) for each in (Replicate(), Partial()))
    if name in operation.written and list(whole.placements) != placements:
        raise ArgumentError(
            f"{operation.label}: {name} is written, and has the placements "
            f"{list(whole.placements)}; expected {placements}"
        )
    # A part of a replicated tensor is cut out here. DTensor would gather its gradient.
    wanted = [index for index, each in enumerate(splits) if name in each]
    held = [splits[i][name] for i in wanted if whole.placements[i] != Replicate()]
    cuts = [i for i in wanted if splits[i][name] not in held]
    for index in cuts:
        placements[index], gradient[index] = Replicate(), Partial()
    if list(whole.placements) != placements:
        whole = whole.redistribute(mesh, placements)
    local = _to_local(whole, gradient)
    for index in cuts:
        axis = splits[index][name]
        size, step = local.shape[axis], -(-local.shape[axis] // mesh.size(index))
        first = min(step * mesh.get_local_rank(index), size)
        local = local.narrow(axis, first, min(step, size - first))
    return local


def _to_local(x: Any, gradient_placements: Sequence[Any]) -> Tensor:
    if x.requires_grad and not torch.compiler.is_compiling():
        return _ToLocal.apply(x, gradient_placements)  # type: ignore[no-any-return,no-untyped-call]
    return x.to_local(grad_placements=gradient_placements)  # type: ignore[no-any-return]


def _from_local(x: Tensor, mesh: Any, placements: Sequence[Any], whole: Spec) -> Any:
    if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _FromLocal.apply(x, mesh, placements, whole)  # type: ignore[no-untyped-call]
    shape, strides = torch.Size(whole.shape), tuple(whole.strides)
    return DTensor.from_local(x, mesh, placements, shape=shape, stride=strides)


class _ToLocal(torch.autograd.Function):
    """DTensor's own two conversions would silently cut a second derivative off."""

    @staticmethod
    def forward(ctx: Any, x: Any, gradient_placements: Sequence[Any]) -> Any:
        ctx.mesh, ctx.placements, ctx.shape = x.device_mesh, gradient_placements, x.shape
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        return _from_local(
            given[0], ctx.mesh, ctx.placements, dense_like(given[0], ctx.shape)
        ), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: Any, placements: Sequence[Any], whole: Spec) -> Any:
        ctx.placements = placements
        return _from_local(x, mesh, placements, whole)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        x, wanted = given[0], [Replicate() if y.is_partial() else y for y in ctx.placements]
        if list(x.placements) != wanted:
            x = x.redistribute(placements=wanted)
        return _to_local(x, ctx.placements), None, None, None
