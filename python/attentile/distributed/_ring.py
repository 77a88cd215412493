"""Ring attention: queries stay where they are, and keys and values go round the ranks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from attentile._arguments import outside_graphs
from attentile._attention.arguments import Inputs, Options
from attentile._attention.merge import merge_attention
from attentile._attention.operations import DENSE, DENSE_BACKWARD, row_stats_of
from attentile._errors import ArgumentError, UnsupportedError
from attentile._explain import current_report
from attentile._layout import dense_like, wide_type
from attentile._storage import check_storage
from attentile.distributed._order import Order, Run, runs_of, runs_per_rank
from attentile.distributed._ranks import Ranks, agree
from attentile.distributed._softmax import checked_locally

_NAME = "ring_attention"
# Keys and their gradients are under way at the same time, between the same ranks.
_KEYS_TAG, _GRADIENTS_TAG = 0, 2


@outside_graphs
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    order: Order = "contiguous",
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

    Args:
        group: a process group; by default, the world.
        order: how the tokens were shared out; see `shard`. "zigzag" balances causal work.
        key_ranges: for this rank's queries, as positions in the whole sequence.
        alibi_slopes: the same on every rank. Each gets the gradient that its own queries cause.
        sinks: likewise.
        compare_ranks: whether to check first that all ranks make the same call.
    """
    given = {name: value for name, value in locals().items() if name != "group"}
    ranks = Ranks.of(_NAME, group)
    inputs, options = agree(_NAME, ranks, given, lambda: _checked(given), compare_ranks)
    if current_report() is not None:
        return DENSE(inputs, options)[0]  # type: ignore[no-any-return]
    ring = _Ring(ranks, order, options._replace(return_lse=True))
    out: Tensor = _apply(ring, *inputs)
    return out


def _checked(given: dict[str, Any]) -> tuple[Inputs, Options]:
    inputs, options = checked_locally(_NAME, given)
    runs = runs_per_rank(_NAME, given["order"])
    for name, tensor in (("q", inputs.q), ("k", inputs.k)):
        if tensor.shape[-2] % runs:
            raise ArgumentError(
                f"{_NAME}: {name} has {tensor.shape[-2]} tokens; zigzag order needs an even number"
            )
    return inputs, options


class _Block(NamedTuple):
    """One run of this rank's queries against one run of the keys that it holds for now."""

    queries: Run
    keys: Run
    inputs: Inputs
    options: Options


class _Transfer:
    """Sends tensors to the next rank, and receives their likes from the one before."""

    def __init__(self, ranks: Ranks, tensors: Sequence[Tensor], tag: int) -> None:
        self._sent = [each.contiguous() for each in tensors]
        self._received = [torch.empty_like(each) for each in self._sent]
        operations = [
            dist.P2POp(action, each, None, ranks.group, tag + index, peer % ranks.size)
            for action, peer, buffers in (
                (dist.isend, ranks.own + 1, self._sent),
                (dist.irecv, ranks.own - 1, self._received),
            )
            for index, each in enumerate(buffers)
            if each.numel() > 0
        ]
        self._requests = []
        if operations:
            with torch.cuda.device_of(self._sent[0]):  # NCCL batches them on the current device
                self._requests = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        received, self._sent, self._received, self._requests = self._received, [], [], []
        return received


class _Ring(NamedTuple):
    ranks: Ranks
    order: Order
    options: Options

    def steps(self, inputs: Inputs) -> Iterator[Iterator[_Block]]:
        """The blocks of each rank's keys in turn. The next keys travel while the caller works."""
        for step in range(self.ranks.size):
            last = step == self.ranks.size - 1
            transfer = None if last else _Transfer(self.ranks, (inputs.k, inputs.v), _KEYS_TAG)
            yield self._blocks(inputs, (self.ranks.own - step) % self.ranks.size)
            if transfer is not None:
                k, v = transfer.wait()
                inputs = inputs._replace(k=k, v=v)

    def _blocks(self, inputs: Inputs, owner: int) -> Iterator[_Block]:
        ranks, q, k, v, ranges = self.ranks, inputs.q, inputs.k, inputs.v, inputs.key_ranges
        last_aligned = ranks.size * (k.shape[-2] - q.shape[-2])
        key_runs = runs_of(owner, ranks.size, k.shape[-2], self.order)
        for index, queries in enumerate(runs_of(ranks.own, ranks.size, q.shape[-2], self.order)):
            for keys in key_runs:
                offset = queries.position + last_aligned - keys.position
                # This block always runs, so that every query has a result, and it takes the sinks.
                diagonal = owner == ranks.own and keys is key_runs[index]
                if not diagonal and self._hides(offset, queries.length, keys.length):
                    continue
                block = inputs._replace(
                    q=queries.of(q),
                    k=keys.of(k),
                    v=keys.of(v),
                    sinks=inputs.sinks if diagonal else None,
                    key_ranges=None if ranges is None else _relative(queries.of(ranges), keys),
                )
                yield _Block(queries, keys, block, self.options._replace(query_offset=offset))

    def _hides(self, offset: int, queries: int, keys: int) -> bool:
        """Whether the band misses a whole block, in which query i sits at key `i + offset`."""
        left, right = self.options.window_left, self.options.window_right
        last_position = offset + queries - 1
        return (
            (self.options.causal and last_position < 0)
            or (right is not None and last_position + right < 0)
            or (left is not None and offset - left >= keys)
        )


def _relative(ranges: Tensor, keys: Run) -> Tensor:
    return ranges.clamp(keys.position, keys.position + keys.length) - keys.position


def _forward(ring: _Ring, inputs: Inputs) -> tuple[Tensor, Tensor]:
    totals: dict[Run, tuple[Tensor, Tensor]] = {}
    for blocks in ring.steps(inputs):
        for block in blocks:
            out, lse = DENSE.run(block.inputs, block.options)[:2]
            if block.queries in totals:
                out_so_far, lse_so_far = totals[block.queries]
                totals[block.queries] = merge_attention([out_so_far, out], [lse_so_far, lse])
            else:
                totals[block.queries] = out.to(lse.dtype), lse
    out, lse = (spec.empty(inputs.q) for spec in DENSE.layouts(inputs, ring.options)[:2])
    for queries, total in totals.items():
        queries.of(out).copy_(total[0])
        queries.of(lse, -1).copy_(total[1])
    return out, lse


def _backward(
    ring: _Ring, inputs: Inputs, wanted: Sequence[bool], out: Tensor, lse: Tensor, grad_out: Tensor
) -> list[Tensor | None]:
    """The gradient of each input that is wanted."""
    # Given the statistics of whole rows, a block's backward pass yields its share of each gradient.
    row_stats = row_stats_of(lse)
    sums = {
        name: dense_like(tensor)._replace(dtype=wide_type(out.dtype)).empty(tensor).zero_()
        for name, tensor, needed in zip(Inputs._fields, inputs, wanted, strict=True)
        if needed and tensor is not None
    }
    travelling = [name for name in ("k", "v") if name in sums]
    transfer = None
    for blocks in ring.steps(inputs):
        for block in blocks:
            rows = [block.queries.of(each) for each in (out, row_stats, grad_out)]
            _add_block_gradients(sums, block, rows)
        if ring.ranks.size == 1:
            break
        # The keys' gradients follow one step behind the keys, and end with their owner.
        if transfer is not None:
            for name, earlier in zip(travelling, transfer.wait(), strict=True):
                sums[name] += earlier
        transfer = _Transfer(ring.ranks, [sums[name] for name in travelling], _GRADIENTS_TAG)
        sums |= {name: torch.zeros_like(sums[name]) for name in travelling}
    if transfer is not None:
        sums.update(zip(travelling, transfer.wait(), strict=True))
    return [
        dense_like(tensor).empty(tensor).copy_(sums[name])
        if tensor is not None and name in sums
        else None
        for name, tensor in zip(Inputs._fields, inputs, strict=True)
    ]


def _add_block_gradients(sums: dict[str, Tensor], block: _Block, rows: Sequence[Tensor]) -> None:
    names = Inputs._fields
    wanted = [name in sums and getattr(block.inputs, name) is not None for name in names]
    options = (*block.options._replace(return_lse=False), True)  # its rows are partial
    gradients = DENSE_BACKWARD.gradients((*block.inputs, *rows, None, None), options, wanted)
    runs = {"q": block.queries, "k": block.keys, "v": block.keys}
    for name, gradient in zip(names, gradients, strict=True):
        if gradient is not None:
            (runs[name].of(sums[name]) if name in runs else sums[name]).add_(gradient)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, *inputs: Any) -> Tensor:
        out, lse = _forward(ring, Inputs(*inputs))
        ctx.save_for_backward(*inputs, out, lse)
        ctx.ring = ring
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{_NAME}: second derivatives are not supported")
        *inputs, out, lse = ctx.saved_tensors
        names = (*Inputs._fields, "out", "the gradient of out")
        check_storage(f"{_NAME} backward", names, (*inputs, out, grad_out))
        found = _backward(ctx.ring, Inputs(*inputs), ctx.needs_input_grad[1:], out, lse, grad_out)
        return None, *found


_apply: Any = _RingAttention.apply
