"""attentile.sparse.BatchedCSR."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_devices, check_tensors, integer, outside_graphs
from attentile._errors import ArgumentError
from attentile._saving import register_for_loading
from attentile._storage import check_storage
from attentile.sparse import _csr_torch
from attentile.sparse._csr_calls import to_dense, to_sparse
from attentile.sparse._csr_matrix import Matrix

_NAME = "BatchedCSR"
_PARTS = ("row_offsets", "columns", "values")


class BatchedCSR:
    """A batch of sparse matrices `[..., rows, columns]`, each with its own number of entries.

    The constructor wraps its tensors without a copy. Each call checks the indices that it reads.

    Args:
        row_offsets: `[items * rows + 1]`. The items' rows are numbered one after another, and row r
            holds the entries from `row_offsets[r]` up to `row_offsets[r + 1]`.
        columns: `[entries]`, int32 or int64. They may be unsorted, and duplicates add.
        values: `[entries]`. Gradients reach them.
        coalesced: promises that the columns increase along each row and that the last offset is
            the number of entries, as in every matrix that attentile returns.
    """

    def __init__(
        self,
        row_offsets: Tensor,
        columns: Tensor,
        values: Tensor,
        shape: Sequence[int],
        *,
        coalesced: bool = False,
    ) -> None:
        parts = (row_offsets, columns, values)
        check_tensors(_NAME, _PARTS, parts, required=3)
        self.shape = torch.Size([integer(_NAME, "a size in shape", size) for size in shape])
        if len(self.shape) < 2 or min(self.shape) < 0:
            raise ArgumentError(f"{_NAME}: shape is {list(shape)}; expected [..., rows, columns]")
        if values.dim() != 1 or columns.shape != values.shape:
            raise ArgumentError(
                f"{_NAME}: values has shape {list(values.shape)} and columns has "
                f"{list(columns.shape)}; expected one axis of the same size"
            )
        check_devices(_NAME, _PARTS, parts)
        self.row_offsets = row_offsets
        self.columns = columns
        self.values = values
        self._coalesced = coalesced

    @staticmethod
    def from_dense(x: Tensor) -> "BatchedCSR":
        """Keeps the elements of `[..., rows, columns]` that are not zero."""
        check_tensors("BatchedCSR.from_dense", ("x",), (x,), required=1)
        return from_result(to_sparse(Matrix(x)))

    @staticmethod
    @outside_graphs
    def from_torch(tensor_or_list: Tensor | Sequence[Tensor]) -> "BatchedCSR":
        """Copies a CSR or COO tensor with any batch axes, or a list of 2-D ones.

        Indices are checked and sorted, and duplicates are added.
        """
        return from_result(to_sparse(_csr_torch.read(tensor_or_list)))

    def to_dense(self) -> Tensor:
        return to_dense(as_operand(self))

    @outside_graphs
    def to_torch(self) -> list[Tensor]:
        """One 2-D CSR tensor for each item, in row-major order of the batch axes."""
        # Even a coalesced matrix is sorted, which checks it: PyTorch would trust a bad index.
        source = from_result(to_sparse(as_operand(self)))
        _csr_torch.refuse_second_derivatives("BatchedCSR.to_torch", source.values)
        rows, items = self.shape[-2], range(self.shape[:-2].numel() + 1)
        offsets, columns = source.row_offsets, source.columns.long()
        starts = offsets[[item * rows for item in items]].tolist()
        counts = [end - start for start, end in itertools.pairwise(starts)]
        parts = zip(items, starts, columns.split(counts), source.values.split(counts), strict=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            return [
                torch.sparse_csr_tensor(
                    offsets[item * rows : (item + 1) * rows + 1] - start,
                    own_columns,
                    own_values,
                    self.shape[-2:],
                    check_invariants=False,
                )
                for item, start, own_columns, own_values in parts
            ]

    @property
    def mT(self) -> "BatchedCSR":
        """Each item's transpose, as a new matrix."""
        return from_result(to_sparse(as_operand(self), transpose=True, unique=self._coalesced))

    def with_values(self, values: Tensor) -> "BatchedCSR":
        """The same entries with other values, such as a function of these."""
        return BatchedCSR(
            self.row_offsets, self.columns, values, self.shape, coalesced=self._coalesced
        )

    def to(self, *args: Any, **kwargs: Any) -> "BatchedCSR":
        """Moves it to another device, or casts its values, as `Tensor.to` does."""
        check_storage(f"{_NAME}.to", _PARTS, (self.row_offsets, self.columns, self.values))
        values = self.values.to(*args, **kwargs)
        row_offsets, columns = self.row_offsets.to(values.device), self.columns.to(values.device)
        return BatchedCSR(row_offsets, columns, values, self.shape, coalesced=self._coalesced)

    @property
    def nnz(self) -> int:
        """The number of stored entries, over all items."""
        return self.values.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __repr__(self) -> str:
        return (
            f"BatchedCSR(shape={list(self.shape)}, nnz={self.nnz}, dtype={self.dtype}, "
            f"device={self.device})"
        )


register_for_loading(BatchedCSR, "attentile.sparse", "attentile.sparse._csr")


def as_operand(matrix: BatchedCSR) -> Matrix:
    return Matrix(matrix.values, matrix.row_offsets, matrix.columns, tuple(matrix.shape))


def from_result(result: Matrix) -> BatchedCSR:
    values, row_offsets, columns, shape = result
    assert row_offsets is not None
    assert columns is not None
    return BatchedCSR(row_offsets, columns, values, shape, coalesced=True)
