"""Forward mode and second derivatives of softmax attention."""

import itertools
import math

import pytest
import torch

import attentile
from attentile._attention import second
from support.accuracy import assert_accurate, distance
from support.check import DIFFERENTIABLE
from support.derivatives import (
    both,
    check_derivatives,
    directions,
    in_float64,
    second_derivatives,
    tangents,
)
from support.families import each_type
from support.options import EXAMPLES, example
from support.oracle import formula
from support.tensors import LAYOUTS, Source

OPTIONS = [*(name for name in EXAMPLES if name != "deterministic"), "everything"]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that second derivatives take several blocks from 256 queries on."""
    monkeypatch.setattr(second, "_CPU_SCORES", 1)
    monkeypatch.setattr(second, "_GPU_SCORES", 1)


def _named(q, k, v, **options):
    return {"q": q, "k": k, "v": v, **options}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(family, draw, name):
    q, k, v = draw.qkv(260, 200, batch=(2,), heads=(2, 1), features=16)
    check_derivatives(q, k, v, **example(name, draw, q, k))


@each_type()
@pytest.mark.parametrize("features", [(5, 3), 72, (72, 128), (256, 136), (200, 264)], ids=str)
@pytest.mark.parametrize("capped", [False, True])
def test_types_and_features(family, dtype, features, capped):
    if dtype not in family.dtypes:
        pytest.skip("the family lacks this type")
    q, k, v = Source(family.device, dtype).qkv(70, 130, batch=(), heads=(2, 1), features=features)
    check_derivatives(q, k, v, causal=True, softcap=5.0 if capped else None, return_lse=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_tangent_alone(family, draw, name):
    q, k, v = draw.qkv(40, 70, heads=(4, 2, 1), features=16)
    options = {"bias": q.new_zeros(40, 70), "sinks": draw.normal(4), "softcap": 3.0}
    options["alibi_slopes"] = draw.normal(4).abs() / 16
    check_derivatives(q, k, v, moved=directions(_named(q, k, v, **options), [name]), **options)


@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 8), (33, 8), (33, 8)],
        [(2, 1, 4, 1, 8), (1, 3, 2, 200, 8), (1, 200, 8)],
        [(4, 3, 8), (3, 1, 50, 8), (3, 4, 50, 8)],
        [(1, 20, 8), (1, 7000, 8), (1, 7000, 8)],
    ],
    ids=["no-heads", "two-batch-axes", "shared-queries", "long-rows"],
)
def test_shapes(family, draw, shapes):
    def oracle(q, k, v):
        heads = q.dim() > 2
        results = formula(*(x if heads else x[None] for x in (q, k, v)))
        return results["out"] if heads else results["out"][0]

    arguments = _named(*(draw.normal(*shape) for shape in shapes))
    moved = directions(arguments)
    expected = both(oracle, in_float64(arguments), in_float64(moved))
    for name, result in both(attentile.attention, arguments, moved).items():
        assert_accurate(name, result, expected[name], gradient=True)


@pytest.mark.per_device
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "features", "values"])
def test_sizes_of_zero(family, draw, empty):
    sizes = {"batch": 2, "queries": 3, "keys": 5, "features": 8, "values": 8} | {empty: 0}
    batch, queries, keys, *features = sizes.values()
    q, k, v = draw.qkv(queries, keys, batch=(batch,), features=tuple(features))
    check_derivatives(q, k, v, scale=0.3, return_lse=True, sinks=draw.normal(4))


@pytest.mark.per_device
@pytest.mark.parametrize("layout", ["token-major", "odd-pitch", "column-major"])
def test_layouts(family, draw, layout):
    q, k, v = (LAYOUTS[layout](x) for x in draw.qkv(40, 70, features=24))
    moved = {name: LAYOUTS[layout](x) for name, x in directions(_named(q, k, v)).items()}
    check_derivatives(q, k, v, moved=moved, causal=True)


@pytest.mark.parametrize("cause", ["common-part", "peaked"])
def test_tangents_that_cancel_keep_the_usual_accuracy(family, draw, cause):
    """Both leave the result far smaller than the mean of the logits' tangents times `out`."""
    q, k, v = draw.qkv(130, 150, batch=(), heads=(1, 1))
    if cause == "common-part":
        options, moved = {"bias": q.new_zeros(130, 150)}, {"bias": draw.normal(130, 150) + 100}
    else:
        options, moved = {"bias": 14 * torch.eye(130, 150).to(q)}, {"q": draw.like(q)}
    check_derivatives(q, k, v, moved=moved, of=tangents, **options)


def test_blocks_return_to_the_tiles_that_cancel(family, draw):
    """There are several tiles for each block of a persistent kernel, and only some cancel."""
    heads = 700 if family.device == "cuda" else 20
    q, k, v = draw.qkv(20, 30, batch=(), heads=(heads, heads), features=16)
    moved = {"k": draw.like(k) + 25 * draw.flags(heads, 1, 1, chance=0.5)}
    check_derivatives(q, k, v, moved=moved, of=tangents, return_lse=True)


def test_large_logits(family, draw):
    # All the error is in the few rows whose largest logits nearly tie. On a card the formula's
    # products round otherwise than ours, so it takes many such rows to compare the two.
    queries, heads = (1000, 64) if family.device == "cuda" else (70, 2)
    q, k, v = draw.qkv(queries, 150, batch=(), heads=(heads, heads))
    arguments = _named(q * 300, k, v)
    moved = directions(arguments)
    expected = both(formula, in_float64(arguments), in_float64(moved))
    unfused = both(formula, arguments, moved)
    for name, result in both(attentile.attention, arguments, moved).items():
        rounding = torch.finfo(q.dtype).eps * 300 * math.sqrt(result.numel())
        bound = 2 * distance(unfused[name], expected[name]) + (name != "out") * rounding
        assert distance(result, expected[name]) <= bound, name


@pytest.mark.parametrize("size", [1e-33, 1e36])
def test_tangents_near_the_ends_of_the_range(family, draw, size):
    q, k, v = draw.qkv(40, 150, batch=(), heads=(1, 1), features=16)
    moved = {name: x * size for name, x in directions(_named(q, k, v)).items()}
    check_derivatives(q, k, v, moved=moved, of=tangents)


def test_an_extreme_scale(family, draw):
    """On a GPU every row then takes the exact route."""
    q, k, v = draw.qkv(260, 40, batch=(), heads=(4, 1), features=8)
    options = {"bias": draw.normal(260, 40), "sinks": draw.normal(4), "softcap": 2.0}
    options |= {"alibi_slopes": draw.normal(4).abs() / 64, "dropout_p": 0.2, "return_lse": True}
    arguments = _named(q * 2.0**-36, k * 2.0**-36, v, scale=2.0**70, **options)
    moved = directions(arguments)
    moved |= {name: moved[name] * 2.0**-36 for name in "qk"}
    check_derivatives(**arguments, moved=moved)


@pytest.mark.parametrize("garbage", [math.nan, math.inf, 1e38])
@pytest.mark.parametrize("hider", ["mask", "bias"])
def test_what_is_hidden_does_not_matter(family, draw, hider, garbage):
    q, k, v = draw.qkv(70, 100, batch=(), heads=(2, 1), features=16)
    mask = draw.flags(70, 100)
    mask[9], mask[:, 40] = False, False
    bias = torch.zeros(70, 100).to(q).masked_fill(~mask, -math.inf)
    arguments = _named(q, k, v, **{hider: mask if hider == "mask" else bias})
    moved = directions(arguments)
    expected = both(formula, in_float64(arguments), in_float64(moved))
    for tensors in (arguments, moved):
        tensors["q"][:, 9] = tensors["k"][:, 40] = tensors["v"][:, 40] = garbage
    if hider == "bias":
        moved["bias"][~mask] = garbage
    for name, result in both(attentile.attention, arguments, moved).items():
        assert_accurate(name, result, expected[name], gradient=True)


@pytest.mark.parametrize("spoilt", ["q", "k", "v", "moved-q", "moved-k", "moved-v", "grad_out"])
def test_nan_stays_in_its_document(family, draw, spoilt):
    q, k, v = draw.qkv(48, 48, batch=(), heads=(1, 1), features=16)
    ranges = draw.int32([[0, 20]] * 20 + [[20, 48]] * 28)
    arguments, given = _named(q, k, v, key_ranges=ranges), {"out": draw.like(q)}
    moved = directions(arguments)

    def run():
        found = second_derivatives(attentile.attention, arguments, moved, given)
        return found | tangents(attentile.attention, arguments, moved)

    clean = run()
    tensors = arguments | {f"moved-{name}": x for name, x in moved.items()}
    tensors.get(spoilt, given["out"])[0, 5, 3] = math.nan
    unaffected = {"grad_out": "out", "v": "ddv", "moved-v": "ddv"}.get(spoilt)
    for name, result in run().items():
        assert_accurate(name, result[:, 20:], clean[name][:, 20:], gradient=True)
        assert result[:, :20].isnan().any() == (name != unaffected), name


@pytest.mark.per_device
@pytest.mark.parametrize(
    ("key_starts", "options"),
    [
        (None, {"causal": True, "max_seqlen_q": 150}),
        (None, {"window": (9, 4), "softcap": 2.0, "alibi_slopes": [0.25, 0.01]}),
        ([0, 90, 95, 95, 200], {"causal": True}),
        ([0, 90, 95, 95, 200], {"causal": True, "query_offset": 3}),
        ([0, 90, 95, 95, 200], {"window": (30, 0), "query_offset": [4, 0, 0, -2]}),
    ],
)
def test_packed_sequences(family, draw, key_starts, options):
    starts = [2, 152, 152, 170, 280]
    if isinstance(offsets := options.get("query_offset"), list):
        options = options | {"query_offset": draw.int32(offsets)}
    if slopes := options.get("alibi_slopes"):
        options = options | {"alibi_slopes": torch.tensor(slopes, device=draw.device)}

    def packed(q, k, v, **options):
        of_queries = draw.int32(starts)
        of_keys = of_queries if key_starts is None else draw.int32(key_starts)
        return attentile.attention_varlen(q, k, v, of_queries, of_keys, **options)

    def oracle(q, k, v, **options):
        parts = []
        spans = (itertools.pairwise(each) for each in (starts, key_starts or starts))
        for index, (queries, keys) in enumerate(zip(*spans, strict=True)):
            own = options | ({"query_offset": offsets[index]} if isinstance(offsets, list) else {})
            tokens = q[slice(*queries)], k[slice(*keys)], v[slice(*keys)]
            parts.append(formula(*(x.transpose(0, 1) for x in tokens), **own)["out"])
        return torch.nn.functional.pad(torch.cat(parts, 1), (0, 0, 2, 5)).transpose(0, 1)

    tokens = draw.normal(285, 2, 16), draw.normal(285, 1, 16), draw.normal(285, 1, 16)
    arguments = _named(*tokens, sinks=draw.normal(2), **options)
    moved = directions(arguments)
    expected = both(oracle, in_float64(arguments), in_float64(moved))
    for name, result in both(packed, arguments, moved).items():
        assert_accurate(name, result, expected[name], draw.dtype, gradient=True)


@pytest.mark.parametrize("everything", [False, True])
def test_gradcheck(everything):
    draw = Source("cpu", torch.float64)
    inputs = draw.qkv(3, 5, batch=(1,), heads=(2, 1), features=2)
    options = {"causal": True, "return_lse": True}
    if everything:
        inputs += draw.normal(3, 5), draw.normal(2), draw.normal(2)
        options |= {"softcap": 1.5, "window": (3, None)}

    def function(*tensors):
        return attentile.attention(**dict(zip(DIFFERENTIABLE, tensors, strict=False)), **options)

    inputs = [x.requires_grad_() for x in inputs]
    batched = {"check_batched_grad": True}
    torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **batched)


@pytest.mark.per_device
def test_a_step_trains_through_the_result_and_its_tangent(family, draw):
    def gradients(function, inputs, moved):
        leaves = [x.detach().requires_grad_() for x in (*inputs, *moved)]
        out, tangent = torch.func.jvp(function, tuple(leaves[:3]), tuple(leaves[3:]))
        return torch.autograd.grad((out + tangent).square().sum(), leaves)

    inputs = draw.qkv(40, 70, features=16)
    moved = [draw.like(x) for x in inputs]
    wide = ([x.double() for x in each] for each in (inputs, moved))
    expected = gradients(lambda *qkv: formula(*qkv)["out"], *wide)
    for actual, truth in zip(gradients(attentile.attention, inputs, moved), expected, strict=True):
        assert_accurate("gradient", actual, truth, gradient=True)


@pytest.mark.per_device
def test_jvp_inside_other_transforms(family, draw):
    def results(attend, q, k, v):
        def tangent(q, direction):
            return torch.func.jvp(lambda q: attend(q, k, v), (q,), (direction,))[1]

        mapped = torch.vmap(tangent, (None, 0))(q, torch.stack([q, q.flip(-1)]))
        return mapped, *torch.func.grad(lambda *x: tangent(*x).square().sum(), (0, 1))(
            q, q.flip(-1)
        )

    inputs = draw.qkv(20, 30, features=16)
    expected = results(lambda *qkv: formula(*qkv)["out"], *(x.double() for x in inputs))
    for actual, truth in zip(results(attentile.attention, *inputs), expected, strict=True):
        assert_accurate("derivative", actual, truth, gradient=True)


def test_jvp_around_a_vmap_that_maps_none_of_the_inputs():
    q, k, v = Source("cpu", torch.float64).qkv(5, 7, features=8)
    moved = directions({"q": q})

    def scaled(q):
        return torch.vmap(lambda gain: attentile.attention(q, k, v) * gain)(q.new_ones(2))

    _, found = torch.func.jvp(scaled, (q,), (moved["q"],))
    assert_accurate("tangent", found[1], tangents(formula, _named(q, k, v), moved)["out"])


def test_what_has_no_derivative_is_named():
    q, k, v = (x.requires_grad_() for x in Source("cpu", torch.float32).qkv(5, 7, features=8))
    _, weights = attentile.attention(q, k, v, return_weights=True)
    (gradient,) = torch.autograd.grad(weights.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="through the returned weights"):
        gradient.square().sum().backward()

    result = attentile.attention(q, k, v)
    for _ in range(2):
        (result,) = torch.autograd.grad(result.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="third"):
        result.square().sum().backward()

    starts, x = torch.tensor([0, 1, 4]), q.detach()[0]
    with pytest.raises(NotImplementedError, match=r"attention_varlen: .* with dropout_p"):
        torch.func.jvp(
            lambda x: attentile.attention_varlen(x, x, x, starts, starts, dropout_p=0.5), (x,), (x,)
        )


@pytest.mark.card
@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("features", [64, 128])
def test_real_sizes_in_a_cuda_graph(family, draw, monkeypatch, features):
    monkeypatch.undo()
    arguments = _named(*draw.qkv(2048, 2048, heads=(8, 4), features=features), causal=True)
    check_derivatives(**arguments)
    moved = directions(arguments)
    expected = tangents(attentile.attention, arguments, moved)["out"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = tangents(attentile.attention, arguments, moved)["out"]
    graph.replay()
    assert torch.equal(replayed, expected)


@pytest.mark.card
@pytest.mark.large
@pytest.mark.per_device("cuda")
def test_offsets_past_32_bits(family, draw):
    storage = torch.empty((1 << 32) + (1 << 20), dtype=draw.dtype, device=draw.device)
    views = (storage.as_strided((2, 150, 64), (1 << 32, 64, 1), i << 14) for i in range(6))
    q, k, v, *moved = (x.copy_(draw.like(x)) for x in views)
    check_derivatives(q, k, v, moved=dict(zip("qkv", moved, strict=True)), of=second_derivatives)


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_memory_is_linear(family, draw, monkeypatch):
    monkeypatch.undo()
    arguments = _named(*draw.qkv(1 << 15, 1 << 15, batch=(), heads=(2, 2)))
    moved = directions(arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    both(attentile.attention, arguments, moved)
    assert torch.cuda.max_memory_allocated() - before < 1 << 30  # one [2, L, S] takes 4 GiB
