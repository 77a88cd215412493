"""Second derivatives of dense attention, a block of queries at a time.

The Hessian is symmetric, so its product with a vector is the tangent of the backward pass along
that vector. One kernel gives a block's matrices of that tangent, and five products sum them up.
See docs/internals/derivatives.md.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._attention.arguments import INT32_MAX, Inputs, Options
from attentile._attention.tangent import ROW_ALIGNMENT, SCORE_TANGENTS, TANGENT, Tangents
from attentile._errors import UnsupportedError
from attentile._native.operator import Tensors
from attentile._products.operations import BATCHED

# A block has about this many scores. A GPU then takes longer over it than the host does.
_GPU_SCORES = 1 << 26
_CPU_SCORES = 1 << 21
# With fewer queries, adding to the gradients of k and v would cost more than the block's scores.
_LEAST_QUERIES = 128
_QUERY_TILE = 64


class _Block(NamedTuple):
    """Its methods give its part of a tensor that may broadcast, or None for None."""

    queries: range
    keys: range

    def rows(self, x: Any) -> Any:
        return _part(x, -2, self.queries)

    def key_rows(self, x: Any) -> Any:
        return _part(x, -2, self.keys)

    def scores(self, x: Any) -> Any:
        return self.rows(_part(x, -1, self.keys))


def _part(x: Any, axis: int, span: range) -> Any:
    broadcasts = x is None or x.dim() < -axis or x.shape[axis] == 1
    return x if broadcasts else x.narrow(axis, span.start, len(span))


def second(
    saved: Tensors, options: Sequence[Any], needed: Sequence[bool], given: Tensors, moved: Tensors
) -> tuple[list[Tensor | None], list[Tensor | None] | None]:
    """The Hessian of `given . results` times `moved`, and then the results' tangents."""
    grad_out, grad_lse, grad_weights = given
    if grad_weights is not None:
        raise UnsupportedError(
            "attention: second derivatives through the returned weights are not supported"
        )
    *tensors, out, row_stats = saved
    own, tangents = Options(*options), Tangents.among(moved)
    out_tangent, lse_tangent = TANGENT((*saved, *tangents), own._replace(return_lse=True))
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    row_terms = _row_terms(out, out_tangent, lse_tangent, grad_out, grad_lse)

    inputs = Inputs(*tensors)
    wanted = {name for name, need in zip(Inputs._fields, needed, strict=False) if need}
    sums = _Sums(inputs, tangents, own, wanted, (out, row_stats, grad_out, row_terms))
    found = sums.add_up()
    if inputs.sinks is not None:
        terms = _of_sinks(inputs.sinks, tangents.sinks, row_stats, row_terms)
        if "sinks" in wanted:
            found["sinks"] = terms.sum(-1).sum_to_size(inputs.sinks.shape)
        if "alibi_slopes" in found:  # the keys' terms add up to minus the sink's
            _add_to(found["alibi_slopes"], (terms * sums.mean_distances[..., 0]).sum(-1))
    gradients = [
        found[name].to(x.dtype).reshape(x.shape) if name in found else None
        for name, x in zip(Inputs._fields, tensors, strict=True)
    ]
    results = [out_tangent, lse_tangent if own.return_lse else None, None]
    return gradients, None if own.return_weights else results


def _row_terms(
    out: Tensor, out_tangent: Tensor, lse_tangent: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> Tensor:
    wide = grad_out.to(lse_tangent.dtype)
    delta = (wide * out).sum(-1)
    if grad_lse is not None:
        delta = delta - grad_lse
    # The products take grad_out without its NaN, which reaches the keys that a row sees this way.
    lse_tangent = lse_tangent + (wide * 0).sum(-1)
    return torch.stack([delta, (wide * out_tangent).sum(-1), lse_tangent], dim=-1)


def _of_sinks(sinks: Tensor, moved: Tensor | None, row_stats: Tensor, row_terms: Tensor) -> Tensor:
    """Each row's term. A sink is a key whose value is zero."""
    (reference, log_sum), (delta, delta_tangent, mean) = row_stats.unbind(-1), row_terms.unbind(-1)
    weight = ((sinks.unsqueeze(-1) - reference) - log_sum).exp()
    centred = -mean if moved is None else moved.unsqueeze(-1) - mean
    terms = -weight * (centred * delta + delta_tangent)
    sees_no_key = (weight == 1) | (log_sum == -math.inf)
    return terms.masked_fill(sees_no_key, 0)


class _Sums:
    """Adds up the blocks' terms in the wide type. `rows` is out, row_stats, grad_out, row_terms."""

    def __init__(
        self,
        inputs: Inputs,
        tangents: Tangents,
        options: Options,
        wanted: set[str],
        rows: Tensors,
    ) -> None:
        self.inputs, self.tangents, self.options = inputs, tangents, options
        self.out, self.row_stats, self.grad_out, self.row_terms = rows
        self.rank = max(self.out.dim(), 3)
        # Under `is_grads_batched`, the row terms hand their hidden axis on to these.
        self.sums: dict[str, Tensor] = {
            name: self.row_terms.new_zeros(x.shape)
            for name, x in zip(Inputs._fields, inputs, strict=True)
            if name in wanted and name != "sinks" and x is not None
        }
        # Each term is the gradient that it adds to, a matrix of SCORE_TANGENTS, and a factor.
        terms = [
            ("q", 1, tangents.k),
            ("q", 2, inputs.k),
            ("k", 1, tangents.q),
            ("k", 2, inputs.q),
            ("v", 0, self.grad_out),
        ]
        # A hidden score's zero must stay zero whatever it meets. What is visible and not finite has
        # spoilt the matrices already.
        self.terms = [
            (name, matrix, self._in_full(factor.nan_to_num(0, 0, 0).contiguous()))
            for name, matrix, factor in terms
            if name in self.sums and factor is not None
        ]
        self.matrices = {matrix for _, matrix, _ in self.terms}
        if "bias" in self.sums or "alibi_slopes" in self.sums:
            self.matrices.add(3)
        queries, keys = inputs.q.shape[-2], inputs.k.shape[-2]
        self.offset = keys - queries if options.query_offset is None else options.query_offset

    def add_up(self) -> dict[str, Tensor]:
        for block in self._blocks():
            self._add(block, self._matrices(block))
        scale = self.options.scale
        for name in self.sums.keys() & {"q", "k"}:
            self.sums[name] *= max(self.inputs.q.shape[-1], 1) ** -0.5 if scale is None else scale
        return self.sums

    def _blocks(self) -> Iterator[_Block]:
        """Each has the keys that the band leaves its queries."""
        queries, keys = self.inputs.q.shape[-2], self.inputs.k.shape[-2]
        scores = math.prod(self.grad_out.shape[:-1]) * keys
        if scores == 0 or not self.matrices:
            return
        limit = _GPU_SCORES if self.grad_out.is_cuda else _CPU_SCORES
        count = max(min((scores + limit - 1) // limit, queries // _LEAST_QUERIES), 1)
        begins = [i * queries // count // _QUERY_TILE * _QUERY_TILE for i in range(count)]
        options, placed = self.options, self.inputs.query_offsets is None
        # Dropout numbers the keys from the first.
        left = options.window_left if placed and not options.dropout_p else None
        right = (0 if options.causal else options.window_right) if placed else None
        for begin, end in pairwise([*begins, queries]):
            low = 0 if left is None else max(begin + self.offset - left, 0)
            high = keys if right is None else end + self.offset + right
            low, high = low - low % ROW_ALIGNMENT, min(high + -high % ROW_ALIGNMENT, keys)
            if low < high:
                yield _Block(range(begin, end), range(low, high))

    def _matrices(self, block: _Block) -> Any:
        def parts(x: Any) -> Any:
            q, k, v = block.rows(x.q), block.key_rows(x.k), block.key_rows(x.v)
            return x._replace(q=q, k=k, v=v, bias=block.scores(x.bias))

        inputs, options = parts(self.inputs), self.options
        first_query, first_key = block.queries.start, block.keys.start
        if inputs.query_offsets is None:
            options = options._replace(query_offset=self.offset + first_query - first_key)
        else:
            offsets = inputs.query_offsets.clamp(max=INT32_MAX - first_query) + first_query
            inputs = inputs._replace(query_offsets=offsets)
        ranges = block.rows(inputs.key_ranges)
        if ranges is not None and first_key > 0:
            ranges = ranges.clamp(min=0) - first_key
        tensors = (
            *inputs._replace(key_ranges=ranges, mask=block.scores(inputs.mask)),
            block.rows(self.out),
            block.rows(self.row_stats),
            *parts(self.tangents),
            block.rows(self.grad_out),
            block.rows(self.row_terms),
        )
        return SCORE_TANGENTS(tensors, (*options, first_query, sum(1 << i for i in self.matrices)))

    def _add(self, block: _Block, matrices: Sequence[Tensor]) -> None:
        for name, index, factor in self.terms:
            matrix, sums = self._in_full(matrices[index]), self._in_full(self.sums[name])
            if name == "q":
                target = block.rows(sums)
                product = _multiply(_grouped(matrix, factor.shape[-3]), block.key_rows(factor))
                product = product.view(*matrix.shape[:-1], factor.shape[-1])
            else:
                target, heads = block.key_rows(sums), sums.shape[-3]
                product = _multiply(_grouped(matrix, heads).mT, _grouped(block.rows(factor), heads))
            _add_to(target, product)
        if "bias" in self.sums:
            _add_to(block.scores(self.sums["bias"]), matrices[3])
        if "alibi_slopes" in self.sums:
            terms = matrices[3] * (self._distances(block) - block.rows(self.mean_distances))
            _add_to(self.sums["alibi_slopes"], -terms.sum((-2, -1)))

    @functools.cached_property
    def mean_distances(self) -> Tensor:
        """Counted from these, the distances do not magnify the rounding of the row terms."""
        slopes: Any = self.inputs.alibi_slopes
        moved = Tangents(None, None, None, None, None, torch.full_like(slopes, -1))
        tensors = (*self.inputs, self.out, self.row_stats, *moved)
        means: Tensor = TANGENT(tensors, self.options._replace(return_lse=True))[1]
        return means.unsqueeze(-1)

    def _distances(self, block: _Block) -> Tensor:
        queries, keys = (
            torch.arange(each.start, each.stop, device=self.grad_out.device) for each in block
        )
        offsets = self.inputs.query_offsets
        if offsets is None:
            return (queries[:, None] + self.offset - keys).abs()
        positions = offsets.view(*offsets.shape, *[1] * min(self.grad_out.dim(), 3))
        return (queries[:, None] + positions - keys).abs()

    def _in_full(self, x: Tensor) -> Tensor:
        """With an axis for the heads, and for each of the batch."""
        return x if x.dim() == self.rank else x.view(*[1] * (self.rank - x.dim()), *x.shape)


def _grouped(x: Tensor, heads: int) -> Tensor:
    """Puts the rows of the query heads that share one of `heads` below each other."""
    return x.reshape(*x.shape[:-3], heads, x.shape[-3] // heads * x.shape[-2], x.shape[-1])


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = BATCHED((left, right), (None, False))
    return product


def _add_to(sums: Tensor, terms: Tensor) -> None:
    if terms.shape != sums.shape:
        terms = terms.to(sums.dtype).sum_to_size(sums.shape)
    sums += terms
