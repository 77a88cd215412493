"""Random CSR matrices, and a float64 oracle for their products."""

import pytest
import torch

from attentile.sparse import BatchedCSR, bmm
from support.accuracy import assert_accurate
from support.poison import poisoned_allocations

PAIRS = ["csr-csr", "csr-dense", "dense-csr"]
each_pair = pytest.mark.parametrize("pair", PAIRS)


def types_of(family):
    return [torch.float32, torch.bfloat16, torch.float16] + [torch.float64] * (not family.gpu)


def random_csr(draw, *shape, density=0.2, lengths=None, messy=False, dtype=None):
    """`lengths` gives each row's number of draws. A messy one has unsorted and repeated columns."""
    rows, width = torch.Size(shape[:-1]).numel(), shape[-1]
    if lengths is None:
        owners, columns = draw.flags(rows, width, chance=density).cpu().nonzero().unbind(1)
    else:
        owners = torch.repeat_interleave(torch.as_tensor(lengths).expand(rows))
        columns = draw.integers(0, width, len(owners)).cpu().long()
    if messy:
        twice = draw.flags(len(owners), chance=0.3).cpu()
        owners, columns = torch.cat([owners, owners[twice]]), torch.cat([columns, columns[twice]])
        order = (owners * 1000 + draw.integers(0, 1000, len(owners)).cpu()).argsort()
        owners, columns = owners[order], columns[order]
    elif lengths is not None:
        places = (owners * width + columns).unique()
        owners, columns = places // width, places % width
    offsets = torch.searchsorted(owners.contiguous(), torch.arange(rows + 1)).to(draw.device)
    values = draw.normal(len(owners), dtype=dtype).requires_grad_()
    return BatchedCSR(offsets, columns.int().to(draw.device), values, shape, coalesced=not messy)


def operands(draw, pair, a_shape, b_shape, dtype=None, **options):
    return [
        random_csr(draw, *shape, dtype=dtype, **options)
        if kind == "csr"
        else draw.normal(*shape, dtype=dtype)
        for kind, shape in zip(pair.split("-"), (a_shape, b_shape), strict=True)
    ]


def rows_of(matrix):
    return torch.repeat_interleave(matrix.row_offsets.cpu().long().diff())


def places_of(matrix):
    """Each entry's index in the flattened dense matrix."""
    rows = rows_of(matrix)
    return rows * matrix.shape[-1] + matrix.columns.cpu()[: len(rows)]


def densified(matrix, values=None):
    """In float64 on the CPU. `values` stand in for the matrix's own."""
    if not isinstance(matrix, BatchedCSR):
        return (matrix.detach() if values is None else values).cpu().double()
    places = places_of(matrix)
    values = (matrix.values.detach() if values is None else values).cpu().double()
    zeros = torch.zeros(matrix.shape.numel(), dtype=torch.float64)
    return zeros.index_add(0, places, values[: len(places)]).view(matrix.shape)


def pattern_of(matrix):
    return densified(matrix, torch.ones(matrix.nnz))


def stored(matrix):
    return matrix.values if isinstance(matrix, BatchedCSR) else matrix


def assert_coalesced(matrix):
    assert (matrix.row_offsets.dtype, matrix.columns.dtype) == (torch.int64, torch.int32)
    assert len(matrix.row_offsets) == matrix.shape[:-1].numel() + 1
    assert (matrix.row_offsets[0], matrix.row_offsets[-1]) == (0, matrix.nnz)
    assert ((matrix.columns >= 0) & (matrix.columns < matrix.shape[-1])).all()
    assert (places_of(matrix).diff() > 0).all()


def check_product(draw, a, b, *, gradients=True):
    """Checks bmm(a, b), its pattern if it is sparse, and the gradients of both operands."""
    leaves = [stored(each).requires_grad_() for each in (a, b)]
    exact = [each.detach().cpu().double().requires_grad_() for each in leaves]
    expected = densified(a, exact[0]) @ densified(b, exact[1])
    with poisoned_allocations():
        out = bmm(a, b)
        given = draw.like(stored(out))
        found = torch.autograd.grad(stored(out), leaves, given) if gradients else []
    assert (out.shape, out.dtype) == (expected.shape, a.dtype)
    if isinstance(out, BatchedCSR):
        assert_coalesced(out)
        assert torch.equal(pattern_of(out) > 0, pattern_of(a) @ pattern_of(b) > 0)
    assert_accurate("out", densified(out), expected, a.dtype)
    wanted = torch.autograd.grad(expected, exact, densified(out, given)) if gradients else []
    for name, actual, right in zip("ab", found, wanted, strict=False):
        assert_accurate(f"the gradient of {name}", actual.cpu(), right, gradient=True)
    return out
