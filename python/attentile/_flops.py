"""Tells `FlopCounterMode` what each operator costs. Importing it registers the formulas.

As in PyTorch's own, a multiply-add is two operations, and a causal mask saves none.
"""

import math
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attentile._layout import broadcast_shape
from attentile._native.library import SCHEMAS

Formula = Callable[[Any], Any]  # of the operator's arguments and results, by their names


def _rows(x: Tensor) -> Any:
    return math.prod(x.shape[:-1])


def _is_real(x: Tensor) -> bool:
    return type(x) is Tensor and not x.is_meta


def _pairs(call: Any) -> Any:
    """Of a query and a key, over all heads."""
    if hasattr(call, "indices"):
        return _rows(call.out) * call.indices.shape[-1] * call.block_keys
    if getattr(call, "cu_seqlens_q", None) is None:
        return _rows(call.out) * call.k.shape[-2]
    if not _is_real(call.cu_seqlens_q):
        return _rows(call.out) * (call.max_seqlen_k or call.k.shape[0])
    queries = call.cu_seqlens_q.diff().long()
    keys = queries if call.cu_seqlens_k is None else call.cu_seqlens_k.diff()
    return int((queries * keys).sum()) * call.q.shape[1]


def _attention(of_keys: int, of_values: int) -> Formula:
    """With so many products over the features of each."""
    return lambda x: 2 * _pairs(x) * (of_keys * x.q.shape[-1] + of_values * x.v.shape[-1])


def _cached(call: Any) -> Any:
    features = 2 * (call.q.shape[-1] + call.v_cache.shape[-1])
    if not _is_real(call.cache_lengths):
        pages = 1 if call.page_table is None else call.page_table.shape[-1]
        return _rows(call.out) * pages * call.k_cache.shape[-2] * features
    packed = call.cu_seqlens_q is not None
    queries = call.cu_seqlens_q.diff() if packed else call.q.shape[2]
    added = 0 if call.k is None else queries if packed else call.k.shape[2]
    lengths = call.cache_lengths.long()
    lengths = lengths if packed else lengths.expand(call.out.shape[0])
    return int((queries * (lengths + added)).sum()) * call.q.shape[1] * features


def _merge(call: Any) -> Any:
    parts = [x for name, x in vars(call).items() if re.fullmatch(r"out\d", name) and x is not None]
    return 2 * len(parts) * parts[0].numel()


def _linear(call: Any) -> Any:
    """The recurrence, in which each key writes the state and each query reads it."""
    keys = math.prod(broadcast_shape(call.k.shape[:-1], call.v.shape[:-1]))
    return 2 * (keys + _rows(call.out)) * call.q.shape[-1] * call.v.shape[-1]


def _delta(call: Any) -> Any:
    """Each token reads the state for its key and its query, and writes it."""
    return 6 * call.out.numel() * call.q.shape[-1]


def _batched(call: Any) -> Any:
    return 2 * call.out.numel() * call.x.shape[call.axes[0] if call.axes else -1]


def _csr(call: Any) -> Any:
    batch = broadcast_shape(call.a_shape[:-2], call.b_shape[:-2])
    if call.a_columns is not None and call.b_columns is not None:
        return 2 * int((_column_lengths(call) * _row_lengths(call)).sum())
    values, shape, across = (
        (call.b, call.b_shape, call.a_shape[-2])
        if call.a_columns is None
        else (call.a, call.a_shape, call.b_shape[-1])
    )
    return 2 * values.shape[0] * across * (math.prod(batch) // max(math.prod(shape[:-2]), 1))


def _column_lengths(call: Any) -> Tensor:
    *batch, rows, columns = call.a_shape
    row = torch.repeat_interleave(call.a_row_offsets.diff().long())
    places = row // max(rows, 1) * columns + call.a_columns[: len(row)]
    lengths: Tensor = places.bincount(minlength=math.prod(batch) * columns)
    return lengths.view(*batch, columns)


def _row_lengths(call: Any) -> Any:
    return call.b_row_offsets.diff().view(call.b_shape[:-1])


def _vnm(call: Any) -> Any:
    """`out` has only the elements that are computed. A sparse factor leaves out its own zeros."""
    width, _, _, transposed = call.a_form
    columns = call.a.shape[-1] if call.a_positions is None else width
    count = 2 * call.out.numel() * (call.a.shape[-2] if transposed else columns)
    for x, positions, form in (
        (call.a, call.a_positions, call.a_form),
        (call.b, call.b_positions, call.b_form),
    ):
        count = count if positions is None else count * x.shape[-1] // max(form[0], 1)
    return count


def _select(call: Any) -> Any:
    heads, _, features = call.q.shape[-3:]
    return 2 * _rows(call.results[0]) * heads * call.k.shape[-2] * features


def _twice(formula: Formula) -> Formula:
    return lambda call: 2 * formula(call)


def _for_each_gradient(formula: Formula) -> Formula:
    return lambda call: call.wanted.bit_count() * formula(call)


_PRODUCTS: dict[str, Formula] = {
    "attention_scores": lambda x: 2 * x.out.numel() * x.q.shape[-1],
    "triangular_matmul": lambda x: 2 * x.out.numel() * x.v.shape[-2],
    "batched_matmul": _batched,
    "csr_bmm": _csr,
}
_SOFTMAX = ("attention", "attention_varlen", "sparse_attention")
_OTHERS = {"merge_attention": _merge, "linear_attention": _linear, "delta_rule": _delta}
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_SOFTMAX, _attention(1, 1)),
    **{f"{name}_backward": _attention(3, 2) for name in _SOFTMAX},
    **dict.fromkeys(("attention_tangent", "attention_score_tangents"), _attention(3, 2)),
    **dict.fromkeys(("attention_with_cache", "attention_with_cache_appending"), _cached),
    **_OTHERS,
    **{f"{name}_backward": _twice(formula) for name, formula in _OTHERS.items()},
    "delta_rule_with_states": _delta,
    **_PRODUCTS,
    **{f"{name}_backward": _for_each_gradient(formula) for name, formula in _PRODUCTS.items()},
    **{f"{name}_out": _PRODUCTS[name] for name in ("attention_scores", "triangular_matmul")},
    "csr_bmm_sparse": _csr,
    "sparse_select": _select,
    "vnm_product": _vnm,
    "sparse_scores": lambda x: 2 * (len(x.row_offsets) - 1) * x.k.shape[-2] * x.k.shape[-1],
}


def _register(operator: str, formula: Formula) -> None:
    names = re.findall(r" (\w+)[,)]", SCHEMAS[operator].split(" -> ")[0])

    def count(*arguments: Any, out_val: Any) -> Any:
        call = SimpleNamespace(**dict(zip(names, arguments, strict=False)))
        call.results = out_val if isinstance(out_val, (tuple, list)) else [out_val]
        if getattr(call, "out", None) is None:
            call.out = getattr(call, "grad_out", call.results[0])
        return formula(call)

    register_flop_formula(getattr(torch.ops.attentile, operator), get_raw=True)(count)


for _operator, _formula in FORMULAS.items():
    _register(_operator, _formula)
