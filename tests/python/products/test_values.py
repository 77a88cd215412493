"""The values of attention_scores, triangular_matmul and batched_matmul, on every kernel family."""

import math
import os
import random
import re

import pytest
import torch

from attentile import attention_scores, batched_matmul, explain, triangular_matmul
from attentile._products import blas
from support.accuracy import assert_accurate
from support.families import each_type
from support.products import above, check, scores_formula, spoiled_above, triangular_formula
from support.tensors import LAYOUTS, Source, leaves

SEEDS = int(os.environ.get("ATTENTILE_TEST_SEEDS", "45"))


@pytest.fixture(autouse=True)
def _own_kernels(monkeypatch):
    monkeypatch.setattr(blas, "suits", lambda tensors: False)


def _drawing(family, dtype):
    if family.gpu and dtype == torch.float64:
        pytest.skip("PyTorch's own operators take float64 on a GPU")
    return Source(family.device, dtype)


@each_type()
@pytest.mark.parametrize("feature_map", [None, "relu", "elu+1"])
def test_scores(family, dtype, feature_map):
    q, k, _ = _drawing(family, dtype).qkv(136, 200, batch=(), features=40)
    check(attention_scores, q, k, feature_map=feature_map)
    check(attention_scores, q, k, feature_map=feature_map, causal=True, scale=-0.3)


@each_type()
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(264, 264), (40, 200), (200, 40)])
def test_triangular_matmul_ignores_the_upper_triangle(family, dtype, transpose, rows, columns):
    draw = _drawing(family, dtype)
    p, v = draw.normal(2, rows, columns), draw.normal(1, rows if transpose else columns, 72)
    clean = check(triangular_matmul, p, v, transpose=transpose)
    spoiled = check(triangular_matmul, spoiled_above(p), v, transpose=transpose)
    assert all(map(torch.equal, clean, spoiled))
    assert not spoiled[1][..., above(p)].any()


@pytest.mark.parametrize("fill", [None, 0.0, -2.5, -math.inf])
@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (1, 70), (150, 24), (33, 331)])
def test_fill(draw, fill, queries, keys):
    q, k, _ = draw.qkv(queries, keys, batch=(), heads=(1, 1), features=16)
    out, _, _ = check(attention_scores, q, k, causal=True, fill=fill)
    assert (out[..., above(out)] == (fill or 0)).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_inputs_gradients_and_out(draw, layout):
    arrange = LAYOUTS[layout]
    q, k, v = map(arrange, draw.qkv(72, 136, heads=(2, 1), features=24))
    p = arrange(spoiled_above(draw.normal(2, 2, 72, 136)))
    calls = [
        (attention_scores, (q, k), {"causal": True, "feature_map": "elu+1"}),
        (attention_scores, (q, k), {}),
        (triangular_matmul, (p, v), {}),
        (triangular_matmul, (p, q), {"transpose": True}),
    ]
    for function, inputs, options in calls:
        result, _, _ = check(function, *inputs, grad_layout=arrange, **options)
        out = arrange(torch.full_like(result, math.nan))
        assert function(*inputs, **options, out=out) is out
        assert_accurate("out", out, result)
        storage = out.new_empty(0).set_(out.untyped_storage())
        assert storage.isnan().sum() == storage.numel() - out.numel()


@pytest.mark.parametrize(
    ("x", "y", "contracting", "batching"),
    [
        ((2, 40, 3, 16), (2, 24, 3, 16), (3, 3), ((0, 2), (0, 2))),
        ((2, 3, 40, 24), (2, 24, 3, 16), (-1, 1), ((0, 1), (0, -2))),
        ((16, 40, 5), (24, 16, 5), (0, 1), ((2,), (2,))),  # batch innermost
        ((3, 2, 9, 8), (8, 2, 7, 3), (3, 0), ((1, 0), (1, 3))),
        ((1, 40, 32), (5, 32, 24), (-1, -2), None),
        ((2, 1, 32, 40), (3, 24, 32), (-2, -1), None),
        ((40, 32), (32, 24), (1, 0), ((), ())),
        ((2, 1, 2, 1, 2, 1, 5, 8), (1, 2, 1, 2, 1, 2, 8, 3), (-1, -2), None),
    ],
)
def test_batched_matmul(draw, x, y, contracting, batching):
    inputs = draw.normal(*x), draw.normal(*y)
    check(batched_matmul, *inputs, contracting_dims=contracting, batching_dims=batching)


@pytest.mark.parametrize(
    ("q", "k"),
    [
        ((0, 4, 5, 8), (1, 2, 7, 8)),
        ((2, 0, 5, 8), (2, 2, 7, 8)),
        ((2, 0, 5, 8), (2, 0, 7, 8)),
        ((4, 0, 8), (2, 7, 8)),
        ((4, 5, 8), (2, 0, 8)),
        ((4, 5, 0), (2, 7, 0)),
        ((9, 8), (7, 8)),
        ((3, 9, 1), (7, 1)),
        ((3, 1, 4, 9, 8), (2, 2, 1, 8)),
    ],
)
def test_empty_and_broadcast_shapes(draw, q, k):
    q, k = draw.normal(*q), draw.normal(*k)
    p, _, _ = check(attention_scores, q, k, causal=True)
    check(triangular_matmul, draw.like(p), k)
    if k.dim() == 2 or q.shape[-3] == k.shape[-3]:
        check(batched_matmul, q, k, contracting_dims=(-1, -1))


@each_type([torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(51, 1301), (1301, 51), (7, 258)])
def test_sums_of_several_blocks_that_end_on_an_odd_term(family, dtype, rows, columns):
    draw = _drawing(family, dtype)
    # Rows of whole vectors, with NaN after their last element.
    padded = draw.normal(rows, columns + -columns % 8).fill_(math.nan)
    p = padded[:, :columns].copy_(spoiled_above(draw.normal(rows, columns)))
    check(triangular_matmul, p, draw.normal(columns, 65))
    check(triangular_matmul, p, draw.normal(rows, 65), transpose=True)


def test_zero_strides(draw):
    q, k, _ = draw.qkv(40, 72, batch=(), heads=(4, 1), features=16)
    check(attention_scores, q[:1, :1].expand_as(q), k[..., :1].expand_as(k))
    exact, inputs = leaves(q.double(), k.double()), leaves(q, k)
    expected = torch.autograd.grad(scores_formula(*exact, causal=True).sum(), exact)
    found = torch.autograd.grad(attention_scores(*inputs, causal=True).sum(), inputs)
    for actual, wanted in zip(found, expected, strict=True):
        assert_accurate("gradient", actual, wanted, gradient=True)


@pytest.mark.per_device
@each_type([torch.float32, torch.float16])
def test_long_sums_keep_their_accuracy(draw, dtype):
    # Positive terms, whose roundings do not cancel if they are biased.
    x, y = (draw.normal(8, 40_000, dtype=dtype).abs() for _ in range(2))
    assert_accurate("out", batched_matmul(x, y.T), x.double() @ y.double().T)


@pytest.mark.per_device("cpu")
@each_type([torch.float32, torch.bfloat16])
def test_the_bits_do_not_depend_on_the_threads(draw, dtype, set_threads):
    p, v = draw.normal(500, 1301, dtype=dtype), draw.normal(1301, 72, dtype=dtype)
    results = []
    for count in (1, 3):
        set_threads(count)
        results.append(check(triangular_matmul, p, v))
    assert all(map(torch.equal, *results))


def test_a_gradient_summed_over_many_heads(family, draw):
    q, k, _ = draw.qkv(70, 136, batch=(), heads=(24, 1), features=8)
    check(attention_scores, q, k, causal=True, feature_map="relu")
    parts = re.findall(r"parts of each sum (\d+)", explain(attention_scores, *leaves(q, k)))
    assert not family.gpu or max(map(int, parts)) > 1
    check(triangular_matmul, draw.normal(1, 1, 136, 136), draw.normal(32, 1, 136, 8))


@pytest.mark.parametrize("features", [16, 96, 192, 300])
def test_wide_results(draw, features):
    q, k, _ = draw.qkv(
        24, 2100 if features < 100 else 700, batch=(), heads=(4, 2), features=features
    )
    options = {"causal": True, "feature_map": "relu"}
    expected = scores_formula(q.double(), k.double(), **options)
    assert_accurate("out", attention_scores(q, k, **options), expected)


@pytest.mark.parametrize(
    ("size", "scale"), [(1e-15, 1e45), (1e15, -1e-45), (1.0, 0.0), (0.0, 1e300)]
)
def test_any_finite_scale(draw, size, scale):
    q, k = (draw.normal(20, 16, dtype=torch.float32) * size for _ in range(2))
    expected = scores_formula(q.double(), k.double(), scale=scale)
    assert_accurate("out", attention_scores(q, k, scale=scale), expected)


def test_the_range_of_each_type(draw):
    # The sums pass float16's largest number before they are scaled.
    q = draw.normal(20, 64, dtype=torch.float16) * 200
    check(attention_scores, q, q.clone(), scale=1e-3)
    # Each row and each term has a size of its own.
    sizes = 10.0 ** torch.linspace(-15, 15, 64, device=q.device)
    p, v = draw.normal(64, 64, dtype=torch.float32), draw.normal(64, 32, dtype=torch.float32)
    p, v = p * sizes * sizes[:, None], v / sizes[:, None]
    expected = triangular_formula(p.double(), v.double()) / sizes[:, None]
    assert_accurate("out", triangular_matmul(p, v) / sizes[:, None], expected)


@pytest.mark.parametrize("feature_map", [None, "relu", "elu+1"])
def test_a_visible_nan_reaches_its_results_alone(draw, feature_map):
    q, k = draw.normal(70, 24), draw.normal(90, 24)
    q[3, 5] = k[60, 23] = math.nan
    expected = scores_formula(q.double(), k.double(), causal=True).isnan()
    out = attention_scores(q, k, causal=True, feature_map=feature_map)
    assert torch.equal(out.isnan(), expected)
    assert torch.equal(triangular_matmul(out, draw.normal(90, 8)).isnan()[:, 0], expected.any(-1))


def _with_infinities(x):
    x[..., 3, 5], x[..., 40, 5], x[..., 41, 2] = math.inf, -math.inf, math.inf
    return x


def _assert_same_kinds(found, expected):
    assert expected.isinf().any()
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(found), kind(expected))
    finite = expected.isfinite()
    assert_accurate("the finite elements", found[finite], expected[finite], gradient=True)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("feature_map", [None, "relu", "elu+1"])
def test_infinities_stay_infinite(draw, dtype, feature_map):
    q, k, _ = draw.qkv(140, 70, batch=(2,), features=24, dtype=dtype)
    options = {"feature_map": feature_map, "scale": -0.5}
    spoiled = _with_infinities(k.clone())
    _assert_same_kinds(
        attention_scores(q, spoiled, causal=True, **options),
        scores_formula(q.double(), spoiled.double(), causal=True, **options),
    )
    grad_out = _with_infinities(draw.normal(*q.shape[:-1], 70, dtype=dtype))
    inputs, exact = leaves(q, k), leaves(q.double(), k.double())
    found = torch.autograd.grad(attention_scores(*inputs, **options), inputs, grad_out)
    expected = torch.autograd.grad(scores_formula(*exact, **options), exact, grad_out.double())
    for pair in zip(found, expected, strict=True):
        _assert_same_kinds(*pair)


@each_type((torch.float32, torch.bfloat16))
def test_an_infinity_outlasts_a_long_sum(draw, dtype):
    p, v = draw.normal(2, 34_000, dtype=dtype), draw.normal(34_000, 8, dtype=dtype)
    p[0, 5] = math.inf
    _assert_same_kinds(triangular_matmul(p, v), triangular_formula(p.double(), v.double()))


def _size(choose, longest):
    if choose.random() < 0.4:
        return choose.choice([8, 32, 48, 64]) * choose.randint(1, longest // 64) + choose.randint(
            -1, 1
        )
    return (
        8 * choose.randint(1, longest // 8) if choose.random() < 0.6 else choose.randint(6, longest)
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls(family, seed):
    choose = random.Random(f"{family.name} {seed}")
    draw = Source(family.device, choose.choice(family.dtypes), seed)
    rows, columns, features = _size(choose, 300), _size(choose, 300), _size(choose, 140)
    batch, key_heads = choose.randint(1, 2), choose.randint(1, 2)
    by_query = choose.choice([1, batch]), key_heads * choose.choice([1, 1, 3])
    by_key = choose.choice([1, batch]), key_heads

    def arrange(tensor):
        return LAYOUTS[choose.choice([*LAYOUTS, "token-major", "column-major"])](tensor)

    if seed % 3 == 0:
        function = attention_scores
        inputs = draw.normal(*by_query, rows, features), draw.normal(*by_key, columns, features)
        options = {
            "causal": choose.random() < 0.7,
            "feature_map": choose.choice([None, "relu", "elu+1"]),
            "fill": choose.choice([None, 0.0, -math.inf]),
            "scale": choose.choice([None, -0.5]),
        }
    elif seed % 3 == 1:
        function, options = triangular_matmul, {"transpose": choose.random() < 0.5}
        v = draw.normal(*by_key, rows if options["transpose"] else columns, features)
        inputs = spoiled_above(draw.normal(*by_query, rows, columns)), v
    else:
        function = batched_matmul
        x, y = (
            draw.normal(by_query[0], key_heads, rows, features),
            draw.normal(*by_key, columns, features),
        )
        places = [choose.sample(range(4), 4) for _ in range(2)]
        inputs = x.movedim([0, 1, 2, 3], places[0]), y.movedim([0, 1, 2, 3], places[1])
        options = {
            "contracting_dims": [each[3] - choose.choice([0, 4]) for each in places],
            "batching_dims": [each[:2] for each in places],
        }
    check(function, *map(arrange, inputs), grad_layout=arrange, **options)
