"""BatchedCSR and sparse.bmm: bad input, explain, and their manners towards PyTorch."""

import inspect
import os
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attentile
from attentile.sparse import BatchedCSR, _csr_calls, bmm
from attentile.sparse._csr import as_operand
from attentile.sparse._csr_matrix import arguments_of
from support.accuracy import assert_accurate
from support.csr import (
    assert_coalesced,
    check_product,
    densified,
    each_pair,
    operands,
    random_csr,
    stored,
)
from support.poison import poisoned_allocations
from support.watchers import Recorder

pytestmark = [pytest.mark.per_device, pytest.mark.filterwarnings("ignore:Sparse")]


def test_signatures():
    functions = (bmm, BatchedCSR.from_dense, BatchedCSR.from_torch, BatchedCSR)
    assert [list(inspect.signature(each).parameters) for each in functions] == [
        ["a", "b"],
        ["x"],
        ["tensor_or_list"],
        ["row_offsets", "columns", "values", "shape", "coalesced"],
    ]


# Offsets and columns of a 3 x 3 matrix whose last row is sound, and what is wrong with them.
BAD_INDICES = {
    "column too large": ([0, 2, 3, 4], [0, 3, 1, 2], "column index 3 in row 0 of item 0"),
    "negative column": ([0, 2, 3, 4], [0, 1, -1, 2], "column index -1 in row 1"),
    "column past 32 bits": ([0, 2, 3, 4], [2**32, 1, 1, 2], "column index 4294967296"),
    "decreasing offsets": ([0, 4, 3, 4], [0, 1, 2, 2], "go from 4 to 3 in row 1"),
    "offset past the end": ([0, 10**9, 3, 4], [0, 1, 2, 2], "go from 0 to 1000000000"),
    "negative offset": ([0, -(10**9), 3, 4], [0, 1, 2, 2], "go from 0 to -1000000000"),
}
each_fault = pytest.mark.parametrize("fault", BAD_INDICES)


def _bad(draw, fault):
    offsets, columns, message = BAD_INDICES[fault]
    parts = (torch.tensor(each, device=draw.device) for each in (offsets, columns, [1.0] * 4))
    return BatchedCSR(*parts, (3, 3)), message


@each_fault
def test_a_call_with_a_sparse_result_refuses_bad_indices(draw, fault):
    bad, message = _bad(draw, fault)
    good = BatchedCSR.from_dense(torch.ones(3, 3, device=draw.device))
    tensor = torch.sparse_csr_tensor(bad.row_offsets, bad.columns, bad.values, (3, 3))
    for call in (
        lambda: bmm(bad, good),
        lambda: bmm(good, bad),
        lambda: bad.mT,
        bad.to_torch,
        BatchedCSR(bad.row_offsets, bad.columns, bad.values, (3, 3), coalesced=True).to_torch,
        lambda: BatchedCSR.from_torch(tensor),
        lambda: BatchedCSR.from_torch([tensor, tensor]),
    ):
        with poisoned_allocations(expected=False), pytest.raises(ValueError, match=message):
            call()


@each_fault
def test_a_call_with_a_dense_result_refuses_or_spoils(family, draw, fault, monkeypatch):
    bad, message = _bad(draw, fault)
    ones = torch.ones(3, 3, device=draw.device, requires_grad=True)
    bad.values.requires_grad_()
    calls = (bad.to_dense, lambda: bmm(bad, ones), lambda: bmm(ones, bad))
    for call in calls if family.gpu else ():
        with poisoned_allocations():
            out = call()
            out.sum().backward()
        assert out.isnan().any()
        assert call is calls[2] or out[2].isfinite().all()
    monkeypatch.setenv("ATTENTILE_CHECK", "1")
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("width", [3, 600, 20_000])
@pytest.mark.parametrize("shift", [-1, 1])
def test_offsets_that_are_not_the_counted_ones(family, draw, width, shift):
    """Only a C caller can pass them."""
    a, b = operands(draw, "csr-csr", (3, 2), (2, width), torch.float32, density=1)
    offsets = torch.tensor([0, width + shift, 2 * width, 3 * width], device=draw.device)
    tensors, shapes = arguments_of([as_operand(a), as_operand(b)])
    inputs, call = [*tensors, offsets], (*shapes, 3 * width)
    fill = _csr_calls._OPERATIONS[2].sparse.fill.run
    with poisoned_allocations():
        if family.gpu:
            values = fill(inputs, call)[0].view(3, width)
            assert values[:2].isnan().all()
            assert torch.equal(values[2], bmm(a, b).to_dense()[2])
        else:
            with pytest.raises(ValueError, match="row_offsets do not fit the result"):
                fill(inputs, call)


@pytest.mark.parametrize("width", [3, 600, 20_000])
def test_a_result_with_strides(draw, width):
    a, b = operands(draw, "csr-csr", (3, 2), (2, width), torch.float32, density=0.8)
    packed = bmm(a, b)
    with poisoned_allocations(vector_stride=2):
        spread = bmm(a, b)
    assert spread.values.stride() == spread.columns.stride() == (2,)
    assert torch.equal(spread.columns, packed.columns)
    assert torch.equal(spread.values, packed.values)


def test_from_torch_refuses(draw):
    def coo(*indices, requires_grad=False):
        values = torch.ones(2, device=draw.device, requires_grad=requires_grad)
        return torch.sparse_coo_tensor(torch.tensor(indices).to(draw.device), values, (2, 3, 4))

    def csr(*pointers):
        values = torch.ones(2, device=draw.device)
        return torch.sparse_csr_tensor(draw.int32(pointers), draw.int32([0, 1]), values, (2, 2))

    eye = torch.eye(2, device=draw.device)
    for given, error, message in [
        (coo([0, 2], [0, 0], [0, 0]), ValueError, "entry 1 of a has index 2 on axis 0"),
        (coo([0, 0], [-1, 0], [0, 0]), ValueError, "index -1 on axis 1"),
        (coo([0, 0], [1, 0], [0, 4], requires_grad=True), ValueError, "index 4 on axis 2"),
        (csr(1, 1, 2), ValueError, "pointers of item 0 go from 1 to 2"),
        ([csr(0, 1, 2), csr(0, 1, 1)], ValueError, "pointers of item 1 go from 0 to 1"),
        (csr(0, 2), ValueError, "row pointers of shape"),
        ([], ValueError, "the list is empty"),
        ([eye.to_sparse(), eye[:1].to_sparse()], ValueError, "item 1 has shape"),
        ([eye.to_sparse(), eye.half().to_sparse()], TypeError, "item 1 has dtype"),
        ([eye[None].to_sparse()], ValueError, "item 0 has 3 axes"),
        (eye, TypeError, "torch.strided; expected a CSR or COO"),
        (eye.to_sparse_csc(), TypeError, "sparse_csc"),
        (eye.to_sparse(1), ValueError, "1 dense axes"),
        (eye[0].to_sparse(), ValueError, "has 1 axes"),
        (eye.int().to_sparse(), TypeError, "has type int32"),
    ]:
        with pytest.raises(error, match=message):
            BatchedCSR.from_torch(given)


@each_pair
def test_operands_must_fit(draw, pair):
    with pytest.raises(ValueError, match=r"a has batch shape \[2\] and b has \[3\]"):
        bmm(*operands(draw, pair, (2, 4, 5), (3, 5, 6)))
    with pytest.raises(ValueError, match="a has 5 columns and b has 4 rows"):
        bmm(*operands(draw, pair, (4, 5), (4, 6)))
    a, b = operands(draw, pair, (4, 5), (5, 6), torch.float32)
    with pytest.raises(TypeError, match=r"float16 and a(\.values)? has float32"):
        bmm(a, b.to(torch.float16))
    with pytest.raises(ValueError, match="b is on meta"):
        bmm(a, b.to("meta"))
    with pytest.raises(TypeError, match="b is of type list"):
        bmm(a, [1])
    with pytest.raises(ValueError, match=r"b has shape \[5\]"):
        bmm(a, draw.normal(5))


def test_the_parts_must_fit(draw):
    offsets, columns, values = draw.int32([0, 1]), draw.int32([0]), draw.normal(1)
    with pytest.raises(ValueError, match=r"row_offsets has shape \[2\]; expected \[3\]"):
        BatchedCSR(offsets, columns, values, (2, 2)).to_dense()
    with pytest.raises(ValueError, match="one axis of the same size"):
        BatchedCSR(offsets, offsets, values, (1, 2))
    with pytest.raises(ValueError, match=r"shape is \[2\]"):
        BatchedCSR(offsets, columns, values, (2,))
    with pytest.raises(TypeError, match="columns has type"):
        BatchedCSR(offsets, values, values, (1, 2)).to_dense()
    with pytest.raises(ValueError, match="start at 1"):
        _ = BatchedCSR(draw.int32([1, 1]), columns, values, (1, 2)).mT
    with pytest.raises(ValueError, match="expected at least 2 axes"):
        BatchedCSR.from_dense(values)


def test_a_result_too_wide_for_int32(draw):
    with pytest.raises(ValueError, match="2147483648 columns; the limit of int32"):
        BatchedCSR.from_dense(draw.normal(1, 1).expand(1, 2**31))


@pytest.mark.per_device("cpu")
def test_a_result_too_large_for_memory(draw, monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**20, "SC_PAGE_SIZE": 4096}.get)
    column = BatchedCSR.from_dense(torch.ones(70_000, 1))
    with pytest.raises(MemoryError, match="has 4900000000 entries"):
        bmm(column, column.mT)


def test_the_workspace_does_not_grow_with_the_products(draw, set_threads):
    set_threads(2)  # each has a row of its own
    a, b = operands(draw, "csr-csr", (40, 100), (100, 40), torch.float32, density=1)
    with poisoned_allocations() as sizes:
        bmm(a, b)
    assert max(sizes) < 40 * 100 * 40


@each_pair
def test_explain(family, draw, pair):
    a, b = operands(draw, pair, (2, 8, 16), (2, 16, 8))
    with poisoned_allocations(expected=False) as sizes:
        text = attentile.explain(bmm, a, b)
    assert not sizes
    assert text.count("kernel:") == (3 if pair == "csr-csr" else 2)
    assert ("kernel: sm80" in text) == family.gpu
    assert ("accumulators" in text) == (pair == "csr-csr")
    assert ("copy: a" in text) == (pair == "dense-csr")


def test_explain_a_chain_of_conversions(draw):
    text = attentile.explain(lambda x: BatchedCSR.from_dense(x).mT.to_dense(), draw.normal(3, 4))
    for words in ("count each row's nonzeros", "into the transpose", "write dense rows"):
        assert words in text


@each_pair
def test_autocast(draw, pair):
    a, b = operands(draw, pair, (8, 16), (16, 8), torch.float32)
    with torch.autocast(draw.device, torch.bfloat16):
        out = bmm(a, b)
    assert torch.equal(stored(out), stored(bmm(a.to(torch.bfloat16), b.to(torch.bfloat16))))


@each_pair
def test_checkpointing(draw, pair):
    a, b = operands(draw, pair, (8, 16), (16, 8), torch.float32)
    leaves = [stored(each).requires_grad_() for each in (a, b)]

    def loss():
        return stored(bmm(a, b)).square().sum()

    expected = torch.autograd.grad(loss(), leaves)
    found = torch.autograd.grad(checkpoint(loss, use_reentrant=False), leaves)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("pair", ["csr-dense", "dense-csr"])
def test_as_an_operator(draw, pair):
    with Recorder() as recorder:
        check_product(draw, *operands(draw, pair, (2, 8, 16), (16, 8)))
    assert "attentile.csr_bmm_backward.default" in dict(recorder.calls)


@pytest.mark.slow
def test_compile(draw):
    matrix = random_csr(draw, 2, 8, 8, dtype=torch.float32)
    x = draw.like(matrix.to_dense()).requires_grad_()

    def dense_results(matrix, x):
        return bmm(bmm(matrix.with_values(matrix.values.exp()), x), matrix) + matrix.to_dense()

    def sparse_results(matrix, x):
        return bmm(bmm(matrix, BatchedCSR.from_dense(x.relu())).mT, x)

    for function, whole in ((dense_results, True), (sparse_results, False)):
        compiled = torch.compile(function, fullgraph=whole, backend="aot_eager")
        outs = [each(matrix, x) for each in (function, compiled)]
        gradients = [torch.autograd.grad(out.sum(), [matrix.values, x]) for out in outs]
        torch.testing.assert_close((outs[1], gradients[1]), (outs[0], gradients[0]))


@pytest.mark.per_device("cpu")
@each_pair
def test_pytorchs_operators_where_there_is_no_kernel(draw, pair):
    a, b = operands(draw, pair, (3, 1, 5, 6), (2, 6, 7), torch.float64, messy=True)
    sparse = b if pair == "dense-csr" else a
    x = densified(sparse)
    with mock.patch("attentile._native.operation.kernel_device", return_value=None):
        check_product(draw, a, b)
        assert "PyTorch's own operators" in attentile.explain(bmm, a, b)
        for matrix in (
            sparse.mT.mT,
            BatchedCSR.from_dense(x),
            BatchedCSR.from_torch(x.to_sparse()),
        ):
            assert_coalesced(matrix)
            assert_accurate("values", matrix.to_dense(), x)
        with pytest.raises(ValueError, match="column index 3"):
            _bad(draw, "column too large")[0].to_dense()


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_graph_captures_products_with_dense_results(draw):
    matrix, x = random_csr(draw, 2, 64, 64), draw.normal(2, 64, 64)
    with torch.no_grad():
        bmm(bmm(matrix.mT, x), matrix)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = bmm(bmm(matrix.mT, x), matrix)
        x.neg_()
        graph.replay()
        assert torch.equal(out, bmm(bmm(matrix.mT, x), matrix))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse")
def test_reading_pytorchs_tensor_only_breaks_the_graph():
    tensor, x = torch.eye(2).to_sparse_csr(), torch.ones(2, 3)
    compiled = torch.compile(lambda x: bmm(BatchedCSR.from_torch(tensor), x * 2), backend="eager")
    assert torch.equal(compiled(x), x * 2)
