"""attentile.sparse.VNM."""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import MATRICES, check_axes, integer
from attentile._errors import ArgumentError
from attentile._saving import register_for_loading
from attentile._storage import check_storage
from attentile.sparse import _vnm_calls as calls
from attentile.sparse._vnm_matrix import Form, Matrix


class VNM:
    """A batch of matrices cut into blocks of V x M, which keep 4 columns; each row keeps N = 2.

    `VNM.from_dense` makes one. The constructor wraps tensors that were saved, without a copy.

    Args:
        values: `[..., rows, kept]`, in the order of their columns.
        positions: int32 `[..., rows, ceil(groups / 8)]`; two bits for each value, the lowest first,
            say which of its block's 4 columns holds it.
        columns: int32 `[..., ceil(rows / v), gathered]`: the columns that each block keeps.
        width: the number of columns of the dense matrix.
        transposed: the matrix is the transpose of the one that the tensors describe.
    """

    def __init__(
        self,
        values: Tensor,
        positions: Tensor,
        columns: Tensor,
        width: int,
        v: int,
        n: int,
        m: int,
        *,
        transposed: bool = False,
    ) -> None:
        tensors = {"values": values, "positions": positions, "columns": columns}
        check_axes("VNM", MATRICES, **tensors)
        form = _form("VNM", integer("VNM", "width", width), v, n, m)
        for name, tensor in tensors.items():
            if tensor.shape[:-2] != values.shape[:-2]:
                raise ArgumentError(
                    f"VNM: {name} has batch shape {list(tensor.shape[:-2])} and values has "
                    f"{list(values.shape[:-2])}; they must be the same"
                )
        expected = [positions.shape[-2], form.length(2)]
        if list(values.shape[-2:]) != expected:
            raise ArgumentError(
                f"VNM: values has shape {list(values.shape)}; expected matrices of {expected}"
            )
        self.values, self.positions, self.columns = values, positions, columns
        self.width, self.v, self.n, self.m = form.width, form.v, 2, form.m
        self.transposed = bool(transposed)

    @staticmethod
    def from_dense(x: Tensor, v: int, n: int, m: int) -> "VNM":
        """Prunes `x`, `[..., rows, columns]`, by magnitude. `m = 4` is plain 2:4.

        A block keeps the 4 columns with the largest sums of magnitudes, and each row its 2 largest
        elements among them. Ties go to the lowest column. Gradients reach the elements that stay.
        """
        name = "VNM.from_dense"
        check_axes(name, MATRICES, x=x)
        values, positions, columns, _ = calls.prune(x, _form(name, x.shape[-1], v, n, m))
        return VNM(values, positions, columns, x.shape[-1], v, n, m)

    def to_dense(self) -> Tensor:
        """The pruned matrix, with zeros where nothing is kept."""
        return calls.convert(as_vnm_operand(self))

    def with_values(self, values: Tensor) -> "VNM":
        """The same pattern with other values, such as a parameter that is being trained."""
        return self._like(values, self.positions, self.columns, self.transposed)

    def to(self, *args: Any, **kwargs: Any) -> "VNM":
        """Moves it to another device, or casts its values, as `Tensor.to` does."""
        check_storage("VNM.to", Matrix._fields[:3], as_vnm_operand(self)[:3])
        values = self.values.to(*args, **kwargs)
        positions, columns = self.positions.to(values.device), self.columns.to(values.device)
        return self._like(values, positions, columns, self.transposed)

    @property
    def mT(self) -> "VNM":
        """The transpose, which shares this matrix's tensors."""
        return self._like(self.values, self.positions, self.columns, not self.transposed)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.values.shape[:-2], *as_vnm_operand(self).size])

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __repr__(self) -> str:
        return (
            f"VNM(shape={tuple(self.shape)}, v={self.v}, n={self.n}, m={self.m}, "
            f"dtype={self.dtype}, device={self.device}{', transposed=True' * self.transposed})"
        )

    def _like(self, values: Tensor, positions: Tensor, columns: Tensor, transposed: bool) -> "VNM":
        sizes = (self.width, self.v, self.n, self.m)
        return VNM(values, positions, columns, *sizes, transposed=transposed)


register_for_loading(VNM, "attentile.sparse", "attentile.sparse._vnm")


def as_vnm_operand(x: VNM | Tensor) -> Matrix:
    if isinstance(x, Tensor):
        return Matrix(x)
    return Matrix(x.values, x.positions, x.columns, Form(x.width, x.v, x.m, int(x.transposed)))


def _form(operation: str, width: int, v: Any, n: Any, m: Any) -> Form:
    v, n, m = (integer(operation, name, each) for name, each in (("v", v), ("n", n), ("m", m)))
    if width < 0:
        raise ArgumentError(f"{operation}: width is {width}; expected at least 0")
    if v < 1:
        raise ArgumentError(f"{operation}: v is {v}; expected at least 1, such as 32, 64 or 128")
    if n != 2:
        raise ArgumentError(f"{operation}: n is {n}; expected 2, which sparse tensor cores take")
    if m < 4:
        raise ArgumentError(f"{operation}: m is {m}; expected at least 4")
    return Form(width, v, m)
