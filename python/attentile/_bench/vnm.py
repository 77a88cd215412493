"""The benchmark's cases of V:N:M products and of sparse scores, with their peers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT

from attentile._bench.calls import built_once, replayed
from attentile._bench.case import OURS, Case, Contender, Reference
from attentile.sparse import VNM, bmm, scores

_SAMPLED_ROWS = 64


def _sampled_rows(rows: int) -> slice:
    """Evenly spaced, at an odd step, and ending with the last."""
    step = rows // _SAMPLED_ROWS | 1
    return slice((rows - 1) % step, rows, step)


# The left operand is a weight. Each of these packs it, untimed, and gives its product.


def _cusparselt(a: Tensor, _: Tensor) -> Callable[..., Any]:
    packed = SparseSemiStructuredTensorCUSPARSELT.from_dense(a)
    return lambda _, b: torch.mm(packed, b)


def _tuned_cusparselt(a: Tensor, b: Tensor) -> Callable[..., Any]:
    """With the fastest algorithm and split of the sum, which only private functions offer."""
    packed: Any = SparseSemiStructuredTensorCUSPARSELT.from_dense(a).packed
    search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
    algorithm, parts, mode, _ = search(packed, b, None, None, None, False)
    choice = {"alg_id": algorithm, "split_k": parts, "split_k_mode": mode}
    return lambda _, b: torch._cslt_sparse_mm(packed, b, **choice)


@dataclass(frozen=True)
class VnmCase(Case):
    """A pruned matrix times a dense, row-major one. Every contender gets the pruned values."""

    rows: int
    depth: int
    columns: int
    m: int = 4
    v: int = 128

    @property
    def label(self) -> str:
        form = "2:4" if self.m == 4 else f"{self.v}:2:{self.m}"
        return f"{form} x dense {self.rows}x{self.depth}x{self.columns}"

    @property
    def groups(self) -> Sequence[str]:
        return ("2:4" if self.m == 4 else "V:N:M",)

    @property
    def operations(self) -> float:
        """Those of the dense product."""
        return 2.0 * self.rows * self.depth * self.columns

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        a = self._pack(self.normal(device, self.rows, self.depth))
        return [a.to_dense(), self.normal(device, self.depth, self.columns)]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, replayed(built_once(self._ours)))
        yield Contender("dense", replayed(torch.matmul))
        if self.m == 4 and torch.backends.cusparselt.is_available():
            yield Contender("cusparselt", replayed(built_once(_cusparselt)))
            yield Contender("cusparselt-tuned", replayed(built_once(_tuned_cusparselt)))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        rows = _sampled_rows(self.rows)
        expected = inputs[0][rows].double() @ inputs[1].double()
        return lambda results: [(results[0][rows], expected)]

    def _pack(self, a: Tensor) -> VNM:
        return VNM.from_dense(a, self.v, 2, self.m)

    def _ours(self, a: Tensor, _: Tensor) -> Callable[..., Any]:
        packed = self._pack(a)
        return lambda _, b: bmm(packed, b)


def _compute_then_sparsify(threshold: float, q: Tensor, k: Tensor) -> Any:
    """One item at a time, since the items of PyTorch's batched CSR must have equal counts."""
    return [each.to_sparse_csr() for each in torch.threshold_(q @ k.mT, threshold, 0)]


@dataclass(frozen=True)
class ScoresCase(Case):
    """The scores above the threshold that keeps about `share` of them."""

    batch: int
    length: int
    features: int
    share: float
    groups: Sequence[str] = ("sparse scores",)
    weighed = True

    @property
    def label(self) -> str:
        return f"scores keeping {self.share:.0%} B{self.batch} N{self.length} D{self.features}"

    @property
    def threshold(self) -> float:
        return NormalDist(0, math.sqrt(self.features)).inv_cdf(1 - self.share)

    @property
    def operations(self) -> float:
        return 2.0 * self.batch * self.length**2 * self.features

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        return [self.normal(device, self.batch, self.length, self.features) for _ in "qk"]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, functools.partial(scores, threshold=self.threshold))
        peer = functools.partial(_compute_then_sparsify, self.threshold)
        yield Contender("compute-then-sparsify", peer)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """Rows of the last item. A score within rounding of the threshold may go either way."""
        (q, k), rows = inputs, _sampled_rows(self.length)
        exact = q[-1, rows].double() @ k[-1].double().mT
        close = (exact - self.threshold).abs() < torch.finfo(self.dtype).eps * abs(self.threshold)

        def compare(results: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
            items = results[0] if isinstance(results[0], list) else results[0].to_torch()
            found = items[-1].to_dense()[rows]
            yield found, exact * torch.where(close, found != 0, exact > self.threshold)

        return compare
