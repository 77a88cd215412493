"""sparse.scores: what it keeps, the values, and their gradients."""

import itertools
import math
import os
import random
import runpy
from pathlib import Path

import pytest
import torch

import attentile
from attentile.sparse import _memory, _scores, bmm, scores
from support.accuracy import assert_accurate, assert_same_values
from support.families import each_type
from support.poison import poisoned_allocations
from support.sparse_oracles import dense_scores, kept_scores
from support.tensors import LAYOUTS, Source, leaves
from support.watchers import use_pytorchs_operators


def stored(result):
    """Which positions are stored, once the result is seen to be sorted and without slack."""
    lengths = result.row_offsets.diff()
    assert result.row_offsets[0] == 0
    assert result.row_offsets[-1] == len(result.columns) == len(result.values)
    keys = result.shape[-1]
    assert ((result.columns >= 0) & (result.columns < keys)).all()
    places = torch.repeat_interleave(lengths) * keys + result.columns
    assert (places.diff() > 0).all()
    mask = torch.zeros(math.prod(result.shape), dtype=torch.bool, device=result.device)
    return mask.index_fill(0, places, True).view(result.shape)


def check_scores(q, k, *, exact=False, gradients=True, **options):
    """Unless the scores are `exact`, those within rounding of the cut may go either way."""
    rule = {name: options.pop(name) for name in ("threshold", "top_k") if name in options}
    q, k = leaves(q, k)
    with poisoned_allocations():
        result = scores(q, k, **options, **rule)
    wide = leaves(q.double(), k.double())
    full, visible = dense_scores(*wide, **options)
    assert (result.shape, result.dtype) == (full.shape, q.dtype)
    found, expected = stored(result), kept_scores(full.detach(), visible, **rule)
    if "top_k" in rule:
        assert torch.equal(found.sum(-1), expected.sum(-1))
    if exact or not full.numel():
        assert torch.equal(found, expected)
    else:
        cut = rule.get("threshold", 0.0)
        if "top_k" in rule:
            cut = full.where(expected, math.inf).amin(-1, keepdim=True)
        close = (full - cut).abs() <= 2e-6 * full.abs().amax(-1, keepdim=True)
        assert ((found == expected) | (close & visible)).all()
    assert_accurate("values", result.values, full[found])
    if gradients:
        grad = Source(q.device, q.dtype, 1).like(result.values)
        actual = torch.autograd.grad(result.values, (q, k), grad)
        wanted = torch.autograd.grad(full[found], wide, grad.double())
        for name, ours, theirs in zip("qk", actual, wanted, strict=True):
            assert_accurate(f"the gradient of {name}", ours, theirs, gradient=True)
    return result


@each_type()
@pytest.mark.parametrize("rule", [{}, {"threshold": 12.0}, {"top_k": 7}], ids=str)
def test_types(family, draw, dtype, rule):
    if family.gpu and dtype == torch.float64:
        pytest.skip("PyTorch's own operators take float64 on a GPU")
    q, k, _ = draw.qkv(135, 203, batch=(), heads=(2, 1), features=40, dtype=dtype)
    check_scores(q, k, gradients=dtype == family.dtype, **rule)


@pytest.mark.parametrize("threshold", [28, 14, 3])
def test_few_and_many_scores_of_a_row(draw, threshold):
    """From under 2% to a third pass, and for half the rows a whole run of keys does."""
    q, k = draw.integers(-3, 4, 70, 8), draw.integers(-3, 4, 1500, 8)
    q[:, 0], k[:, 0] = torch.arange(70) % 2, 0
    k[700:725, 0] = 128
    q, k = q.to(draw.dtype), k.to(draw.dtype)
    check_scores(q, k, exact=True, gradients=False, threshold=threshold)


@pytest.mark.parametrize("top_k", [1, 33, 256])
@pytest.mark.parametrize("order", ["random", "rising", "equal"])
def test_top_k_with_ties_over_many_keys(draw, order, top_k):
    q, k = draw.integers(-2, 3, 5, 4), draw.integers(-3, 4, 1500, 4)
    if order != "random":
        q, k = q.abs(), k.sort(dim=0).values * (order == "rising")
    check_scores(q.to(draw.dtype), k.to(draw.dtype), exact=True, gradients=False, top_k=top_k)


@pytest.mark.parametrize(
    "rule", [{"threshold": 2}, {"threshold": -math.inf}, {"top_k": 9}], ids=str
)
@pytest.mark.parametrize(("queries", "keys"), [(140, 140), (3, 200), (200, 70)])
def test_causal(draw, queries, keys, rule):
    q, k = (draw.integers(-2, 3, 2, size, 8).to(draw.dtype) for size in (queries, keys))
    check_scores(q, k, exact=True, gradients=False, causal=True, scale=-0.5, **rule)


@pytest.mark.per_device
@pytest.mark.parametrize("feature_map", ["relu", "elu+1"])
@pytest.mark.parametrize("features", [3, 128, 300])
def test_feature_maps_and_sizes(draw, features, feature_map):
    q, k, _ = draw.qkv(30, 200, batch=(), heads=(2, 2), features=features)
    check_scores(q, k, feature_map=feature_map, scale=0.3, top_k=20)


@pytest.mark.per_device
@pytest.mark.parametrize(
    ("q_batch", "k_batch"),
    [((), ()), ((3,), ()), ((), (1,)), ((2, 6), (1, 2)), ((1, 2), (3, 2)), ((2, 1, 2), (3, 1))],
)
def test_batches_and_heads(draw, q_batch, k_batch):
    check_scores(draw.normal(*q_batch, 9, 16), draw.normal(*k_batch, 21, 16), threshold=1.0)


@pytest.mark.per_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(draw, layout):
    q, k, _ = draw.qkv(10, 70, features=24)
    laid = scores(LAYOUTS[layout](q), LAYOUTS[layout](k), threshold=3.0)
    assert torch.equal(laid.to_dense(), scores(q, k, threshold=3.0).to_dense())


@pytest.mark.per_device
@pytest.mark.parametrize("rule", [{"threshold": -1.0}, {"threshold": 1e9}, {"top_k": 4}], ids=str)
@pytest.mark.parametrize("sizes", [(0, 5, 6, 8), (2, 0, 6, 8), (2, 5, 0, 8), (2, 5, 6, 0)])
def test_empty_sizes(draw, sizes, rule):
    batch, queries, keys, features = sizes
    q, k = draw.normal(batch, queries, features), draw.normal(batch, keys, features)
    check_scores(q, k, exact=True, causal=True, **rule)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", 6))))
def test_random_calls(family, seed):
    chance = random.Random(f"{family.name} {seed}")
    dtypes = [each for each in family.dtypes if not family.gpu or each != torch.float64]
    draw = Source(family.device, chance.choice(dtypes), seed)
    features = chance.choice([5, 16, 64, 72, 130])
    q, k, _ = draw.qkv(
        chance.randint(4, 150),
        chance.randint(20, 400),
        batch=(),
        heads=chance.choice([(1, 1), (2, 1), (2, 2)]),
        features=features,
    )
    rule = chance.choice(
        [{"top_k": chance.randint(1, 256)}, {"threshold": chance.uniform(-1, 1) * features**0.5}]
    )
    check_scores(
        *(LAYOUTS[chance.choice(list(LAYOUTS))](each) for each in (q, k)),
        scale=chance.choice([1.0, 0.7]),
        causal=chance.random() < 0.5,
        feature_map=chance.choice([None, None, "relu"]),
        **rule,
    )


@pytest.mark.parametrize("rule", [{"threshold": 1e9}, {"top_k": 1}], ids=str)
def test_nan_is_kept_unless_it_is_hidden(draw, rule):
    q, k = draw.normal(150, 8), draw.normal(150, 8)
    k[100, 3] = math.nan
    nan = scores(q, k, causal=True, feature_map="relu", **rule).to_dense().isnan()
    assert nan.nonzero().tolist() == [[row, 100] for row in range(100, 150)]


@pytest.mark.per_device
@pytest.mark.parametrize("falls_back", [False, True])
def test_a_hidden_nan_stays_out_of_the_gradients(draw, monkeypatch, falls_back):
    if falls_back:
        use_pytorchs_operators(monkeypatch)
    q, k = draw.normal(50, 8), draw.normal(50, 8)
    k[30, 3] = math.nan
    q, k = leaves(q, k)
    (grad_q,) = torch.autograd.grad(scores(q, k, causal=True, top_k=4).values.sum(), q)
    assert grad_q.isnan().nonzero().tolist() == [[row, 3] for row in range(30, 50)]


def test_rows_full_of_nan_keep_their_first_keys(draw):
    q, k = draw.normal(20, 8), draw.normal(400, 8)
    q[::2] = math.nan
    expected = kept_scores(*dense_scores(q, k), top_k=3)
    assert expected[::2, :3].all()
    assert torch.equal(stored(scores(q, k, top_k=3)), expected)


def test_infinities_in_float32_keep_their_sign(draw):
    inf = math.inf
    q = torch.tensor([[inf, 0], [-inf, 3], [1e-20, 1], [0, 1], [2, inf]], device=draw.device)
    k = torch.tensor([[1.1, 2], [-1e-20, 1], [0, 1], [inf, 1], [1, -inf]], device=draw.device)
    expected = (q[:, None] * k).sum(-1)
    found = scores(q, k, top_k=5).to_dense()
    torch.testing.assert_close(found, expected, equal_nan=True)


@each_type((torch.float16, torch.bfloat16))
@pytest.mark.parametrize("rule", [{"top_k": 16}, {"threshold": 90.0}], ids=str)
def test_elu_is_not_rounded_before_the_keys_are_chosen(draw, dtype, rule):
    q, k = draw.normal(100, 64, dtype=dtype), draw.normal(300, 64, dtype=dtype)
    found = check_scores(q, k, feature_map="elu+1", gradients=False, **rule)
    wide = scores(q.float(), k.float(), feature_map="elu+1", **rule)
    assert torch.equal(found.columns, wide.columns)


@pytest.mark.parametrize("size", [1e5, 1e9, 1e18])
@pytest.mark.parametrize("rule", [{"top_k": 5}, {"threshold": 3.0}], ids=str)
def test_one_float32_feature_dwarfs_the_others(draw, size, rule):
    q, k, _ = draw.qkv(70, 100, batch=(), features=20, dtype=torch.float32)
    q[..., 3] *= size
    k[..., 3] /= size
    check_scores(q, k, gradients=False, **rule)


@pytest.mark.parametrize("feature_map", [None, "relu", "elu+1"])
@each_type((torch.float32, torch.float16))
def test_an_infinity_among_ordinary_numbers(draw, dtype, feature_map):
    q, k = draw.normal(40, 20, dtype=dtype), draw.normal(70, 20, dtype=dtype)
    q[5, 3], q[6, 4], k[66, 7], k[2, 3] = math.inf, -math.inf, math.inf, -math.inf
    found = scores(q, k, feature_map=feature_map, top_k=70).to_dense()
    assert_same_values("scores", found, dense_scores(q, k, feature_map=feature_map)[0], dtype)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("rule", [{"top_k": 5}, {"threshold": 2e30}], ids=str)
def test_sums_that_overflow_before_a_small_scale(draw, dtype, rule):
    q, k, _ = draw.qkv(135, 70, batch=(), heads=(2, 1), features=12, dtype=dtype)
    q, k = leaves(q * 1e20, k * 1e20)
    found = stored(check_scores(q, k, scale=1e-10, **rule))
    values = scores(q, k, scale=1e-10, **rule).values
    grad, wide = draw.like(values) * 1e20, (q.double(), k.double())
    expected = torch.autograd.grad(dense_scores(*wide, scale=1e-10)[0][found], wide, grad.double())
    for ours, exact in zip(torch.autograd.grad(values, (q, k), grad), expected, strict=True):
        assert_accurate("a gradient", ours, exact, gradient=True)


@pytest.mark.parametrize("scale", [1e40, 1e-44])
def test_scales_that_float32_cannot_hold(draw, scale):
    q, k = (draw.normal(20, 16, dtype=torch.float32) * scale**-0.35 for _ in range(2))
    check_scores(q, k, scale=scale, gradients=False)


@pytest.mark.per_device
def test_the_threshold_is_not_rounded(draw):
    one = torch.ones(1, 1, device=draw.device)
    assert scores(one, one, threshold=1 - 1e-12).nnz == 1
    assert scores(one, one, threshold=1).nnz == 0


@pytest.mark.per_device
def test_top_k_with_more_tiles_than_run_at_once(family, draw):
    items = 600 if family.device == "cuda" else 15
    q, k = (draw.integers(-3, 4, items, size, 8).to(draw.dtype) for size in (20, 140))
    check_scores(q, k, exact=True, gradients=False, causal=True, top_k=3)


@pytest.mark.per_device
@pytest.mark.parametrize("top_k", [0, 3])
@pytest.mark.parametrize("offsets", [[0, 2, 5, 9], [0, 3, 6, 10], [0, -4, 6, 9]], ids=str)
def test_offsets_from_another_call(family, draw, offsets, top_k):
    """Only the C API can be given these. Each row should have three entries."""
    q = draw.normal(3, 8).abs()
    arguments = (q, q, draw.int32(offsets).long()), (1.0, 0.0, top_k, False, 0, 9)
    with poisoned_allocations():
        if not family.gpu:
            with pytest.raises(ValueError, match="row_offsets"):
                _scores._SCORES.fill.run(*arguments)
            return
        values, _ = _scores._SCORES.fill.run(*arguments)
    for row, (begin, end) in enumerate(itertools.pairwise(offsets)):
        if end - begin == 3:
            assert_accurate("values", values[begin:end], q.double() @ q[row].double())
        elif 0 <= begin <= end <= 9:
            assert values[begin:end].isnan().all()


@pytest.mark.per_device
@pytest.mark.parametrize("rule", [{}, {"threshold": 6.0}, {"top_k": 5}], ids=str)
def test_a_result_with_strides(draw, rule):
    q, k = draw.normal(40, 8), draw.normal(100, 8)
    packed = scores(q, k, **rule)
    with poisoned_allocations(vector_stride=2):
        spread = scores(q, k, **rule)
    assert spread.values.stride() == spread.columns.stride() == (2,)
    assert torch.equal(spread.columns, packed.columns)
    assert torch.equal(spread.values, packed.values)


@pytest.mark.per_device("cpu")
def test_memory_follows_what_is_kept(draw):
    q, k = draw.normal(4096, 8), draw.normal(4096, 8)
    with poisoned_allocations() as sizes:
        result = scores(q, k, threshold=7.0)
    assert 0.005 < result.nnz / 4096**2 < 0.02
    assert sum(sizes) < 4096**2 * 4 / 10


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("rule", [{"threshold": 0}, {"top_k": 200}], ids=str)
def test_a_result_too_large_for_memory(draw, monkeypatch, rule):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": 4096}.get)
    with pytest.raises(MemoryError, match="scores: the result has 40000 entries"):
        scores(torch.ones(200, 1), torch.ones(200, 1), **rule)


@pytest.mark.per_device("cpu")
def test_a_containers_limit_counts_as_the_memory(draw, monkeypatch, tmp_path):
    ones = torch.ones(200, 1)
    for text in ("max", "300000"):
        (tmp_path / text).write_text(f"{text}\n")
    monkeypatch.setattr(_memory, "_CONTAINER_LIMIT", tmp_path / "max")
    assert scores(ones, ones).nnz == 40000
    monkeypatch.setattr(_memory, "_CONTAINER_LIMIT", tmp_path / "300000")
    with pytest.raises(MemoryError, match="cpu has 300000 bytes"):
        scores(ones, ones)


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_graph_captures_top_k(draw):
    q, k, _ = draw.qkv()
    graph = torch.cuda.CUDAGraph()
    scores(q, k, top_k=5)
    with torch.cuda.graph(graph):
        captured = scores(q, k, top_k=5)
    q.neg_()
    graph.replay()
    assert torch.equal(captured.to_dense(), scores(q, k, top_k=5).to_dense())


@pytest.mark.per_device
def test_kept_scores_multiply_v_and_compile(family, draw):
    def attend(q, k, v):
        return bmm(scores(q * 2, k, top_k=6), v)

    q, k, v = leaves(*draw.qkv(9, 40, heads=(2, 2), features=16))
    out = attend(q, k, v)
    assert_accurate("out", out, scores(q * 2, k, top_k=6).to_dense().double() @ v.double())
    assert torch.equal(torch.compile(attend, backend="aot_eager")(q, k, v), out)
    with torch.autocast(family.device, torch.float16):
        assert scores(q.float(), k.float()).dtype == torch.float16
    (first,) = torch.autograd.grad(scores(q, k).values.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        first.sum().backward()


@pytest.mark.per_device
def test_errors_and_explain(draw):
    q, k, _ = draw.qkv(5, 6)
    for kind, words, arguments, options in [
        (ValueError, "top_k is 257; expected 1 to 256", (q, k), {"top_k": 257}),
        (ValueError, "top_k is 0", (q, k), {"top_k": 0}),
        (TypeError, "top_k is of type float", (q, k), {"top_k": 2.0}),
        (ValueError, "threshold is 0 and top_k is 2", (q, k), {"threshold": 0, "top_k": 2}),
        (ValueError, "threshold is nan", (q, k), {"threshold": math.nan}),
        (ValueError, "scale is inf", (q, k), {"scale": math.inf}),
        (ValueError, "feature_map is 'gelu'", (q, k), {"feature_map": "gelu"}),
        (ValueError, "q has 64 features and k has 3", (q, k[..., :3]), {}),
        (ValueError, "q has 3 heads and k has 2", (q[:, :3], k), {}),
        (ValueError, "expected at least 2 axes", (q[0, 0, 0], k), {}),
        (ValueError, r"the limit is 2\^31 - 1", (q, k[0, 0, :1].expand(1 << 31, -1)), {}),
        (TypeError, "must have the same type", (q, k.half()), {}),
    ]:
        with pytest.raises(kind, match=words):
            scores(*arguments, **options)
    with poisoned_allocations(expected=False) as sizes:
        text = attentile.explain(scores, q, k, top_k=3)
    assert not sizes
    assert text.count("top 3\nkernel: ") == 2


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("rule", [{"threshold": 1.0}, {"top_k": 4}], ids=str)
def test_the_fallback_agrees(draw, monkeypatch, rule):
    use_pytorchs_operators(monkeypatch)
    q, k, _ = draw.qkv(12, 9, features=8, dtype=torch.float64)
    check_scores(q, k, causal=True, feature_map="elu+1", **rule)


@pytest.mark.slow
def test_the_example_says_which_ways_are_exact(monkeypatch, capsys):
    arguments = "--device cpu --tokens 256 --densities 0.5 --repeats 1"
    monkeypatch.setattr("sys.argv", ["example", *arguments.split()])
    example = Path(__file__).parents[3] / "examples/relu_cross_attention.py"
    runpy.run_path(str(example), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()[4:]
    rows = [[cell.strip() for cell in line.split("|")[3:-1]] for line in lines]
    memory = {name: float(mebibytes) for name, _, mebibytes, _ in rows}
    inexact = [name for name, _, _, error in rows if float(error) > 2e-6]
    assert inexact == ["Top 64 scores", "V:N:M, 2:4", "V:N:M, 64:2:16"]
    assert memory["CSR x CSR"] > memory["PyTorch, as written"] >= 0.5
