"""The benchmark's cases of the score products, with their peers and their references."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attentile import attention_scores, batched_matmul, triangular_matmul
from attentile._bench.case import OURS, Case, Contender, HeadsCase, Reference
from attentile._bench.samples import first_and_last, on_samples


class _ScoresProduct(HeadsCase):
    share: ClassVar[float] = 0.5  # of the score matrix that counts

    @property
    def operations(self) -> float:
        return 2 * self.share * self.batch * self.heads * self.length**2 * self.features

    def _packed(self, device: torch.device) -> Sequence[Tensor]:
        """q, k and v as views of one [B, T, 3, H, D] buffer."""
        packed = self.normal(device, self.batch, self.length, 3, self.heads, self.features)
        return packed.transpose(1, 3).unbind(2)


class TriangularScores(_ScoresProduct):
    """The peer `matmul` is handed copies that were permuted beforehand."""

    name = "triangular scores"
    fills_result = False

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        q, k, _ = self._packed(device)
        return [q, k, q.contiguous(), k.contiguous()]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        scale = self.features**-0.5

        def scaled(q: Tensor, k: Tensor) -> Tensor:
            flat = q.flatten(0, 1), k.flatten(0, 1).mT
            return torch.baddbmm(q.new_empty(()), *flat, beta=0, alpha=scale)

        yield Contender(OURS, lambda q, k, *_: attention_scores(q, k, causal=True, fill=None))
        yield Contender("permute-matmul", lambda q, k, *_: scaled(q.contiguous(), k.contiguous()))
        yield Contender("matmul", lambda *inputs: scaled(*inputs[2:]))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        q, k = (first_and_last(each).double() for each in inputs[:2])
        expected = (q @ k.mT).tril() / self.features**0.5
        return lambda results: [(first_and_last(results[0]).tril(), expected)]


class TriangularProduct(_ScoresProduct):
    """p is zero above the diagonal, as the peers need. `matmul` is handed a permuted copy of v."""

    name = "triangular matmul"

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        p = self.normal(device, self.batch, self.heads, self.length, self.length).tril_()
        v = self._packed(device)[2]
        return [p, v, v.contiguous()]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, lambda p, v, _: triangular_matmul(p, v))
        yield Contender("permute-matmul", lambda p, v, _: p @ v)
        yield Contender("matmul", lambda p, _, v: p @ v)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        return on_samples(torch.matmul, first_and_last, inputs[:2])


def _relu_scores(q: Tensor, k: Tensor) -> Tensor:
    return q.relu() @ k.relu().mT


class ReluScores(_ScoresProduct):
    name = "ReLU scores"
    share = 1.0

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        shape = self.batch, self.heads, self.length, self.features
        return [self.normal(device, *shape) for _ in range(2)]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, functools.partial(attention_scores, scale=1.0, feature_map="relu"))
        yield Contender("as-written", _relu_scores)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        return on_samples(_relu_scores, first_and_last, inputs)


@dataclass(frozen=True)
class BatchedProduct(Case):
    x: tuple[int, ...]
    y: tuple[int, ...]
    contracting: tuple[int, int]
    batching: tuple[tuple[int, ...], tuple[int, ...]]
    groups = ("batched matmul",)

    @property
    def label(self) -> str:
        return f"batched {self.type_name} {list(self.x)} x {list(self.y)} over {self.contracting}"

    @property
    def operations(self) -> float:
        x, y = self._permuted(*(torch.empty(shape, device="meta") for shape in (self.x, self.y)))
        matrices = math.prod(map(max, x.shape[:-2], y.shape[:-2]))
        return 2.0 * matrices * math.prod(x.shape[-2:]) * y.shape[-1]

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        return [self.normal(device, *self.x), self.normal(device, *self.y)]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        ours = functools.partial(
            batched_matmul, contracting_dims=self.contracting, batching_dims=self.batching
        )
        yield Contender(OURS, ours)
        yield Contender("permute-matmul", lambda x, y: torch.matmul(*self._permuted(x, y)))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        return on_samples(torch.matmul, first_and_last, self._permuted(*inputs))

    def _permuted(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        front = range(len(self.batching[0]))
        return (
            x.movedim((*self.batching[0], self.contracting[0]), (*front, -1)),
            y.movedim((*self.batching[1], self.contracting[1]), (*front, -2)),
        )
