"""Reads PyTorch's sparse tensors as they are. The library then checks and sorts their entries."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from attentile._native.passes import is_transformed
from attentile.sparse._csr_calls import to_sparse
from attentile.sparse._csr_matrix import Matrix

_NAME = "BatchedCSR.from_torch"


def read(given: Any) -> Matrix:
    if not isinstance(given, (list, tuple)):
        matrix = _read_tensor("the tensor", given)
        if matrix.row_offsets is None:
            return matrix
        pointers = matrix.row_offsets.reshape(-1, given.shape[-2] + 1)
        return matrix._replace(
            row_offsets=_join(pointers, [given.values().shape[-1]] * len(pointers))
        )
    if not given:
        raise ArgumentError(f"{_NAME}: the list is empty; expected at least one matrix")
    items = [_read_tensor(f"item {index}", each) for index, each in enumerate(given)]
    for index, each in enumerate(given):
        if each.dim() != 2:
            raise ArgumentError(f"{_NAME}: item {index} has {each.dim()} axes; expected 2")
        for what in ("shape", "dtype", "device"):
            if getattr(each, what) != getattr(given[0], what):
                raise (ArgumentTypeError if what == "dtype" else ArgumentError)(
                    f"{_NAME}: item {index} has {what} {getattr(each, what)} and item 0 has "
                    f"{getattr(given[0], what)}; they must be the same"
                )
    return _stack(items)


def _read_tensor(label: str, tensor: Any) -> Matrix:
    """A CSR tensor keeps PyTorch's row pointers, which are yet to go through _join."""
    if not isinstance(tensor, Tensor) or tensor.layout not in (torch.sparse_csr, torch.sparse_coo):
        kind = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ArgumentTypeError(f"{_NAME}: {label} is {kind}; expected a CSR or COO tensor")
    if tensor.dense_dim():
        raise ArgumentError(f"{_NAME}: {label} has {tensor.dense_dim()} dense axes; expected none")
    shape = tuple(tensor.shape)
    if tensor.layout == torch.sparse_csr:
        values, columns = tensor.values(), tensor.col_indices()
        pointers = tensor.crow_indices()
        if pointers.shape != (*shape[:-2], shape[-2] + 1):
            raise ArgumentError(
                f"{_NAME}: {label} has shape {list(shape)} and row pointers of shape "
                f"{list(pointers.shape)}; expected one more than the rows for each item"
            )
        refuse_second_derivatives(_NAME, values)
        return Matrix(values.flatten(), pointers, columns.flatten(), shape)

    matrix = Matrix(tensor._values(), None, tensor._indices(), shape)
    # Under `functionalize`, a tensor does not say that it needs a gradient.
    if not ((tensor.requires_grad or is_transformed([tensor])) and torch.is_grad_enabled()):
        return matrix
    # Autograd reaches a COO tensor only through its coalesced form, which may hide a bad index.
    if not tensor.is_coalesced():
        to_sparse(matrix)
        tensor = tensor.coalesce()
    return Matrix(tensor.values(), None, tensor.indices(), shape)


def refuse_second_derivatives(operation: str, values: Tensor) -> None:
    """The gradient of a PyTorch CSR tensor has no graph, so its own derivative would be zero."""

    def check(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                f"{operation}: second derivatives are not supported through PyTorch's CSR tensors; "
                "pass create_graph=False, or keep the values in a BatchedCSR"
            )

    if values.requires_grad:
        values.register_hook(check)


def _join(pointers: Tensor, counts: Sequence[int]) -> Tensor:
    """One run of offsets from `[items, rows + 1]`, whose first and last columns it must check."""
    starts = torch.tensor([0, *itertools.accumulate(counts)], device=pointers.device)
    wrong = ((pointers[:, 0] != 0) | (pointers[:, -1] != starts.diff())).nonzero()
    if len(wrong):
        item = int(wrong[0])
        raise ArgumentError(
            f"{_NAME}: the row pointers of item {item} go from {int(pointers[item, 0])} to "
            f"{int(pointers[item, -1])}; expected 0 to the number of entries, {counts[item]}"
        )
    return torch.cat([starts[:1], (pointers[:, 1:] + starts[:-1, None]).flatten()])


def _stack(items: Sequence[Matrix]) -> Matrix:
    shape = (len(items), *items[0].shape)
    if all(each.row_offsets is None for each in items):
        parts: list[Any] = [each.columns for each in items]
        pad = torch.nn.functional.pad
        coordinates = [pad(each, (0, 0, 1, 0), value=item) for item, each in enumerate(parts)]
        values = torch.cat([each.values for each in items])
        return Matrix(values, None, torch.cat(coordinates, dim=1), shape)
    rows: list[Any] = [to_sparse(each) if each.row_offsets is None else each for each in items]
    offsets = _join(
        torch.stack([each.row_offsets for each in rows]), [len(each.values) for each in rows]
    )
    values = torch.cat([each.values for each in rows])
    return Matrix(values, offsets, torch.cat([each.columns for each in rows]), shape)
