"""attentile_attention and attentile_attention_backward: their structs and their results."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attentile._layout import Spec, broadcast_shape, dense, dense_like, wide_type
from attentile._native.abi import TensorView, fields
from attentile._native.entry import Entry


class Inputs(NamedTuple):
    """The tensors that both passes read."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    query_offsets: Tensor | None = None
    key_ranges: Tensor | None = None
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None


DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "alibi_slopes")
_DIFFERENTIABLE_PLACES = [Inputs._fields.index(name) for name in DIFFERENTIABLE]
# Picks them from a sequence that begins as Inputs does.
differentiable_of = operator.itemgetter(*_DIFFERENTIABLE_PLACES)

FORWARD_INPUTS = [f"args.{name}" for name in Inputs._fields]
FORWARD_RESULTS = ["args.out", "args.lse", "args.weights", "args.row_stats"]
# What the backward pass reads besides.
BACKWARD_INPUTS = [
    "args.out",
    "args.row_stats",
    "gradients.out",
    "gradients.lse",
    "gradients.weights",
]
BACKWARD_RESULTS = [f"gradients.{name}" for name in DIFFERENTIABLE]


def at_their_inputs(gradients: Sequence[Any], count: int) -> tuple[Any, ...]:
    """The reverse of `differentiable_of`, with None for the rest of `count` arguments."""
    placed = [None] * count
    for place, gradient in zip(_DIFFERENTIABLE_PLACES, gradients, strict=True):
        placed[place] = gradient
    return tuple(placed)


class Options(NamedTuple):
    scale: float | None
    dropout_p: float
    causal: bool
    query_offset: int | None
    window_left: int | None = None
    window_right: int | None = None
    softcap: float = 0.0
    deterministic: bool | None = None
    return_lse: bool = False
    return_weights: bool = False


class Args(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *fields(TensorView, "q k v out lse row_stats weights"),
        *fields(TensorView, "query_offsets key_ranges mask bias alibi_slopes sinks dropout_seed"),
        *fields(ctypes.c_double, "scale softcap dropout_p"),
        *fields(ctypes.c_int64, "query_offset window_left window_right"),
        *fields(ctypes.c_int32, "has_scale has_query_offset has_window_left has_window_right"),
        *fields(ctypes.c_int32, "causal deterministic"),
    )


class Gradients(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *fields(TensorView, "out lse weights q k v bias sinks alibi_slopes"),
        ("partial_rows", ctypes.c_int64),
    )


def set_score_options(args: Any, options: Options) -> None:
    """Those that a call over a cache has too."""
    args.softcap = options.softcap
    args.causal = options.causal
    for name in ("scale", "query_offset", "window_left", "window_right"):
        value = getattr(options, name)
        if value is not None:
            setattr(args, name, value)
            setattr(args, f"has_{name}", True)


def _set_options(args: Args, options: Options) -> None:
    set_score_options(args, options)
    args.dropout_p = options.dropout_p


class Forward(NamedTuple):
    options: Options
    save_row_stats: bool


def row_shape(q: Tensor, k: Tensor, v: Tensor) -> list[int]:
    """[..., Hq, L]. Heads are shared rather than broadcast, so only q's count."""
    batches = [[*each.shape[:-3], 1, 1] for each in (k, v) if each.dim() > 2]
    return broadcast_shape(q.shape[:-1], *batches)


def _forward_specs(inputs: Sequence[Tensor], call: Forward) -> list[Spec | None]:
    q, k, v = inputs[:3]
    if min(q.dim(), k.dim(), v.dim()) < 2:
        return [dense_like(q), None, None, None]
    rows, wide = row_shape(q, k, v), wide_type(q.dtype)
    return [
        dense_like(q, [*rows, v.shape[-1]]),
        dense(rows, wide) if call.options.return_lse else None,
        dense([*rows, k.shape[-2]], q.dtype) if call.options.return_weights else None,
        dense([*rows, 2], wide) if call.save_row_stats else None,
    ]


def set_forward_options(block: Any, call: Forward) -> None:
    _set_options(block.args, call.options)


forward = Entry(
    "attention",
    structs={"args": Args},
    inputs=FORWARD_INPUTS,
    results=FORWARD_RESULTS,
    result_specs=_forward_specs,
    set_options=set_forward_options,
)


# The axes that count keys, in k, v, bias and mask.
KEY_AXES = {1: -2, 2: -2, Inputs._fields.index("bias"): -1, Inputs._fields.index("mask"): -1}


class Backward(NamedTuple):
    options: Options
    wanted: tuple[bool, ...]  # for each of DIFFERENTIABLE
    deterministic: bool
    partial_rows: bool = False  # out and row_stats are those of rows with more keys


def backward_specs(inputs: Sequence[Tensor], call: Backward) -> list[Spec | None]:
    return [
        dense_like(each) if wanted else None
        for each, wanted in zip(differentiable_of(inputs), call.wanted, strict=True)
    ]


def set_backward_options(block: Any, call: Backward) -> None:
    _set_options(block.args, call.options)
    block.args.deterministic = call.deterministic
    block.gradients.partial_rows = call.partial_rows


backward = Entry(
    "attention_backward",
    structs={"args": Args, "gradients": Gradients},
    inputs=[*FORWARD_INPUTS, *BACKWARD_INPUTS],
    results=BACKWARD_RESULTS,
    result_specs=backward_specs,
    set_options=set_backward_options,
)
