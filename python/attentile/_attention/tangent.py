"""Forward mode for dense attention, and the operators that take tangents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attentile._attention.arguments import RETURN_LSE, Inputs, Options
from attentile._layout import Spec, dense, dense_like
from attentile._native.operation import Operation
from attentile._native.operator import Tensors

_OUT = len(Inputs._fields)  # its place among the operators' tensors; row_stats follows it
# Rows of the scores' tangents start at a multiple of this many elements.
ROW_ALIGNMENT = 8


class Tangents(NamedTuple):
    """The operators take these after out and row_stats."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None

    @staticmethod
    def among(moved: Tensors) -> "Tangents":
        """From a tangent, or None, for each of the Inputs."""
        return Tangents(*[moved[Inputs._fields.index(name)] for name in Tangents._fields])


def _tangent_layouts(tensors: Tensors, options: Sequence[Any]) -> list[Spec | None]:
    out, row_stats = tensors[_OUT : _OUT + 2]
    lse = dense(out.shape[:-1], row_stats.dtype) if options[RETURN_LSE] else None
    return [dense_like(out), lse]


def _score_layouts(tensors: Tensors, options: Sequence[Any]) -> list[Spec | None]:
    out, row_stats = tensors[_OUT : _OUT + 2]
    rows, keys = out.shape[:-1], tensors[1].shape[-2]
    pitch = (max(keys, 1) + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT
    return [
        dense([*rows, pitch], dtype)._replace(shape=(*rows, keys)) if options[-1] >> i & 1 else None
        for i, dtype in enumerate([out.dtype] * 3 + [row_stats.dtype])
    ]


TANGENT = Operation("attention_tangent", _tangent_layouts)
# After the Tangents it takes grad_out and row_terms, and after the Options first_query and a bit
# for each result that is wanted. The C struct attentile_attention_score_derivatives describes them.
SCORE_TANGENTS = Operation("attention_score_tangents", _score_layouts)


def tangents(saved: Tensors, given: Sequence[Any], moved: Tensors) -> list[Tensor | None]:
    """The tangents of out, lse and weights. `saved` is the Inputs, then out and row_stats."""
    options = Options(*given)
    tensors = (*saved, *Tangents.among(moved))
    out, lse = TANGENT.compute(
        tensors, options._replace(return_lse=options.return_lse or options.return_weights)
    )
    weights = None
    if options.return_weights:  # their tangent depends on no gradient, so any will do
        row_terms = lse[..., None].expand(*lse.shape, 3)
        weights = SCORE_TANGENTS((*tensors, out, row_terms), (*options, 0, 1))[0]
    return [out, lse if options.return_lse else None, weights]
