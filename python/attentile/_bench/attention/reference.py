"""The float64 formula, on few enough heads to be quick."""

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attentile._bench.case import Reference

if TYPE_CHECKING:
    from attentile._bench.attention.case import AttentionCase

_BLOCK_ELEMENTS = 1 << 24


def of(case: "AttentionCase", inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
    """Covers one key head and the query heads that share it."""
    choice = random.Random(case.label)
    item, head = choice.randrange(case.batch), choice.randrange(case.key_heads)
    group = case.heads // case.key_heads
    # A mask differs between sequences, and the gradient of a bias is a sum over them.
    items = slice(None) if case.mask or case.bias else slice(item, item + 1)
    of_queries = (items, slice(head * group, (head + 1) * group))
    of_keys = (items, slice(head, head + 1))
    places: list[Any] = [of_queries, of_keys, of_keys, of_queries if case.bias else ...]

    samples = []
    for tensor, place in zip(inputs, places, strict=False):
        sample = tensor.detach()[place]
        sample = sample.double() if sample.is_floating_point() else sample
        samples.append(sample.requires_grad_(tensor.requires_grad and grad_out is not None))

    blocks = []
    step = max(_BLOCK_ELEMENTS // (len(samples[0]) * group * case.keys), 1)
    for start in range(0, case.queries, step):
        rows = slice(start, start + step)
        out = _formula(case, rows, *samples)
        if grad_out is not None:
            out.backward(grad_out[of_queries][:, :, rows].double())
        blocks.append(out.detach())

    expected: list[tuple[Any, Any]] = [(of_queries, torch.cat(blocks, dim=2))]
    if grad_out is not None:
        expected = [(at, x.grad) for at, x in zip(places, samples, strict=False) if x.requires_grad]
    return lambda results: ((x[at], y) for x, (at, y) in zip(results, expected, strict=True))


def _formula(
    case: "AttentionCase", rows: slice, q: Tensor, k: Tensor, v: Tensor, *mask_or_bias: Tensor
) -> Tensor:
    scores = (q[:, :, rows] / math.sqrt(case.features)) @ k.mT
    if case.bias:
        scores = scores + mask_or_bias[0][:, :, rows]
    if case.mask:
        scores = scores.masked_fill(~mask_or_bias[0][:, :, rows], -math.inf)
    if case.causal:
        future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(rows.start + 1)
        scores = scores.masked_fill(future, -math.inf)
    return scores.softmax(dim=-1) @ v
