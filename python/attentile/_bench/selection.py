"""The benchmark's cases of selecting keys."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attentile import sparse
from attentile._bench.case import OURS, Case, Contender, Reference, words
from attentile._bench.floor import FLOOR

_PRODUCTS = 1 << 28  # PyTorch holds about this many at a time
_CHECKED_QUERIES = 2


@dataclass(frozen=True)
class SelectCase(Case):
    """With one to four queries this is decoding, and its floor is one reading of the keys."""

    batch: int
    heads: int
    queries: int
    keys: int
    features: int = 128
    top_k: int = 2048
    causal: bool = False
    weighed = True

    @property
    def label(self) -> str:
        return words(
            f"{self.type_name} B{self.batch} H{self.heads} L{self.queries} S{self.keys}",
            f"D{self.features} top {self.top_k}",
            self.causal and "causal",
        )

    @property
    def groups(self) -> Sequence[str]:
        return ("decoding" if self.queries <= 4 else "prefill",)

    @property
    def operations(self) -> float:
        hidden = self.queries * (self.queries - 1) // 2 if self.causal else 0
        return 2 * self.batch * self.heads * self.features * (self.queries * self.keys - hidden)

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        rows = self.batch, self.heads, self.queries
        shapes = (*rows, self.features), (self.batch, self.keys, self.features), rows
        return [self.normal(device, *shape) for shape in shapes]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, partial(sparse.select, top_k=self.top_k, causal=self.causal))
        yield Contender("scores-and-topk", self._unfused)
        if self.queries <= 4:
            yield Contender(FLOOR, lambda q, k, weights: k.sum(), computes=False)

    def _scores(self, q: Tensor, k: Tensor, weights: Tensor, rows: slice) -> Tensor:
        first, end, _ = rows.indices(self.queries)
        seen = self.keys - self.queries + end if self.causal else self.keys
        products = q[:, :, rows].transpose(1, 2).flatten(1, 2) @ k[:, :seen].mT
        products = products.unflatten(1, (-1, self.heads)).relu_()
        scores: Tensor = (weights[:, :, rows].mT[:, :, None] @ products)[:, :, 0]
        if self.causal:
            later = torch.ones(end - first, end - first, dtype=torch.bool, device=q.device).triu(1)
            scores[..., first - end :].masked_fill_(later, -math.inf)
        return scores

    def _unfused(self, *inputs: Tensor) -> Tensor:
        """It leaves the lists unsorted, and does not mark the void entries."""
        step = max(_PRODUCTS // (self.batch * self.heads * self.keys), 1)
        lists = inputs[0].new_zeros(self.batch, self.queries, self.top_k, dtype=torch.int64)
        for first in range(0, self.queries, step):
            rows = slice(first, first + step)
            scores = self._scores(inputs[0], inputs[1], inputs[2], rows)
            best = scores.topk(min(self.top_k, scores.shape[-1]), sorted=False).indices
            lists[:, rows, : best.shape[-1]] = best
        return lists

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """Compares the exact scores of the listed keys with the best, for the last few queries."""
        rows = slice(-_CHECKED_QUERIES, None)
        q, k, weights = (each[:1].double() for each in inputs)
        scores = self._scores(q, k, weights, rows)
        best = scores.topk(self.top_k).values

        def samples(results: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
            listed = scores.gather(-1, results[0][:1, rows].long())
            return [(listed.sort(descending=True).values, best)]

        return samples
