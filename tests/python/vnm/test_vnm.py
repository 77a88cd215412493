"""V:N:M matrices: pruning, and every product in which one takes part."""

import itertools
import math
import os
import random
import re

import pytest
import torch

import attentile
from attentile._native.library import kernel_families
from attentile.sparse import VNM, BatchedCSR, bmm
from support.accuracy import assert_accurate
from support.families import each_type
from support.poison import poisoned_allocations
from support.sparse_oracles import vnm_mask
from support.tensors import LAYOUTS, Source, leaves, padded_with_nan
from support.watchers import use_pytorchs_operators

HOPPER = "sm90" in kernel_families()


def _require(family, dtype):
    if family.gpu and dtype == torch.float64:
        pytest.skip("PyTorch's own operators take float64 on a GPU")


def _operand(x, form):
    """Returns the operand and its float64 formula. `form` is (v, m, transposed), or None."""
    exact = x.detach().double().requires_grad_()
    if form is None:
        return x, exact, exact
    v, m, transposed = form
    stored, formula = (x.mT, exact.mT) if transposed else (x, exact)
    sparse, formula = VNM.from_dense(stored, v, 2, m), formula * vnm_mask(stored, v, m)
    return (sparse.mT, exact, formula.mT) if transposed else (sparse, exact, formula)


def check_product(draw, x, y, x_form, y_form, *, gradients=True, layout=None):
    x, y = leaves(x, y)
    with poisoned_allocations():
        (a, exact_x, dense_a), (b, exact_y, dense_b) = _operand(x, x_form), _operand(y, y_form)
        out, expected = bmm(a, b), dense_a @ dense_b
        assert out.dtype == x.dtype
        assert out.is_contiguous()
        assert_accurate("out", out, expected)
        if not gradients:
            return
        grad = LAYOUTS[layout or "contiguous"](draw.like(out))
        found = torch.autograd.grad(out, (x, y), grad)
    exact = torch.autograd.grad(expected, (exact_x, exact_y), grad.double())
    for name, actual, wanted in zip("xy", found, exact, strict=True):
        assert_accurate(f"the gradient of {name}", actual, wanted, gradient=True)


@pytest.mark.per_device
@each_type()
@pytest.mark.parametrize(
    ("shape", "v", "m"),
    [
        ((2, 70, 131), 32, 4),
        ((130, 101), 64, 10),
        ((3, 1, 33, 202), 128, 100),
        ((5, 3), 2, 7),
        ((9, 1), 1 << 62, 1 << 62),
    ],
)
def test_pruning_keeps_the_largest(family, draw, dtype, shape, v, m):
    _require(family, dtype)
    x = draw.normal(*shape, dtype=dtype)
    mask = vnm_mask(x, v, m)
    with poisoned_allocations():
        sparse = VNM.from_dense(x, v, 2, m)
        assert torch.equal(sparse.to_dense(), x * mask)
        assert torch.equal(sparse.mT.to_dense(), (x * mask).mT)
    assert torch.equal(sparse.values.flatten(), x[mask])
    assert (sparse.shape, sparse.mT.shape) == (x.shape, x.mT.shape)


@pytest.mark.per_device
def test_the_stored_format_is_kept_for_good(draw):
    x = torch.tensor([[1, 0, -7, 2, 6, 0, 3, 1, 2], [8, 1, 0, 5, 1, 0, 0, 4, -5.0]])
    sparse = VNM.from_dense(x.to(draw.device), 2, 2, 6)
    assert sparse.columns.tolist() == [[0, 2, 3, 4, 6, 7, 8]]
    assert sparse.positions.tolist() == [[0b1000_1101], [0b1001_1000]]
    assert sparse.values.tolist() == [[-7, 6, 3, 2], [8, 5, 4, -5]]


@pytest.mark.per_device
@each_type((torch.float16, torch.bfloat16, torch.float32))
def test_pruning_ties_tiny_values_and_nan(draw, dtype):
    x = draw.integers(-2, 3, 40, 90).to(dtype)
    x[:8] *= 2**-22  # subnormal in float16
    x[9, 17], x[30, 4], x[31, 5] = math.nan, math.inf, math.nan
    dense = VNM.from_dense(x, 8, 2, 9).to_dense()
    torch.testing.assert_close(dense, x.where(vnm_mask(x, 8, 9), 0), rtol=0, atol=0, equal_nan=True)
    assert dense.isnan().sum() == 2


@each_type()
@pytest.mark.parametrize(("v", "m"), [(32, 4), (32, 7), (64, 20), (128, 8), (5, 6)])
def test_times_dense(family, draw, dtype, v, m):
    _require(family, dtype)
    x, y = draw.normal(150, 18 * m + 1, dtype=dtype), draw.normal(18 * m + 1, 141, dtype=dtype)
    check_product(draw, x, y, (v, m, False), None, gradients=dtype == family.dtype)


@pytest.mark.gpu
def test_tiles_of_many_shapes_over_a_long_sum(family, draw):
    batch = 132 if family.device == "cuda" else 3  # large tiles are only chosen to fill the card
    tiles = set()
    for rows, columns, v, m in [
        (248, 504, 256, 4),
        (248, 504, 128, 5),
        (248, 120, 128, 4),
        (184, 504, 64, 6),
        (184, 120, 64, 5),
        (88, 120, 32, 5),
    ]:
        # An odd number of steps in rows of words, or an even number in rows of vectors.
        depth = (142 if m == 5 else 160) * m
        x, y = draw.normal(rows, depth).bfloat16(), draw.normal(batch, depth, columns).bfloat16()
        text = attentile.explain(bmm, VNM.from_dense(x, v, 2, m), y)
        tiles.update(re.findall(r"tiles: (\d+ x \d+)", text))
        check_product(draw, x, y, (v, m, False), None, gradients=False)
    assert len(tiles) > 2, "these sizes no longer reach different tiles"


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("m", [4, 8])
@pytest.mark.parametrize("groups", [64, 66], ids=["vectors", "words"])
@pytest.mark.parametrize("tokens", [5, 136])
def test_a_linear_layer(draw, m, groups, tokens):
    x, weight = draw.normal(2, tokens, groups * m).half(), draw.normal(200, groups * m).half()
    text = attentile.explain(bmm, x, VNM.from_dense(weight, 128, 2, m).mT)
    assert ("kernel: sm90" in text) == HOPPER
    assert not HOPPER or ("copy:" in text) == (m != 4)
    check_product(draw, x, weight.mT, None, (128, m, True))


@pytest.mark.card
@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("linear", [False, True])
def test_blocks_in_pairs_share_the_dense_operand(draw, linear):
    """The last pair has an idle block, and the last tiles lack some boxes."""
    x, y = draw.normal(1096, 456).bfloat16(), draw.normal(3, 456, 2120).bfloat16()
    text = attentile.explain(bmm, VNM.from_dense(x, 128, 2, 4), y)
    assert ("in pairs" in text) == HOPPER
    if linear:
        check_product(draw, y.mT.contiguous(), x.mT, None, (128, 4, True))
    else:
        check_product(draw, x, y, (128, 4, False), None)


@pytest.mark.per_device("cuda")
def test_the_gradient_of_values_takes_only_the_kept_columns(draw):
    x, y = leaves(draw.normal(2, 150, 1610).bfloat16(), draw.normal(2, 1610, 75).bfloat16())
    check_product(draw, x, y, (64, 20, False), None)
    a = VNM.from_dense(x, 64, 2, 20)
    text = attentile.explain(bmm, a, y)
    assert ("the columns that its blocks keep" in text) == HOPPER
    a.columns[1, 2, 9] = 1 << 30
    (found,) = torch.autograd.grad(bmm(a, y), a.values, draw.normal(2, 150, 75).bfloat16())
    assert found[1, 128:, 4:6].isnan().sum() == found.isnan().sum() > 0


@pytest.mark.per_device("cuda")
def test_the_padding_after_a_dense_row_is_not_read(draw):
    x, weight = draw.normal(70, 61), draw.normal(130, 61)
    out = bmm(padded_with_nan(x), VNM.from_dense(weight, 128, 2, 4).mT)
    assert_accurate("out", out, x.double() @ (weight.double() * vnm_mask(weight, 128, 4)).mT)


@pytest.mark.per_device("cuda")
def test_an_empty_sum_in_many_tiles(draw):
    x, y = draw.normal(2000 if draw.device == "cuda" else 60, 1, 0), draw.normal(0, 8)
    with poisoned_allocations():
        assert not bmm(VNM.from_dense(x.half(), 64, 2, 8), y.half()).any()


PLAIN, FLIPPED = (32, 6, False), (64, 9, True)


@pytest.mark.parametrize(
    "forms", [each for each in itertools.product([None, PLAIN, FLIPPED], repeat=2) if any(each)]
)
def test_every_pair_of_operands(draw, forms):
    check_product(draw, draw.normal(2, 72, 83), draw.normal(2, 83, 56), *forms)


@pytest.mark.per_device
@pytest.mark.parametrize(
    ("x_batch", "y_batch"), [((), (3,)), ((2, 3), ()), ((2, 1, 2), (3, 1)), ((1,) * 6, (2,))]
)
def test_batches_broadcast(draw, x_batch, y_batch):
    x, y = draw.normal(*x_batch, 20, 30), draw.normal(*y_batch, 30, 16)
    for forms in ((PLAIN, None), (None, FLIPPED), (PLAIN, PLAIN)):
        check_product(draw, x, y, *forms)


@pytest.mark.per_device
@pytest.mark.parametrize("shared", ["sparse", "dense"])
def test_float16_gradients_do_not_overflow_in_a_sum_over_the_batch(draw, shared):
    """Two items give 80,000 and -79,872."""
    one = torch.ones(4, 4, dtype=torch.float16, device=draw.device)
    batch = torch.stack([one * 20_000, one * -19_968])
    (one,) = leaves(one)
    if shared == "sparse":
        out = bmm(VNM.from_dense(one, 32, 2, 4), batch)
        expected = [[128, 128, 0, 0]] * 4
    else:
        out = bmm(VNM.from_dense(batch, 32, 2, 4), one)
        expected = [[128] * 4] * 2 + [[0] * 4] * 2
    (found,) = torch.autograd.grad(out, one, torch.ones_like(out))
    assert found.tolist() == expected


@pytest.mark.per_device
def test_a_shared_weight_gets_one_gradient_for_the_whole_batch(draw):
    (x,) = leaves(draw.normal(128, 128))
    out = bmm(VNM.from_dense(x, 32, 2, 4), draw.normal(16, 128, 2))
    with poisoned_allocations() as sizes:
        torch.autograd.grad(out, x, torch.ones_like(out))
    assert max(sizes) < 16 * x.nbytes // 2


@pytest.mark.per_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(draw, layout):
    lay = LAYOUTS[layout]
    x, y = lay(draw.normal(2, 2, 40, 48)), lay(draw.normal(2, 2, 48, 24))
    check_product(draw, x, y, PLAIN, None, layout=layout)
    a = VNM.from_dense(x, 32, 2, 6)
    scattered = VNM(lay(a.values), lay(a.positions), lay(a.columns), 48, 32, 2, 6)
    assert torch.equal(bmm(scattered, y), bmm(a, y))
    assert torch.equal(scattered.to_dense(), a.to_dense())


@pytest.mark.parametrize("sizes", [(0, 5, 8, 3), (2, 0, 8, 3), (2, 5, 0, 3), (2, 5, 8, 0)])
def test_empty_sizes(draw, sizes):
    batch, rows, depth, columns = sizes
    x, y = draw.normal(batch, rows, depth), draw.normal(batch, depth, columns)
    for forms in ((PLAIN, None), (None, PLAIN), (PLAIN, FLIPPED)):
        check_product(draw, x, y, *forms)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", 8))))
def test_random_products(family, seed):
    chance = random.Random(f"{family.name} {seed}")
    dtypes = [each for each in family.dtypes if not family.gpu or each != torch.float64]
    draw = Source(family.device, chance.choice(dtypes), seed)
    rows, depth, columns = (chance.randint(6, 140 if family.gpu else 330) for _ in range(3))
    forms = [
        (
            chance.choice([3, 32, 64, 128, 300]),
            chance.choice([4, 5, 8, 13, 70]),
            chance.random() < 0.4,
        )
        for _ in range(2)
    ]
    if chance.random() < 0.6:
        forms[chance.randrange(2)] = None
    x, y = (
        LAYOUTS[chance.choice(list(LAYOUTS))](draw.normal(chance.randint(1, 2), *size))
        for size in ((rows, depth), (depth, columns))
    )
    check_product(draw, x, y, *forms, layout=chance.choice(list(LAYOUTS)))


@pytest.mark.per_device
def test_float32_over_a_long_sum(draw):
    x, y = draw.normal(8, 12288, dtype=torch.float32), draw.normal(12288, 8, dtype=torch.float32)
    a = VNM.from_dense(x, 32, 2, 4)
    assert_accurate("out", bmm(a, y), a.to_dense().double() @ y.double())


def test_chained_layers_take_a_transposed_activation(draw):
    first, second = (VNM.from_dense(draw.normal(64, 64), 64, 2, 4) for _ in range(2))
    hidden = bmm(first, draw.normal(24, 64).mT).mT
    assert_accurate("out", bmm(hidden, second.mT), hidden.double() @ second.to_dense().double().mT)
    assert_accurate("out", bmm(second, hidden.mT), second.to_dense().double() @ hidden.double().mT)


def test_what_no_block_gathers_is_never_read(draw):
    x, y = draw.normal(64, 50), draw.normal(50, 16)
    x[:, 3] = x[:, 48] = 0
    a = VNM.from_dense(x, 64, 2, 10)
    expected = a.to_dense().double() @ y.double()
    y[3] = y[48] = math.nan
    a.positions[:, -1] |= -1 << 20  # past the last group
    assert_accurate("out", bmm(a, y), expected)
    a.values[7, 2] = math.nan
    assert bmm(a, y).isnan().all(-1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(
    ("tensor", "place", "value", "rows"),
    [
        ("columns", (1, 5), 1 << 30, range(64, 70)),
        ("columns", (0, 0), -1, range(64)),
        ("columns", (0, 3), 0, range(64)),
        ("columns", (1, 9), 18, range(64, 70)),
        ("positions", (9, 0), 0, [9]),
        ("positions", (66, 0), 0xC44, [66]),
        ("positions", (3, 0), 0x844, [3]),
    ],
)
def test_bad_patterns(family, draw, monkeypatch, tensor, place, value, rows):
    a, y = VNM.from_dense(draw.normal(70, 18), 64, 2, 8), draw.normal(18, 8)
    getattr(a, tensor)[place] = value
    if family.gpu:
        assert bmm(a, y).isnan().any(-1).nonzero().flatten().tolist() == list(rows)
        spoiled = a.to_dense().isnan().any(-1).nonzero().flatten().tolist()
        assert spoiled
        assert set(spoiled) <= set(rows)
        monkeypatch.setenv("ATTENTILE_CHECK", "1")
    for call in (lambda: bmm(a, y), a.to_dense):
        with pytest.raises(ValueError, match=rf"\.{tensor} holds .* row {place[0]}; expected"):
            call()


@pytest.mark.per_device
def test_errors(draw):
    x = draw.normal(2, 8, 16)
    a = VNM.from_dense(x, 32, 2, 8)
    for kind, words, call in [
        (ValueError, "n is 1; expected 2", lambda: VNM.from_dense(x, 32, 1, 4)),
        (ValueError, "m is 3", lambda: VNM.from_dense(x, 32, 2, 3)),
        (ValueError, "v is 0", lambda: VNM.from_dense(x, 0, 2, 4)),
        (TypeError, "v is of type float", lambda: VNM.from_dense(x, 32.0, 2, 4)),
        (TypeError, "int32", lambda: VNM.from_dense(x.int(), 32, 2, 4)),
        (ValueError, r"x has shape \[16\]", lambda: VNM.from_dense(x[0, 0], 32, 2, 4)),
        (ValueError, "a has 16 columns and b has 8 rows", lambda: bmm(a, x)),
        (ValueError, r"batch shape \[2\] and b has \[3\]", lambda: bmm(a, draw.normal(3, 16, 2))),
        (TypeError, "must have the same type", lambda: bmm(a, x.mT.half())),
        (ValueError, r"expected matrices of \[8, 4\]", lambda: a.with_values(x)),
        (ValueError, "width is -1", lambda: VNM(a.values, a.positions, a.columns, -1, 32, 2, 8)),
        (
            ValueError,
            "source.columns has shape",
            VNM(a.values, a.positions, a.columns, 16, 4, 2, 8).to_dense,
        ),
    ]:
        with pytest.raises(kind, match=words):
            call()


@pytest.mark.per_device
def test_training_the_values(draw):
    pattern, x = VNM.from_dense(draw.normal(40, 24), 32, 2, 8), draw.normal(2, 9, 24)
    (values,) = leaves(pattern.values)
    weight = pattern.with_values(values)
    (bmm(x, weight.mT).sum() + weight.to_dense().sum()).backward()
    expected = (x.double().sum((0, 1)) + 1).expand(40, -1)[pattern.to_dense() != 0]
    assert_accurate("the gradient of values", values.grad.flatten(), expected, gradient=True)


@pytest.mark.per_device("cpu")
def test_second_derivatives(draw):
    pattern = VNM.from_dense(draw.normal(4, 8, dtype=torch.float64), 2, 2, 8)

    def layer(values, x):
        weight = pattern.with_values(values)
        return bmm(x, weight.mT).square(), weight.to_dense().square()

    inputs = leaves(pattern.values, draw.normal(2, 3, 8, dtype=torch.float64))
    assert torch.autograd.gradgradcheck(layer, inputs)


@pytest.mark.per_device
def test_compile_and_autocast(family, draw):
    def layer(x, w):
        sparse = VNM.from_dense(w, 32, 2, 8)
        return bmm(x, sparse.mT) + sparse.to_dense().sum()

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    results = []
    x, w = leaves(draw.normal(2, 9, 27), draw.normal(40, 27))
    for function in (layer, compiled):
        out = function(x, w)
        results.append((out, *torch.autograd.grad(out.square().sum(), (x, w))))
    assert all(map(torch.equal, *results))
    with torch.autocast(family.device, torch.float16):
        assert bmm(x.float(), VNM.from_dense(w.float(), 32, 2, 8).mT).dtype == torch.float16


def test_explain(family, draw):
    x, y = leaves(draw.normal(64, 32), draw.normal(32, 8))
    with poisoned_allocations(expected=False) as sizes:
        text = attentile.explain(lambda: bmm(VNM.from_dense(x, 64, 2, 8), y))
    assert not sizes
    assert text.count("operation: vnm_product") == 3
    assert f"kernel: {family.kernel}" in text
    assert "step: sparse x dense" in text


@pytest.mark.per_device("cpu")
def test_the_fallback_agrees(draw, monkeypatch):
    x, y = draw.integers(-3, 4, 2, 37, 43).double(), draw.normal(2, 43, 37, dtype=torch.float64)
    ours = VNM.from_dense(x, 8, 2, 7)
    use_pytorchs_operators(monkeypatch)
    assert "PyTorch's own operators" in attentile.explain(ours.to_dense)
    theirs = VNM.from_dense(x, 8, 2, 7)
    for name in ("values", "positions", "columns"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))
    check_product(draw, x, y, PLAIN, FLIPPED)


@pytest.mark.per_device
@pytest.mark.parametrize("csr_first", [False, True])
def test_with_csr(draw, csr_first):
    x, y = leaves(
        draw.normal(2, 40, 40), draw.normal(2, 40, 40) * draw.flags(2, 40, 40, chance=0.2)
    )
    a, exact_x, dense_a = _operand(x, PLAIN)
    (exact_y,) = leaves(y.double())
    b, dense_b = BatchedCSR.from_dense(y), exact_y * (y != 0)
    out, expected = (bmm(b, a), dense_b @ dense_a) if csr_first else (bmm(a, b), dense_a @ dense_b)
    assert_accurate("out", out, expected)
    found = torch.autograd.grad(out.sum(), (x, y))
    exact = torch.autograd.grad(expected.sum(), (exact_x, exact_y))
    for name, actual, wanted in zip("xy", found, exact, strict=True):
        assert_accurate(f"the gradient of {name}", actual, wanted, gradient=True)


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_graph_captures_pruning_and_products(draw):
    x, y = draw.normal(128, 512), draw.normal(512, 64)

    def call():
        return bmm(VNM.from_dense(x, 64, 2, 8), y)

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call()
    x.copy_(draw.like(x))
    graph.replay()
    assert torch.equal(captured, call())


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_offsets_past_32_bits(draw):
    a, y = VNM.from_dense(draw.normal(8, 5).bfloat16(), 32, 2, 5), draw.normal(5, 8).bfloat16()
    far = y.new_empty_strided(y.shape, ((1 << 30) + 8, 1)).copy_(y)
    assert torch.equal(bmm(a, far), bmm(a, y))
