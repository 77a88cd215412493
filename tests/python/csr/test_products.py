"""sparse.bmm on CSR and dense operands."""

import math
import os
import random

import pytest
import torch

from attentile.sparse import BatchedCSR, bmm
from support.accuracy import assert_accurate
from support.csr import (
    PAIRS,
    assert_coalesced,
    check_product,
    densified,
    each_pair,
    operands,
    places_of,
    random_csr,
    rows_of,
    stored,
    types_of,
)
from support.tensors import LAYOUTS, Source


@each_pair
def test_types(family, draw, pair):
    for dtype in types_of(family):
        check_product(draw, *operands(draw, pair, (2, 19, 30), (2, 30, 203), dtype, density=0.1))


# The width of b, and the lengths of the rows of a and of b.
ACCUMULATORS = {
    "few products": (300, 4, 5),
    "full rows": (70, 40, 60),
    "4096 columns": (4096, 50, 90),
    "8192 columns": (4097, 30, 60),
    "16384 columns": (13000, 40, 100),
    "few products in a wide row": (60000, 20, 20),
    "a long list": (20000, 30, 70),
    "many products in a wide row": (60000, 53, 120),
    "more columns than shared memory holds": (40000, 60, 900),
    "several windows": (900_000, 50, 120),
    "the widest": (2**31 - 1, 6, 20),
    "a long list in the widest": (2**31 - 1, 30, 60),
}


def _sparse_oracle(a, b):
    """Forms every product. Returns the result's places and its values, which carry gradients."""
    exact = [each.values.detach().cpu().double().requires_grad_() for each in (a, b)]
    left, right = (a.columns.cpu()[:, None] == rows_of(b)).nonzero().unbind(1)
    places, slots = (rows_of(a)[left] * b.shape[-1] + b.columns.cpu()[right]).unique(
        return_inverse=True
    )
    sums = torch.zeros(len(places), dtype=torch.float64)
    return places, sums.index_add(0, slots, exact[0][left] * exact[1][right]), exact


@pytest.mark.parametrize("messy", [False, True], ids=["sorted", "messy"])
@pytest.mark.parametrize("case", ACCUMULATORS)
def test_accumulators(draw, case, messy):
    width, left, right = ACCUMULATORS[case]
    a = random_csr(draw, 4, 64, lengths=[left, 0, 1, left], messy=messy, dtype=torch.float32)
    b = random_csr(draw, 64, width, lengths=[right, right, 0, 2] * 16, messy=messy, dtype=a.dtype)
    places, expected, exact = _sparse_oracle(a, b)
    out = bmm(a, b)
    assert_coalesced(out)
    assert torch.equal(places_of(out), places)
    assert_accurate("out", out.values.cpu(), expected)
    given = draw.like(out.values)
    found = torch.autograd.grad(out.values, [a.values, b.values], given)
    for actual, wanted in zip(
        found, torch.autograd.grad(expected, exact, given.cpu()), strict=True
    ):
        assert_accurate("gradient", actual.cpu(), wanted, gradient=True)


@pytest.mark.parametrize("width", [20_000, 2**21, 2**23])
def test_every_length_of_a_list(draw, width):
    """Row i of the result has lengths[i] products, the last of them in the last column."""
    lengths = [1, 31, 32, 33, 64, 65, 127, 128, 129, 255, 256, 257, 511, 512, 513]
    lengths += [1024, 1025, 1536, 1537, 2048, 2049]
    columns = torch.cat([width - 1 - 7 * torch.arange(count) for count in lengths])
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    spare = 2**21 * (width > 20_000)  # a dense row is used only if the operand is as large
    columns = torch.nn.functional.pad(columns, (0, spare)).int().to(draw.device)
    values = draw.like(columns.float())
    b = BatchedCSR(offsets.to(draw.device), columns, values, (len(lengths), width))
    out = bmm(BatchedCSR.from_dense(torch.eye(len(lengths), device=draw.device)), b)
    places, order = places_of(b).sort()
    assert torch.equal(places_of(out), places)
    assert torch.equal(out.values.cpu(), values.cpu()[order])


@pytest.mark.per_device
def test_many_rows_with_more_columns_than_shared_memory_holds(draw):
    a, b = operands(draw, "csr-csr", (14, 1), (1, 16500), torch.float32, density=1)
    check_product(draw, a, b, gradients=False)


@pytest.mark.per_device
@each_pair
def test_power_law_rows(draw, pair):
    lengths = [max(1500 // rank**2, rank % 2) for rank in range(1, 41)]
    sparse = random_csr(draw, 40, 1200, lengths=lengths, dtype=torch.float32)
    other = draw.normal(1200, 24, dtype=torch.float32)
    if pair == "csr-csr":
        other = random_csr(draw, 1200, 100, lengths=lengths * 30, dtype=torch.float32)
    check_product(draw, *((other.mT, sparse.mT) if pair == "dense-csr" else (sparse, other)))


@pytest.mark.per_device
@pytest.mark.parametrize("pair", ["csr-csr", "csr-dense"])
def test_long_sums_keep_their_accuracy(draw, pair):
    a, b = operands(draw, pair, (1, 50_000), (50_000, 4), torch.float32, density=1)
    a.values.detach().abs_()
    stored(b).detach().abs_()
    check_product(draw, a, b, gradients=False)


@pytest.mark.per_device
def test_columns_come_out_sorted_and_unique(draw):
    a = BatchedCSR.from_dense(torch.tensor([[1.0, 2, 3], [4, 5, 0]], device=draw.device))
    b = torch.tensor([[0.0, 0, 0, 1], [2, 0, 0, 0], [3, 4, 5, 6]], device=draw.device)
    out = bmm(a, BatchedCSR.from_dense(b))
    assert out.row_offsets.tolist() == [0, 4, 6]
    assert out.columns.tolist() == [0, 1, 2, 3, 0, 3]
    assert out.values.tolist() == [13, 12, 15, 19, 10, 4]


@pytest.mark.per_device
@pytest.mark.parametrize(
    ("width", "filled"),
    [(8, 8), (600, 600), (100_000, 600), (100_000, 1100), (100_000, 9000)],
    ids=["short list", "dense", "long list", "bitmap", "bitmap in the workspace"],
)
def test_special_values(draw, width, filled):
    """Each accumulator keeps a sum of zero, spreads NaN and infinity, and keeps a small entry."""
    inf, nan = math.inf, math.nan
    firsts, seconds = [1, inf, inf, nan, -inf, 1e30, 1e-30], [-1, 1, -inf, 1, -inf, 1e30, 1e-30]
    expected = torch.tensor([0, inf, nan, nan, -inf, 2e30, 2e-30])
    b = torch.zeros(2, width)
    b[:, :filled] = 1
    b[:, :7] = torch.tensor([firsts, seconds])
    a, b = (BatchedCSR.from_dense(each.to(draw.device)) for each in (torch.ones(1, 2), b))
    out = bmm(a, b)
    assert out.nnz == filled
    torch.testing.assert_close(out.values[:7].cpu(), expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.per_device
def test_a_dense_row_that_no_entry_names_is_not_read(draw):
    a = BatchedCSR.from_dense(torch.tensor([[0.0, 2], [0, 0]], device=draw.device))
    b = torch.tensor([[math.nan] * 3, [1, 2, 3]], device=draw.device)
    assert bmm(a, b).tolist() == [[2, 4, 6], [0, 0, 0]]


@pytest.mark.per_device
@each_pair
def test_float16_sums_do_not_overflow_on_the_way(draw, pair):
    given = torch.tensor([[60000.0, 60000, -60000]]), torch.ones(3, 1)
    a, b = (
        BatchedCSR.from_dense(x) if kind == "csr" else x
        for kind, x in zip(pair.split("-"), (x.to(draw.device).half() for x in given), strict=True)
    )
    assert densified(bmm(a, b)).item() == 60000


@pytest.mark.per_device
@each_pair
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 6), (3, 6, 7)),
        ((3, 5, 6), (6, 7)),
        ((2, 1, 5, 6), (1, 3, 6, 7)),
        ((2, 1, 2, 1, 2, 2, 3, 4), (1, 2, 2, 1, 1, 2, 4, 3)),
        ((0, 5, 6), (1, 6, 7)),
        ((1, 5, 6), (0, 6, 7)),
        ((2, 0, 6), (2, 6, 7)),
        ((2, 5, 0), (2, 0, 7)),
        ((2, 5, 6), (2, 6, 0)),
        ((1, 1), (1, 1)),
    ],
    ids=str,
)
def test_shapes(draw, pair, a_shape, b_shape):
    check_product(draw, *operands(draw, pair, a_shape, b_shape, torch.float32, density=0.6))


@pytest.mark.per_device
@each_pair
def test_empty_items_and_results(draw, pair):
    lengths = [0] * 6 + [3] * 6 + [0] * 6
    check_product(draw, *operands(draw, pair, (3, 6, 6), (3, 6, 6), lengths=lengths))
    check_product(draw, *operands(draw, pair, (3, 6, 6), (3, 6, 6), density=0))


@pytest.mark.per_device
@pytest.mark.parametrize("pair", ["csr-dense", "dense-csr"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "broadcast"])
def test_dense_layouts(draw, pair, layout):
    def arrange(x):
        if isinstance(x, BatchedCSR):
            return x
        return x[:1, :, :1].expand_as(x) if layout == "broadcast" else LAYOUTS[layout](x)

    check_product(draw, *map(arrange, operands(draw, pair, (2, 2, 9, 16), (2, 2, 16, 24))))


@pytest.mark.per_device
@each_pair
def test_sparse_strides_index_types_and_slack(draw, pair):
    def arrange(x):
        if not isinstance(x, BatchedCSR):
            return x
        columns = torch.cat([x.columns, x.columns.new_full((3,), -7)]).long()
        values = torch.cat([x.values.detach(), x.values.new_full((3,), math.nan)])
        parts = (x.row_offsets.int(), columns, values)
        return BatchedCSR(*(LAYOUTS["every-other"](each) for each in parts), x.shape)

    check_product(draw, *map(arrange, operands(draw, pair, (2, 9, 16), (2, 16, 24), messy=True)))


@pytest.mark.per_device
@each_pair
def test_a_gradient_with_zero_strides(draw, pair):
    a, b = operands(draw, pair, (2, 9, 16), (2, 16, 24))
    leaves = [stored(each).requires_grad_() for each in (a, b)]
    out = stored(bmm(a, b))
    expected = torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(out.sum(), leaves), expected))


@pytest.mark.per_device
@each_pair
def test_both_passes_are_deterministic(draw, pair):
    lengths = [700, 90, 3] * 2
    a = random_csr(draw, 6, 300, lengths=lengths, messy=True, dtype=torch.float32)
    width = 20_000 if pair == "csr-csr" else 16
    b = random_csr(draw, 300, 16, density=0.5, dtype=torch.float32)
    b = BatchedCSR(b.row_offsets, b.columns, b.values, (300, width))
    if pair != "csr-csr":
        dense = b.to_dense().detach().requires_grad_()
        a, b = (a, dense) if pair == "csr-dense" else (dense.mT, a.mT)

    def run():
        out = stored(bmm(a, b))
        return out, *torch.autograd.grad(out.square().sum(), [stored(a), stored(b)])

    first = run()
    for _ in range(3):
        assert all(map(torch.equal, run(), first))


@pytest.mark.per_device
@pytest.mark.parametrize("shapes", [[(2, 5, 6), (2, 6, 7)], [(5, 6), (2, 1, 6, 7)]], ids=str)
def test_two_dense_operands(draw, shapes):
    check_product(draw, *(draw.normal(*shape) for shape in shapes))


@pytest.mark.per_device
def test_a_chain_through_transposes(draw):
    x = (draw.normal(2, 12, 9, dtype=torch.float32).relu()).requires_grad_()
    v = draw.normal(2, 12, 5, dtype=torch.float32)
    sparse = BatchedCSR.from_dense(x)
    out = bmm(bmm(sparse, sparse.mT), v)
    exact = x.detach().double().requires_grad_()
    expected = exact @ exact.mT @ v.double()
    assert_accurate("out", out, expected)
    (found,), (wanted,) = (
        torch.autograd.grad(y.sum(), z) for y, z in [(out, x), (expected, exact)]
    )
    assert_accurate("gradient", found, wanted * (x != 0), gradient=True)


@pytest.mark.per_device
@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", "40"))))
def test_random_calls(family, seed):
    choose = random.Random(seed)
    draw = Source(family.device, choose.choice(types_of(family)), seed)
    batch = [choose.randint(1, 3) for _ in range(choose.randint(0, 2))]
    rows, inner, width = (choose.choice([7, 12, 33, 65]) for _ in range(3))

    def operand(kind, *sides):
        shape = (*(choose.choice([size, size, 1]) for size in batch), *sides)
        if kind == "dense":
            return LAYOUTS[choose.choice(list(LAYOUTS))](draw.normal(*shape))
        density, messy = choose.choice([0.15, 0.4, 1]), choose.random() < 0.4
        return random_csr(draw, *shape, density=density, messy=messy)

    left, right = choose.choice(PAIRS).split("-")
    check_product(draw, operand(left, rows, inner), operand(right, inner, width))
