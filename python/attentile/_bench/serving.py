"""A server's step in the benchmark: packed queries of mixed lengths over a paged cache."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import attention_with_cache
from attentile._bench.calls import PACKAGES, built_once, imported, replayed
from attentile._bench.case import OURS, Case, Contender, Reference, words

_FP8 = torch.float8_e4m3fn
_FP8_SCALE = 0.02  # normal numbers then use much of the type's range
_CHECKED_QUERIES = 64  # of a prompt


class Step(NamedTuple):
    """The inputs. The pools are `[pages, page_size, Hkv, D]` in memory, as engines keep them."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    table: Tensor
    offsets: Tensor
    scales: Tensor


@dataclass(frozen=True)
class StepCase(Case):
    """The new keys are already in the cache, whose pages are in random order.

    attentile's other modes are "batch-invariant"; "no-bound", which is not told the most queries
    that a sequence has; and "parts", a separate call for each length of queries. "read" only sums
    the cache's bytes, and "unquantised" is attentile on a cache in the type of the queries. On a
    GPU each call is the replay of a graph.
    """

    name: str
    sequences: Sequence[tuple[int, int]]  # the queries and the keys of each
    page_size: int
    peers: Sequence[str]
    fp8: bool = False
    heads: int = 32
    key_heads: int = 8
    features: int = 128
    latent: int | None = None  # the values are this many of the keys' features
    groups: Sequence[str] = ("all",)

    @property
    def label(self) -> str:
        features = f"D{self.features}" + (f"/{self.latent}" if self.latent else "")
        sizes = f"H{self.heads}/{self.key_heads} {features} pages of {self.page_size}"
        return words(self.name, self.type_name, sizes, self.fp8 and "FP8")

    @property
    def operations(self) -> float:
        scores = sum(queries * (keys - (queries - 1) / 2) for queries, keys in self.sequences)
        return 2 * self.heads * scores * (self.features + (self.latent or self.features))

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        queries, keys = zip(*self.sequences, strict=True)
        counts = torch.tensor([math.ceil(each / self.page_size) for each in keys])
        used = torch.arange(int(counts.max())) < counts[:, None]
        table = torch.zeros(used.shape, dtype=torch.int32)
        table[used] = torch.randperm(int(counts.sum()), dtype=torch.int32)

        def pool() -> Tensor:
            shape = (int(counts.sum()), self.page_size, self.key_heads, self.features)
            drawn = self.normal(device, *shape).transpose(1, 2)
            return drawn.div_(_FP8_SCALE).to(_FP8) if self.fp8 else drawn

        k = pool()
        integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        return Step(
            self.normal(device, sum(queries), self.heads, self.features),
            k,
            k[..., : self.latent] if self.latent else pool(),
            integers(keys),
            table.to(device),
            integers(list(accumulate(queries, initial=0))),
            torch.full((self.key_heads,), _FP8_SCALE if self.fp8 else 1.0, device=device),
        )

    @property
    def _longest(self) -> int:
        return max(queries for queries, _ in self.sequences)

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        whole = functools.partial(self._whole, max_seqlen_q=self._longest)
        modes: dict[str, Callable[..., Any]] = {
            "batch-invariant": functools.partial(whole, batch_invariant=True),
            "no-bound": self._whole,
            "parts": self._parts,
        }
        yield Contender(OURS, replayed(whole))
        for name in self.peers:
            if name in modes:
                yield Contender(name, replayed(modes[name]), mode=True)
            elif name == "read":
                yield Contender(name, replayed(self._read), computes=False)
            elif name == "unquantised":
                unquantised = functools.partial(self._unquantised, whole)
                yield Contender(name, built_once(unquantised), computes=False)
            elif peer := imported(PACKAGES[name], "flash_attn_with_kvcache"):
                yield Contender(name, built_once(functools.partial(self._flash_attn_3, peer)))

    def _whole(self, *inputs: Tensor, **options: Any) -> Any:
        q, k, v, lengths, table, offsets, scales = inputs
        if k.dtype == _FP8:
            options |= {"k_scale": scales, "v_scale": scales}
        return attention_with_cache(
            q, k, v, lengths, page_table=table, cu_seqlens_q=offsets, **options
        )

    def _parts(self, *inputs: Tensor) -> Tensor:
        q, k, v, lengths, table, _, scales = inputs
        options: dict[str, Any] = {"k_scale": scales, "v_scale": scales} if self.fp8 else {}
        outs, item, token = [], 0, 0
        for queries, run in groupby(queries for queries, _ in self.sequences):
            count = len(list(run))
            items = slice(item, item + count)
            rows = q[token : token + count * queries].unflatten(0, (count, queries)).transpose(1, 2)
            out = attention_with_cache(
                rows, k, v, lengths[items], page_table=table[items], **options
            )
            outs.append(out.transpose(1, 2).flatten(0, 1))
            item, token = item + count, token + count * queries
        return torch.cat(outs)

    def _read(self, *inputs: Tensor) -> Tensor:
        # As float32, which PyTorch sums as fast as memory delivers it.
        pools = inputs[1:2] if self.latent else inputs[1:3]
        return torch.stack([x.transpose(1, 2).view(torch.float32).sum() for x in pools])

    def _unquantised(self, call: Callable[..., Any], *inputs: Tensor) -> Callable[..., Any]:
        step = Step(*inputs)
        k, v = (pool.to(self.dtype).mul_(_FP8_SCALE) for pool in (step.k, step.v))
        step = step._replace(k=k, v=k[..., : self.latent] if self.latent else v)
        replay = replayed(call)
        return lambda *_: replay(*step)

    def _flash_attn_3(self, peer: Callable[..., Any], *inputs: Tensor) -> Callable[..., Any]:
        """Its FP8 kernel needs the queries in FP8 too. Converting them is not timed."""
        q, k, v, lengths, table, offsets, scales = inputs
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        options: dict[str, Any] = {"cache_seqlens": lengths, "page_table": table, "causal": True}
        options |= {"cu_seqlens_q": offsets, "max_seqlen_q": self._longest}
        if self.fp8:
            q, descales = (q / _FP8_SCALE).to(_FP8), scales.expand(len(lengths), -1)
            options |= {f"{name}_descale": descales for name in "qkv"}
        if self.latent:
            q, k, options["qv"] = (
                q[..., self.latent :],
                k[..., self.latent :],
                q[..., : self.latent],
            )
        return replayed(lambda *_: peer(q, k, v, **options))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """Covers the last key head of every sequence, with queries from all of a prompt."""
        step, rows, expected, start = Step(*inputs), [], [], 0
        heads = slice(self.heads - self.heads // self.key_heads, None)
        for pages, (queries, keys) in zip(step.table, self.sequences, strict=True):
            k, v = (_last_head(pool, pages, keys) * step.scales[-1] for pool in (step.k, step.v))
            stride = math.ceil(queries / _CHECKED_QUERIES)
            chosen = torch.arange((queries - 1) % stride, queries, stride, device=k.device)
            scores = step.q[start + chosen, heads].double() @ k.T / math.sqrt(self.features)
            future = torch.arange(keys, device=k.device) > chosen[:, None, None] + keys - queries
            expected.append(scores.masked_fill(future, -math.inf).softmax(-1) @ v)
            rows.append(start + chosen)
            start += queries
        return lambda results: [(results[0][torch.cat(rows), heads], torch.cat(expected))]


def _last_head(pool: Tensor, pages: Tensor, tokens: int) -> Tensor:
    pages = pages[: math.ceil(tokens / pool.shape[2])]
    return pool.view(torch.uint8)[pages, -1].view(pool.dtype).flatten(0, 1)[:tokens].double()
