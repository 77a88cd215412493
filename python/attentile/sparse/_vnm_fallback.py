"""V:N:M matrices in PyTorch's own operators, for float64 on a GPU and other kinds of device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attentile._masked import masked_product
from attentile.sparse._vnm_matrix import Form, Matrix, matrices_of


def convert_or_multiply(tensors: Sequence[Any], forms: Sequence[Any]) -> Tensor:
    """Autograd follows these operators by itself, so a result is never sampled."""
    operands = matrices_of(tensors, forms)[:-1]
    if len(operands) == 1:
        return _expanded(operands[0])
    a, b = operands
    return masked_product(_expanded(a), _expanded(b), _kept(a), _kept(b))


def largest(sizes: Tensor, count: int) -> Tensor:
    """The ascending indices of the largest along the last axis. Ties go to the lowest."""
    return sizes.argsort(dim=-1, descending=True, stable=True)[..., :count].sort(dim=-1).values


def _in_groups(x: Tensor, size: int, fill: float) -> Tensor:
    groups = -(-x.shape[-1] // size)
    padded = pad(x, (0, groups * size - x.shape[-1]), value=fill)
    return padded.reshape(*x.shape[:-1], groups, size)


def _for_each_row(columns: Tensor, rows: int, form: Form) -> Tensor:
    return columns[..., torch.arange(rows, device=columns.device) // form.v, :].long()


def prune(tensors: Sequence[Tensor], forms: Sequence[Any]) -> list[Tensor]:
    x, form = tensors[0], Form(*forms[0])
    rows, m = x.shape[-2], min(form.m, max(form.width, 4))
    sizes = x.detach().abs().to(torch.promote_types(x.dtype, torch.float32))
    sums = _in_groups(sizes.mT, min(form.v, max(rows, 1)), 0).sum(-1).mT
    chosen = largest(_in_groups(sums, m, -1), 4)
    starts = torch.arange(chosen.shape[-2], device=x.device)[:, None] * m
    columns = (chosen + starts).flatten(-2)[..., : form.length(4)].int()
    gathered = sizes.gather(-1, _for_each_row(columns, rows, form))
    pairs = largest(_in_groups(gathered, 4, -1), 2).flatten(-2)
    shifts = torch.arange(0, 32, 2, device=x.device)
    positions = (_in_groups(pairs, 16, 0) << shifts).sum(-1).int()
    return [x.gather(-1, _places(Matrix(None, positions, columns, form))), positions, columns]


def _places(matrix: Matrix) -> Tensor:
    """The column of each value."""
    _, positions, columns, form = matrix
    index = torch.arange(form.length(2), device=positions.device)
    slots = index // 2 * 4 + (positions[..., index // 16] >> index % 16 * 2 & 3)
    return _for_each_row(columns, positions.shape[-2], form).gather(-1, slots)


def _kept(matrix: Matrix) -> Tensor | None:
    if matrix.positions is None:
        return None
    return _expanded(matrix._replace(values=torch.ones_like(matrix.values))) != 0


def _expanded(matrix: Matrix) -> Tensor:
    dense: Tensor = matrix.values
    if matrix.positions is not None:
        zeros = dense.new_zeros(*dense.shape[:-1], matrix.form.width)
        dense = zeros.scatter(-1, _places(matrix), dense)
    return dense.mT if matrix.form.transposed else dense
