"""BatchedCSR's conversions and their gradients."""

import math
import os
import random

import pytest
import torch

from attentile.sparse import BatchedCSR
from support.accuracy import assert_accurate
from support.csr import assert_coalesced, densified, pattern_of, places_of, random_csr, types_of
from support.poison import poisoned_allocations
from support.tensors import LAYOUTS, Source

pytestmark = [pytest.mark.per_device, pytest.mark.filterwarnings("ignore:Sparse")]

SHAPES = [(5, 7), (3, 40, 150), (2, 1, 3, 4, 5), (2, 3, 2500), (0, 3, 4), (2, 0, 4), (2, 3, 0)]


def _with_zeros(draw, *shape, dtype=None):
    return draw.normal(*shape, dtype=dtype) * draw.flags(*shape, chance=0.3)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_round_trips_are_exact(family, draw, shape):
    for dtype in types_of(family):
        x = _with_zeros(draw, *shape, dtype=dtype)
        with poisoned_allocations():
            matrix = BatchedCSR.from_dense(x)
            flipped = matrix.mT
            assert torch.equal(matrix.to_dense(), x)
            assert torch.equal(flipped.to_dense(), x.mT)
        assert (matrix.shape, matrix.dtype, matrix.device) == (x.shape, dtype, x.device)
        assert torch.equal(matrix.values, x[x != 0])
        assert_coalesced(matrix)
        assert_coalesced(flipped)


def test_from_dense_on_few_long_rows(draw):
    x = _with_zeros(draw, 9000, 3).mT
    matrix = BatchedCSR.from_dense(x)
    assert torch.equal(matrix.columns.long(), x.nonzero()[:, 1])
    assert torch.equal(matrix.values, x[x != 0])
    assert torch.equal(matrix.mT.to_dense(), x.mT)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_from_dense_takes_any_strides(draw, layout):
    x = _with_zeros(draw, 2, 3, 9, 40)
    assert torch.equal(densified(BatchedCSR.from_dense(LAYOUTS[layout](x))), densified(x))


def test_only_zeros_are_dropped(draw):
    x = torch.tensor([[0.0, -0.0, math.nan, -math.inf, 1e-42]], device=draw.device)
    matrix = BatchedCSR.from_dense(x)
    assert matrix.columns.tolist() == [2, 3, 4]
    torch.testing.assert_close(matrix.mT.to_dense(), x.mT, atol=0, rtol=0, equal_nan=True)


def test_unsorted_and_repeated_columns(draw):
    matrix = random_csr(draw, 2, 30, 300, messy=True, dtype=torch.float32)
    expected = densified(matrix)
    assert_accurate("to_dense", matrix.to_dense().cpu(), expected)
    assert_accurate("mT", densified(matrix.mT), expected.mT, torch.float32)
    assert_coalesced(matrix.mT)
    again = BatchedCSR.from_torch(matrix.to_torch())
    assert (
        again.nnz == pattern_of(matrix).count_nonzero() == sum(x._nnz() for x in matrix.to_torch())
    )
    assert_accurate("to_torch", densified(again), expected, torch.float32)


def test_duplicates_add_in_float32(draw):
    values = torch.ones(600, dtype=torch.bfloat16, device=draw.device)
    matrix = BatchedCSR(draw.int32([0, 600]), draw.int32([1] * 600), values, (1, 2))
    assert matrix.to_dense().tolist() == [[0, 600]]
    assert matrix.mT.values.tolist() == [600]


def test_from_torch_sorts_csr(draw):
    values = torch.tensor([1.0, 2, 3, 4], device=draw.device)
    tensor = torch.sparse_csr_tensor(draw.int32([0, 3, 3, 4]), draw.int32([2, 0, 2, 1]), values)
    matrix = BatchedCSR.from_torch(tensor)
    assert matrix.row_offsets.tolist() == [0, 2, 2, 3]
    assert (matrix.columns.tolist(), matrix.values.tolist()) == ([0, 2, 1], [2, 4, 4])


FORMS = {
    "coo": lambda x: x.to_sparse(),
    "batched csr": lambda x: x.to_sparse_csr(),
    "list of csr": lambda x: [each.to_sparse_csr() for each in x],
    "list of coo": lambda x: [each.to_sparse() for each in x],
    "mixed list": lambda x: (x[0].to_sparse(), x[1].to_sparse_csr(), x[2].to_sparse()),
}


@pytest.mark.parametrize("form", FORMS)
def test_from_torch(draw, form):
    x = _with_zeros(draw, 3, 6, 9, dtype=torch.float32)
    if form == "batched csr":  # PyTorch wants as many entries in every item
        x = torch.stack([x[0].roll(shift, 1) * (shift + 1) for shift in range(3)])
    else:
        x[0] = 0
    given = draw.like(x)
    matrix = BatchedCSR.from_torch(FORMS[form](x.requires_grad_()))
    assert_coalesced(matrix)
    assert torch.equal(matrix.to_dense(), x)
    assert torch.equal(torch.autograd.grad(matrix.to_dense(), x, given)[0], given * (x != 0))


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", "8"))))
def test_random_coordinates(family, seed):
    choose = random.Random(seed)
    draw = Source(family.device, torch.float32, seed)
    shape = [choose.choice([1, 3, 17]) for _ in range(choose.randint(1, 3))] + [300]
    count = choose.choice([1, 50, 5000])
    indices = torch.stack([draw.integers(0, size, count).long() for size in shape])
    values = draw.normal(count).requires_grad_(seed % 2 == 0)
    with poisoned_allocations():
        matrix = BatchedCSR.from_torch(torch.sparse_coo_tensor(indices, values, shape))
    assert_coalesced(matrix)
    zeros = torch.zeros(shape, dtype=torch.float64)
    expected = zeros.index_put(tuple(indices.cpu()), densified(values), accumulate=True)
    assert_accurate("values", densified(matrix), expected, torch.float32)
    if values.requires_grad:
        given = draw.normal(*shape)
        (found,) = torch.autograd.grad(matrix.to_dense(), values, given)
        assert torch.equal(found, given[tuple(indices)])


def test_to_torch_gives_valid_tensors(draw):
    x = _with_zeros(draw, 2, 2, 5, 7, dtype=torch.float32)
    x[0, 0] = 0
    items = BatchedCSR.from_dense(x.requires_grad_()).to_torch()
    for item, expected in zip(items, x.flatten(0, 1), strict=True):
        parts = item.crow_indices(), item.col_indices(), item.values()
        checked = torch.sparse_csr_tensor(*parts, item.shape, check_invariants=True)
        assert torch.equal(checked.to_dense(), expected)
    (found,) = torch.autograd.grad(sum(item.values().sum() for item in items), x)
    assert torch.equal(found, (x != 0).float())


@pytest.mark.parametrize("messy", [False, True], ids=["sorted", "messy"])
@pytest.mark.parametrize("transposed", [False, True], ids=["to_dense", "mT"])
def test_each_stored_value_gets_the_gradient_of_its_place(draw, messy, transposed):
    matrix = random_csr(draw, 2, 3, 20, 31, messy=messy)
    given = draw.normal(2, 3, 20, 31)
    with poisoned_allocations():
        out = matrix.mT.to_dense().mT if transposed else matrix.to_dense()
        (found,) = torch.autograd.grad(out, matrix.values, given)
    assert torch.equal(found.cpu(), given.cpu().flatten()[places_of(matrix)])


def test_a_huge_shape_costs_only_its_entries(draw):
    width = 2**31 - 1
    indices = torch.tensor([[1, 1, 0], [width - 1, 5, 7]], device=draw.device)
    values = torch.tensor([1.0, 2, 3], device=draw.device)
    matrix = BatchedCSR.from_torch(torch.sparse_coo_tensor(indices, values, (2, width)))
    assert (matrix.columns.tolist(), matrix.values.tolist()) == ([7, 5, width - 1], [3, 2, 1])


def test_other_values_types_and_repr(draw):
    matrix = random_csr(draw, 2, 3, 4, density=1, dtype=torch.float32)
    assert torch.equal(matrix.with_values(2 * matrix.values).to_dense(), 2 * matrix.to_dense())
    assert torch.equal(
        matrix.to(draw.device, dtype=torch.float16).to_dense(), matrix.to_dense().half()
    )
    assert repr(matrix).startswith("BatchedCSR(shape=[2, 3, 4], nnz=24, dtype=torch.float32")
