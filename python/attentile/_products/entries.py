"""The C functions of the three products: their structs and their results."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attentile._layout import Spec, broadcast_shape, dense, dense_like
from attentile._native.abi import MAX_RANK, TensorView, fields
from attentile._native.entry import Entry, Tensors
from attentile._products import axes, blas
from attentile._products.axes import Dims

MAX_BATCHING_DIMS = MAX_RANK - 2


class ScoreOptions(NamedTuple):
    scale: float | None
    causal: bool
    feature_map: int
    fill: float | None


class TriangularOptions(NamedTuple):
    transpose: bool


class Backward(NamedTuple):
    options: Any
    wanted: tuple[bool, ...]  # for each of the two inputs


class Entries(NamedTuple):
    """One operation. Each entry takes the two inputs first."""

    forward: Entry[Any]
    into: Entry[Any]  # takes `out` as a third, and allocates no result
    backward: Entry[Backward]  # takes the gradient of `out` as a third


def _struct(members: Sequence[tuple[str, Any]]) -> type[ctypes.Structure]:
    return type("Struct", (ctypes.Structure,), {"_fields_": [("size", ctypes.c_size_t), *members]})


def _gradient_specs(inputs: Sequence[Tensor], call: Backward) -> list[Spec | None]:
    return [dense_like(inputs[i]) if wanted else None for i, wanted in enumerate(call.wanted)]


def _entries(
    name: str,
    inputs: str,
    option_fields: Sequence[tuple[str, Any]],
    set_options: Callable[[Any, Any], None],
    out_spec: Callable[[Tensor, Tensor, Any], Spec],
    kinds: Sequence[type[Entry[Any]]] = (Entry, Entry, Entry),
) -> Entries:
    args = _struct([*fields(TensorView, f"{inputs} out"), *option_fields])
    paths = [f"args.{each}" for each in inputs.split()]
    forward = kinds[0](
        name,
        structs={"args": args},
        inputs=paths,
        results=["args.out"],
        result_specs=lambda tensors, options: [out_spec(tensors[0], tensors[1], options)],
        set_options=lambda block, options: set_options(block.args, options),
    )
    into = kinds[1](
        name,
        structs={"args": args},
        inputs=[*paths, "args.out"],
        results=[],
        result_specs=lambda tensors, options: [],
        set_options=lambda block, options: set_options(block.args, options),
    )
    backward = kinds[2](
        f"{name}_backward",
        structs={"args": args, "gradients": _struct(fields(TensorView, f"out {inputs}"))},
        inputs=[*paths, "gradients.out"],
        results=[f"gradients.{each}" for each in inputs.split()],
        result_specs=_gradient_specs,
        set_options=lambda block, call: set_options(block.args, call.options),
    )
    return Entries(forward, into, backward)


def _lanes(by_query: Tensor, by_key: Tensor) -> list[int]:
    """The batch axes and the heads of a result."""
    if max(by_query.dim(), by_key.dim()) <= 2:
        return []
    heads = by_query.shape[-3] if by_query.dim() > 2 else 1
    return [*broadcast_shape(by_query.shape[:-3], by_key.shape[:-3]), heads]


def _set_score_options(args: Any, options: ScoreOptions) -> None:
    args.has_scale, args.no_fill = options.scale is not None, options.fill is None
    args.scale = 0.0 if options.scale is None else options.scale
    args.fill = 0.0 if options.fill is None else options.fill
    args.causal, args.feature_map = options.causal, options.feature_map


def _scores_spec(q: Tensor, k: Tensor, _: ScoreOptions) -> Spec:
    if min(q.dim(), k.dim()) < 2:
        return dense_like(q)
    return dense([*_lanes(q, k), q.shape[-2], k.shape[-2]], q.dtype)


class _NegativeZero(float):
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


_NEGATIVE_ZERO = _NegativeZero(-0.0)


class _ScoresEntry(Entry[ScoreOptions]):
    """Remembers calls that fill with -0.0 apart from those that fill with 0.0."""

    def __call__(self, inputs: Tensors, options: ScoreOptions) -> list[Any]:
        if options.fill == 0 and math.copysign(1, options.fill) < 0:
            options = options._replace(fill=_NEGATIVE_ZERO)
        return Entry.__call__(self, inputs, options)


scores = _entries(
    "attention_scores",
    "q k",
    [
        *fields(ctypes.c_double, "scale fill"),
        *fields(ctypes.c_int32, "has_scale causal no_fill feature_map"),
    ],
    _set_score_options,
    _scores_spec,
    (_ScoresEntry, _ScoresEntry, Entry),
)


def _triangular_spec(p: Tensor, v: Tensor, options: TriangularOptions) -> Spec:
    if min(p.dim(), v.dim()) < 2:
        return dense_like(p)
    return dense_like(v, [*_lanes(p, v), p.shape[-1 if options.transpose else -2], v.shape[-1]])


triangular = _entries(
    "triangular_matmul",
    "p v",
    [("transpose", ctypes.c_int64)],
    lambda args, options: setattr(args, "transpose", options.transpose),
    _triangular_spec,
)


def _set_dims(args: Any, dims: Dims) -> None:
    args.has_contracting_dims = True
    args.contracting_dims[:] = dims.contracting
    if dims.x_batching is not None:
        args.has_batching_dims = True
        count = args.batching_count = len(dims.x_batching)
        args.batching_dims[0][:count] = dims.x_batching
        args.batching_dims[1][:count] = dims.y_batching


def _batched_spec(x: Tensor, y: Tensor, dims: Dims) -> Spec:
    roles = axes.both_roles(x.dim(), y.dim(), dims)
    return dense(x.shape if roles is None else axes.result_shape(x.shape, y.shape, *roles), x.dtype)


batched = _entries(
    "batched_matmul",
    "x y",
    [
        ("contracting_dims", ctypes.c_int64 * 2),
        ("batching_dims", ctypes.c_int64 * MAX_BATCHING_DIMS * 2),
        ("batching_count", ctypes.c_int64),
        *fields(ctypes.c_int32, "has_contracting_dims has_batching_dims"),
    ],
    _set_dims,
    _batched_spec,
    (blas.ForwardEntry, Entry, blas.BackwardEntry),
)
