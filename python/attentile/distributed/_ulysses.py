"""Ulysses attention: the ranks trade some tokens of all heads for all tokens of some heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attentile._arguments import outside_graphs
from attentile._attention.arguments import Inputs, Options
from attentile._attention.operations import DENSE
from attentile._errors import ArgumentError
from attentile.distributed._ranks import Ranks, agree
from attentile.distributed._softmax import checked_locally

_NAME = "ulysses_attention"
_HEADS, _TOKENS = -3, -2


@outside_graphs
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    key_ranges: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    compare_ranks: bool = True,
) -> Tensor:
    """`attentile.attention` over all the ranks' tokens. Each rank gives and gets its own.

    The tokens are in contiguous order, and the query heads are a multiple of the ranks.

    Args:
        group: a process group; by default, the world.
        key_ranges: for this rank's queries, as positions in the whole sequence.
        alibi_slopes: the same on every rank. Each gets the gradient for the heads that it computes.
        sinks: likewise.
        compare_ranks: whether to check first that all ranks make the same call.
    """
    given = {name: value for name, value in locals().items() if name != "group"}
    ranks = Ranks.of(_NAME, group)
    inputs, options = agree(_NAME, ranks, given, lambda: _checked(given, ranks), compare_ranks)
    heads = inputs.q.shape[_HEADS]

    def all_tokens(tensor: Tensor) -> Any:
        # With too few key heads to go round, several ranks get the same one.
        copies = ranks.size // math.gcd(ranks.size, tensor.shape[_HEADS])
        shared = tensor if copies == 1 else tensor.repeat_interleave(copies, _HEADS)
        return _trade(shared, ranks, _HEADS, _TOKENS)

    def own_heads(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        count = heads // ranks.size
        return tensor.expand(*tensor.shape[:-1], heads).narrow(-1, ranks.own * count, count)

    ranges = inputs.key_ranges
    traded = Inputs(
        all_tokens(inputs.q),
        all_tokens(inputs.k),
        all_tokens(inputs.v),
        key_ranges=None
        if ranges is None
        else all_tokens(ranges if ranges.dim() > 2 else ranges[None]),
        alibi_slopes=own_heads(inputs.alibi_slopes),
        sinks=own_heads(inputs.sinks),
    )
    out: Tensor = _trade(DENSE(traded, options)[0], ranks, _TOKENS, _HEADS)
    spec = DENSE.layouts(inputs, options)[0]
    return out if out.stride() == spec.strides else spec.empty(out).copy_(out)


def _checked(given: dict[str, Any], ranks: Ranks) -> tuple[Inputs, Options]:
    inputs, options = checked_locally(_NAME, given)
    heads = inputs.q.shape[_HEADS]
    if heads % ranks.size:
        raise ArgumentError(
            f"{_NAME}: q has {heads} heads; expected a multiple of the {ranks.size} ranks. "
            "ring_attention takes any number"
        )
    return inputs, options


class _Trade(torch.autograd.Function):
    """Sends part r of the axis `cut` to rank r, and joins what arrives along the axis `joined`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks, cut: int, joined: int) -> Tensor:
        ctx.reverse = ranks, joined, cut
        sent = torch.stack(tensor.tensor_split(ranks.size, cut)).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ranks.group)
        del sent
        return torch.cat(received.unbind(), joined)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _trade(gradient, *ctx.reverse), None, None, None


_trade: Any = _Trade.apply
