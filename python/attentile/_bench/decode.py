"""One step of decoding in the benchmark: its case, its contenders and its float64 reference."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile import attention, attention_with_cache, scaled_dot_product_attention
from attentile._bench.calls import BACKENDS, replayed
from attentile._bench.case import OURS, Case, Contender, Reference, words

_HEADS, _KEY_HEADS, _FEATURES = 32, 8, 128
_PAGE_SIZE = 16


@dataclass(frozen=True)
class DecodeCase(Case):
    """One query for each sequence. attentile's default mode is a call over a contiguous cache.

    Its other modes are "paged", with pages of 16 in random order, "attention" and "sdpa". The peer
    "read" only sums as many bytes as the keys and values have, so the ratio to it is the share of
    the measured bandwidth. On a GPU each call is the replay of a graph, unless `calls` is given.
    """

    lengths: tuple[int, ...]
    peers: Sequence[str]
    token_major: bool = False  # [B, S, H, D] in memory
    calls: int | None = None  # times this many eager calls in a row, to show what the host spends
    groups: Sequence[str] = ("all",)

    @property
    def label(self) -> str:
        sizes = " + ".join(f"{count}x{length}" for length, count in Counter(self.lengths).items())
        return words(
            f"{self.type_name} {sizes} H{_HEADS}/{_KEY_HEADS} D{_FEATURES}",
            self.token_major and "token-major",
            self.calls and f"{self.calls} eager calls",
        )

    @property
    def operations(self) -> float:
        return 4 * _HEADS * sum(self.lengths) * _FEATURES * (self.calls or 1)

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        """The inputs are q, the lengths, the two caches, the page table and the two pools."""
        batch, capacity = len(self.lengths), max(self.lengths)
        counts = [math.ceil(length / _PAGE_SIZE) for length in self.lengths]
        table = torch.full((batch, max(counts)), -1, dtype=torch.int32, device=device)
        for item, pages in enumerate(torch.randperm(sum(counts)).split(counts)):
            table[item, : len(pages)] = pages

        def empty(outer: int, tokens: int) -> Tensor:
            inner = (tokens, _KEY_HEADS) if self.token_major else (_KEY_HEADS, tokens)
            tensor = torch.empty(outer, *inner, _FEATURES, dtype=self.dtype, device=device)
            return tensor.transpose(1, 2) if self.token_major else tensor

        def contiguous_cache() -> Tensor:
            """Short sequences before a long one lie closer than the capacity, to save memory."""
            spacing = max(self.lengths[:-1], default=capacity)
            if spacing == capacity:
                return empty(batch, capacity)
            tokens = empty(1, spacing * (batch - 1) + capacity)
            return tokens[0].unfold(1, capacity, spacing).permute(1, 0, 3, 2)

        caches = [contiguous_cache() for _ in "kv"]
        pools = [empty(sum(counts), _PAGE_SIZE).normal_() for _ in "kv"]
        for cache, pool in zip(caches, pools, strict=True):
            for item, length in enumerate(self.lengths):
                tokens = pool[table[item, : counts[item]]].transpose(0, 1).flatten(1, 2)
                cache[item, :, :length] = tokens[:, :length]
        q = self.normal(device, batch, _HEADS, 1, _FEATURES)
        return [q, table.new_tensor(self.lengths), *caches, table, *pools]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        for name in (OURS, *self.peers):
            function = _repeated(_STEPS[name], self.calls) if self.calls else replayed(_STEPS[name])
            setting = BACKENDS.get(name, contextlib.nullcontext)
            mode = name in ("paged", "attention", "sdpa")
            yield Contender(name, function, setting, mode, computes=name != "read")

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """Covers the last key head of every sequence."""
        q, _, k, v = inputs[:4]
        heads = slice(_HEADS - _HEADS // _KEY_HEADS, None)
        rows = []
        for item, length in enumerate(self.lengths):
            scores = q[item, heads].double() @ k[item, -1, :length].double().T
            rows.append((scores / math.sqrt(_FEATURES)).softmax(-1) @ v[item, -1, :length].double())
        return lambda results: [(results[0][:, heads], torch.stack(rows))]


def _pytorch(q: Tensor, _: Tensor, k: Tensor, v: Tensor, *__: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def _read(*inputs: Tensor) -> Tensor:
    # As float32, which PyTorch sums as fast as memory delivers it.
    k, v = (pool.as_strided((pool.numel(),), (1,)).view(torch.float32) for pool in inputs[-2:])
    return k.sum() + v.sum()


_STEPS: dict[str, Callable[..., Any]] = {
    OURS: lambda q, lengths, k, v, *_: attention_with_cache(q, k, v, lengths),
    "paged": lambda q, lengths, _k, _v, table, k, v: attention_with_cache(
        q, k, v, lengths, page_table=table
    ),
    "attention": lambda q, _lengths, k, v, *_: attention(q, k, v),
    "sdpa": lambda q, _lengths, k, v, *_: scaled_dot_product_attention(q, k, v, enable_gqa=True),
    "pytorch": _pytorch,
    "cudnn": _pytorch,
    "read": _read,
}


def _repeated(step: Callable[..., Tensor], calls: int) -> Callable[..., Tensor]:
    def run(*inputs: Tensor) -> Tensor:
        for _ in range(calls - 1):
            step(*inputs)
        return step(*inputs)

    return run
