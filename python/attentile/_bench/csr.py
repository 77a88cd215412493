"""The benchmark's cases of CSR x CSR, with their peers and their reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile._bench.calls import built_once, imported
from attentile._bench.case import OURS, Case, Contender, Reference, words
from attentile.sparse import BatchedCSR, bmm

_SAMPLED_ROWS = 48
_MOST_DENSE_SIDE = 8192


def _to_scipy(matrix: BatchedCSR) -> list[Any]:
    csr_array = imported("scipy.sparse", "csr_array")
    return [
        csr_array(
            (x.values().numpy(), x.col_indices().numpy(), x.crow_indices().numpy()), shape=x.shape
        )
        for x in _to_torch(matrix)
    ]


def _to_torch(matrix: BatchedCSR) -> list[Tensor]:
    """With 32-bit indices, which the peers are fastest with."""
    return [
        torch.sparse_csr_tensor(
            x.crow_indices().int(),
            x.col_indices().int(),
            x.values(),
            x.shape,
            check_invariants=False,
        )
        for x in matrix.to_torch()
    ]


def _loop(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [left @ right for left, right in zip(a, b, strict=True)]


def _dense_row(result: Any, item: int, row: int) -> Tensor:
    """One row of any contender's result, in float64 on the CPU."""
    if isinstance(result, Tensor):
        return result[item, row].cpu().double()
    if isinstance(result, BatchedCSR):
        parts = result.row_offsets[item * result.shape[1] :], result.columns, result.values
    else:
        result = result[item]
        is_torch = isinstance(result, Tensor)
        parts = (
            (result.crow_indices(), result.col_indices(), result.values())
            if is_torch
            else (result.indptr, result.indices, result.data)
        )
    offsets, columns, values = map(torch.as_tensor, parts)
    entries = slice(int(offsets[row]), int(offsets[row + 1]))
    zeros = torch.zeros(result.shape[-1], dtype=torch.float64)
    return zeros.index_add(0, columns[entries].cpu(), values[entries].cpu().double())


@dataclass(frozen=True)
class CsrCase(Case):
    """The product of two batches of square matrices. Each contender has its own format at hand.

    With `power_law`, the rows' lengths are in proportion to 1 / rank, up to nearly the whole row.
    """

    batch: int
    side: int
    density: float
    power_law: bool = False
    on_gpu: bool = True
    groups = ("CSR x CSR",)

    @property
    def label(self) -> str:
        sizes = f"B{self.batch} N{self.side} {100 * self.density:g}%"
        return words("CSR x CSR", sizes, self.power_law and "power law")

    @property
    def operations(self) -> float:
        return 2 * self.batch * self.side * (self.side * self.density) ** 2

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        matrices = (self._draw(device), self._draw(device))
        return [part for x in matrices for part in (x.row_offsets, x.columns, x.values)]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, self._in_format(lambda matrix: matrix, bmm))
        yield Contender("cusparse" if self.on_gpu else "pytorch", self._in_format(_to_torch, _loop))
        if self.on_gpu and self.side <= _MOST_DENSE_SIDE:
            yield Contender("dense", self._in_format(BatchedCSR.to_dense, torch.bmm))
        if not self.on_gpu and imported("scipy.sparse", "csr_array"):
            yield Contender("scipy", self._in_format(_to_scipy, _loop))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """Some rows of the first and the last item, their longest among them."""
        (a, b), side = self._matrices(inputs), self.side
        places, rows = [], []
        for item in (0, self.batch - 1):
            offsets = b.row_offsets[item * side : (item + 1) * side + 1].cpu()
            inner = torch.repeat_interleave(offsets.diff())
            entries = slice(int(offsets[0]), int(offsets[-1]))
            columns, values = b.columns[entries].cpu(), b.values[entries].cpu().double()
            longest = int(a.row_offsets.diff().view(-1, side)[item].argmax())
            for row in (longest, *range(0, side, max(side // _SAMPLED_ROWS, 1))):
                terms = _dense_row(a, item, row)[inner] * values
                rows.append(terms.new_zeros(side).index_add(0, columns, terms))
                places.append((item, row))
        expected = torch.stack(rows)
        return lambda out: [(torch.stack([_dense_row(out[0], *at) for at in places]), expected)]

    def _draw(self, device: torch.device) -> BatchedCSR:
        shares = torch.full((self.side,), self.density)
        if self.power_law:
            shares = 1 / torch.arange(1.0, self.side + 1)
            for _ in range(20):  # what the cap takes from the longest rows goes to the others
                shares = (shares * self.density / shares.mean()).clamp(max=0.95)
        # Columns are drawn with replacement, so a row needs more draws than it is to have entries.
        draws = torch.poisson(-self.side * torch.log1p(-shares).expand(self.batch, -1)).long()
        draws = draws.gather(1, torch.rand(draws.shape).argsort(1)).flatten()
        offsets = torch.nn.functional.pad(draws.cumsum(0), (1, 0)).to(device)
        columns = torch.randint(self.side, (int(offsets[-1]),), device=device)
        shape = (self.batch, self.side, self.side)
        # Transposing sorts the columns, and merges those that were drawn twice.
        matrix = BatchedCSR(offsets, columns, columns.to(self.dtype), shape).mT.mT
        return matrix.with_values(torch.randn_like(matrix.values))

    def _matrices(self, inputs: Sequence[Tensor]) -> list[BatchedCSR]:
        shape = (self.batch, self.side, self.side)
        parts = (inputs[:3], inputs[3:])
        return [BatchedCSR(each[0], each[1], each[2], shape, coalesced=True) for each in parts]

    def _in_format(
        self, convert: Callable[[BatchedCSR], Any], multiply: Callable[[Any, Any], Any]
    ) -> Callable[..., Any]:
        def build(*inputs: Tensor) -> Callable[..., Any]:
            a, b = map(convert, self._matrices(inputs))
            return lambda *_: multiply(a, b)

        return built_once(build)
