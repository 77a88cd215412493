"""Linear attention over several ranks, which exchange nothing but states."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from attentile._arguments import (
    HEADS_OF_TOKENS,
    check_axes,
    check_tensors,
    outside_graphs,
    refuse_tangents,
)
from attentile._errors import UnsupportedError
from attentile._explain import explain
from attentile._linear import function
from attentile._linear.function import LinearState
from attentile.distributed._ranks import Ranks, agree

_NAME = "distributed.linear_attention"


@outside_graphs
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    causal: bool = False,
    feature_map: Literal["relu", "elu+1"] | None = None,
    normalize: bool = False,
    eps: float = 1e-6,
    scale: float = 1.0,
    log_decay: Tensor | None = None,
    key_lengths: Tensor | None = None,
    initial_state: tuple[Tensor, Tensor] | None = None,
    return_state: bool = False,
    compare_ranks: bool = True,
) -> Any:
    """`attentile.linear_attention` over all the ranks' tokens, which are in contiguous order.

    Args:
        group: a process group; by default, the world.
        log_decay: for this rank's keys.
        key_lengths: in the whole sequence.
        initial_state: before the whole sequence, and the same on every rank. Each gets the
            gradient that its own results cause.
        return_state: also return the state after the whole sequence, on every rank.
        compare_ranks: whether to check first that all ranks make the same call.
    """
    given = {name: value for name, value in locals().items() if name != "group"}
    ranks = Ranks.of(_NAME, group)
    options: dict[str, Any] = {
        name: given[name]
        for name in ("causal", "feature_map", "normalize", "eps", "scale", "log_decay")
    }

    def own_state() -> tuple[Tensor | None, list[Tensor]]:
        check_tensors(_NAME, ("q", "k", "v", "key_lengths"), (q, k, v, key_lengths), required=3)
        check_axes(_NAME, HEADS_OF_TOKENS, q=q, k=k, v=v)
        whole = {"key_lengths": key_lengths, "initial_state": initial_state}
        with torch.no_grad():
            explain(function.linear_attention, q, k, v, **options, **whole)  # only to validate
        refuse_tangents(_NAME, (q, k, v, log_decay, *(initial_state or ())))
        keys = k.shape[-2]
        lengths = None if key_lengths is None else (key_lengths - ranks.own * keys).clamp(0, keys)
        return lengths, _summarise(q, k, v, feature_map, log_decay, lengths)

    lengths, summary = agree(_NAME, ranks, given, own_state, compare_ranks)
    summaries = _gather(ranks, summary)
    seen = _state_after(summaries, ranks.own if causal else ranks.size, initial_state)
    if causal:
        options["key_lengths"] = lengths
    else:
        k, v = k[..., :0, :].detach(), v[..., :0, :].detach()
    out = function.linear_attention(q, k, v, initial_state=seen, **options)
    return (out, _state_after(summaries, ranks.size, initial_state)) if return_state else out


def _summarise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    feature_map: Any,
    log_decay: Tensor | None,
    lengths: Tensor | None,
) -> list[Tensor]:
    """The state that these keys leave if they start from zero, and the log of their whole decay."""
    heads, keys = k.shape[-3:-1]
    # Only a causal call takes a decay, and it needs queries. They also bring q's batch axes.
    queries = q.detach()[..., :heads, : 0 if log_decay is None else keys, :]
    _, (kv, k_sum) = function.linear_attention(
        queries,
        k,
        v,
        causal=log_decay is not None,
        feature_map=feature_map,
        log_decay=log_decay,
        key_lengths=lengths,
        return_state=True,
    )
    if log_decay is None:
        return [kv, k_sum]
    log_decay = log_decay.to(kv.dtype).expand(*kv.shape[:-2], keys)
    if lengths is not None:
        unused = torch.arange(keys, device=k.device) >= lengths[..., None, None]
        log_decay = log_decay.masked_fill(unused, 0)
    resets = (log_decay == -torch.inf).any(-1)  # a NaN beside a reset would hide it from the sum
    return [kv, k_sum, log_decay.sum(-1).masked_fill(resets, -torch.inf)]


def _gather(ranks: Ranks, tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor of every rank, along a new first axis. They travel as one message."""
    message = torch.cat([each.flatten() for each in tensors])
    gathered = _Gather.apply(message, ranks)  # type: ignore[no-untyped-call]
    parts = gathered.split([each.numel() for each in tensors], dim=1)
    return [part.view(ranks.size, *each.shape) for part, each in zip(parts, tensors, strict=True)]


def _state_after(
    summaries: list[Tensor], ranks: int, initial: tuple[Tensor, Tensor] | None
) -> LinearState:
    """The state after the keys of the first `ranks` ranks."""
    state = []
    for index, parts in enumerate(summaries[:2]):
        # Zeros that depend on the parts, so that the first rank also joins in their backward pass.
        total = parts[:0].sum(0)
        if initial is not None:
            total = total + initial[index]
        for rank in range(ranks):
            if len(summaries) > 2:
                total = _faded(total, summaries[2][rank])
            total = total + parts[rank]
        state.append(total)
    return LinearState(*state)


def _faded(state: Tensor, log_decay: Tensor) -> Tensor:
    """A reset leaves nothing of a state or of its gradient, whatever they hold."""
    log_decay = log_decay.view(*log_decay.shape, *[1] * (state.dim() - log_decay.dim()))
    resets = log_decay == -torch.inf
    return state.masked_fill(resets, 0) * log_decay.masked_fill(resets, 0).exp()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.gather(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{_NAME}: second derivatives are not supported")
        # A reduce-scatter, spelt so that every back end has it and sums in one order.
        received = torch.empty_like(gradient, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, gradient.contiguous(), group=ctx.ranks.group)
        return received.sum(0), None
