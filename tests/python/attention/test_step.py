"""A server's step in one call: packed queries, float8 caches and values that lie in the keys."""

import math
import random

import pytest
import torch

import attentile
from support.families import HALF_TYPES, each_type
from support.step import FLOAT8, Step, quantized, same_bits
from support.tensors import LAYOUTS
from support.watchers import use_pytorchs_operators

# Decodes, a draft, a prompt, a chunk of one, and sequences with no query or no token at all.
MIXED = [(200, 1), (0, 70), (33, 0), (150, 4), (0, 0), (95, 140), (0, 1), (17, 9)]

each_gpu_type = each_type((torch.float32, *HALF_TYPES))


@each_gpu_type
def test_a_mixed_step(family, draw, dtype):
    Step(draw, MIXED, dtype=dtype, spare=(3, 5)).check()


@pytest.mark.per_device
@pytest.mark.parametrize("page_size", [None, 1, 7, 64, 256])
@pytest.mark.parametrize("bound", [None, 140, 10000])
def test_pages_of_any_size(draw, page_size, bound):
    Step(draw, MIXED, page_size=page_size, features=128).check(max_seqlen_q=bound)


def _options(name, draw, step):
    heads, tokens, capacity = step.q.shape[1], len(step.q), step.dense[0].shape[2]
    slopes = draw.normal(len(MIXED), heads, dtype=torch.float32).abs() / 8
    begins = draw.integers(0, 50, tokens)
    return {
        "not causal": {"causal": False},
        "window": {"window": (40, None)},
        "two-sided window": {"causal": False, "window": (20, 3)},
        "sinks": {"sinks": draw.normal(heads, dtype=torch.float32) + 2},
        "softcap": {"softcap": 2.0, "scale": 0.2},
        "alibi": {"alibi_slopes": slopes[0]},
        "all": {"alibi_slopes": slopes, "softcap": 9.0, "window": (70, 0), "sinks": slopes[1]},
        "offset": {"query_offset": 5},
        "offsets": {"query_offset": step.lengths // 2, "window": (60, None)},
        "key_ranges": {"key_ranges": torch.stack([begins, begins + 150], -1)},
        "mask": {"mask": draw.flags(heads, tokens, capacity)},
        "bias": {"bias": draw.normal(tokens, capacity)},
    }[name]


_OPTIONS = ["not causal", "window", "two-sided window", "sinks", "softcap", "alibi", "all"]
_OPTIONS += ["offset", "offsets", "key_ranges", "mask", "bias"]


@pytest.mark.per_device
@pytest.mark.parametrize("name", _OPTIONS)
@pytest.mark.parametrize("scales", [None, (0.03, 0.5)], ids=["plain", "float8"])
def test_option(draw, name, scales):
    step = Step(draw, MIXED, scales=scales, spare=(2, 0))
    step.check(**_options(name, draw, step))


@pytest.mark.per_device
@pytest.mark.parametrize("heads", [(3, 3), (14, 2), (32, 1), (12, 3, 2)], ids=str)
@pytest.mark.parametrize("features", [20, (192, 128), 256], ids=str)
def test_heads_and_features(draw, heads, features):
    Step(draw, [(90, 1), (20, 45), (60, 3)], heads=heads, features=features).check()


@pytest.mark.per_device
@pytest.mark.parametrize("sequences", [[], [(5, 0)], [(0, 0), (9, 0)]], ids=str)
@pytest.mark.parametrize("spare", [0, 4])
def test_a_step_without_queries(draw, sequences, spare):
    Step(draw, sequences, spare=(0, spare)).check(allocates=spare > 0)


@pytest.mark.per_device
def test_many_sequences(draw):
    choose = random.Random(0)
    sequences = [(choose.randrange(40), choose.choice([0, 1, 1, 1, 2, 33])) for _ in range(300)]
    Step(draw, sequences, heads=(2, 1), features=32).check()


@pytest.mark.per_device
def test_threads_share_long_and_short_sequences(draw, set_threads):
    set_threads(7)
    Step(draw, [(3000, 1), (10, 1), (2500, 20), (900, 2), (0, 100)], heads=(4, 1)).check()


@pytest.mark.per_device
def test_int64_and_strided_integers(draw):
    step = Step(draw, MIXED)
    expected = step.run()
    integers = {"cache_lengths": step.lengths, "page_table": step.table}
    for name, tensor in (integers | {"cu_seqlens_q": step.cu_seqlens}).items():
        for dtype in (torch.int32, torch.int64):
            strided = torch.stack([tensor, -tensor - 9], -1).to(dtype)[..., 0]
            assert same_bits(step.run(**{name: strided}), expected), name


@pytest.mark.per_device
def test_without_an_append_the_lengths_count_the_queries_own_keys(draw):
    step = Step(draw, MIXED)
    expected = step.run()
    totals = draw.int32(step.totals)
    assert same_bits(step.run(k=None, v=None, cache_lengths=totals), expected)


@each_type()
@pytest.mark.parametrize("features", [128, 20])
def test_float8_with_a_scale_for_each_head(family, draw, dtype, features):
    scales = [torch.tensor(x, device=family.device) for x in ([0.01, 0.3], [7.0, 0.02])]
    Step(draw, MIXED, dtype=dtype, features=features, scales=scales).check()


@pytest.mark.per_device
@each_gpu_type
def test_appending_rounds_and_saturates_as_pytorch_does(family, draw, dtype):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=family.device)
    k = every.view(torch.float16 if dtype == torch.float32 else dtype).to(dtype).view(1, 2, -1, 64)
    caches = torch.zeros(2, *k.shape, device=family.device).to(FLOAT8)
    scales = {"k_scale": 1.0, "v_scale": torch.tensor([0.3, 1e-3], device=family.device)}
    attentile.attention_with_cache(k[:, :, :0], *caches, draw.int32([0]), k=k, v=k, **scales)
    for cache, scale in zip(caches, scales.values(), strict=True):
        expected = quantized(k, scale).float()
        torch.testing.assert_close(cache.float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 70])
def test_every_float8_number_is_read_exactly(family, draw, queries):
    v = torch.arange(256, dtype=torch.uint8, device=family.device).view(FLOAT8).view(4, 1, 1, 64)
    q = draw.normal(4, 1, queries, 64)
    out = attentile.attention_with_cache(q, torch.zeros_like(v), v, draw.int32([1]), causal=False)
    expected = v.to(q.dtype).expand_as(out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["column-major", "misaligned", "token-major"])
def test_float8_in_any_layout(family, draw, layout):
    step = Step(draw, [(90, 1), (20, 45)], scales=(0.1, 0.2))
    step.k_cache, step.v_cache = map(LAYOUTS[layout], (step.k_cache, step.v_cache))
    step.check()


@pytest.mark.per_device
def test_a_scale_may_be_a_tensor_of_one_number(family, draw):
    step = Step(draw, MIXED, scales=(0.25, 0.5))
    expected = step.run()
    for device, shape in [("cpu", ()), (family.device, ()), (family.device, (1,))]:
        assert same_bits(step.run(k_scale=torch.full(shape, 0.25, device=device)), expected)


@pytest.mark.parametrize("scales", [None, (0.1, 0.1)], ids=["plain", "float8"])
@pytest.mark.parametrize("features", [(576, 512), (96, 64), (64, 64)], ids=str)
def test_values_that_lie_in_the_keys(family, draw, features, scales):
    sequences = [(130, 1), (0, 20), (70, 2)]
    step = Step(draw, sequences, heads=(8, 1), features=features, scales=scales, latent=True)
    out, _ = step.check()
    assert "values in the keys" in attentile.explain(step.run)
    assert same_bits(step.run(v=step.new["k"][..., : features[1]]), out)


@pytest.mark.per_device
@pytest.mark.parametrize("kind", ["plain", "float8", "latent"])
def test_compile(draw, kind):
    torch.compiler.reset()
    compiled = torch.compile(attentile.attention_with_cache, fullgraph=True, backend="aot_eager")
    scales = (0.5, draw.normal(2, dtype=torch.float32).abs()) if kind == "float8" else None
    step = Step(draw, MIXED, features=(64, 32), scales=scales, latent=kind == "latent")
    step.check(compiled, max_seqlen_q=200)


@pytest.mark.per_device
def test_under_autocast_a_float8_cache_leaves_the_type_to_autocast(family, draw):
    step = Step(draw, MIXED, dtype=torch.bfloat16, scales=(0.5, 0.5))
    with torch.autocast(family.device, torch.bfloat16):
        out = step.run(q=step.q.float(), k=step.new["k"].float())
    assert same_bits(out, step.run())


@pytest.mark.card
@pytest.mark.per_device
@pytest.mark.parametrize("name", ["all", "offsets", "mask", "key_ranges"])
@pytest.mark.parametrize("latent", [False, True])
def test_pytorchs_own_operators_agree(draw, monkeypatch, name, latent):
    use_pytorchs_operators(monkeypatch)
    scales = None if latent else (0.1, draw.normal(2, dtype=torch.float32).abs())
    step = Step(draw, MIXED, features=(64, 32), scales=scales, latent=latent, spare=(1, 2))
    step.check(**_options(name, draw, step))
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[1\] is"):
        step.run(cu_seqlens_q=step.cu_seqlens.flip(0))


@pytest.mark.card
@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("kind", ["plain", "float8", "latent"])
def test_one_graph_serves_any_mix(draw, kind):
    def step_of(sequences):
        sequences = [*sequences, (3000, 0)]  # the last one fixes the size of the pool
        spare = (0, 700 - sum(queries for _, queries in sequences))
        sizes = {"heads": (16, 1), "features": (576, 512)} if kind == "latent" else {}
        scales = (0.5, 0.25) if kind == "float8" else None
        return Step(draw, sequences, spare=spare, scales=scales, latent=bool(sizes), **sizes)

    def tensors(step):
        return [
            step.q,
            step.k_cache,
            step.v_cache,
            step.lengths,
            step.cu_seqlens,
            *step.new.values(),
        ]

    captured = step_of([(1, 1)] * 3)
    captured.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = captured.run(return_lse=True)

    for sequences in (
        [(2900, 1), (0, 500), (700, 4)],
        [(5, 1), (2000, 1), (1000, 1)],
        [(0, 0), (2200, 700), (0, 0)],
    ):
        step = step_of(sequences)

        def replay(step=step, **_):
            for target, source in zip(tensors(captured), tensors(step), strict=True):
                target.copy_(source)
            for result in results:
                result.fill_(math.nan)
            graph.replay()
            step.k_cache, step.v_cache = captured.k_cache, captured.v_cache
            return results

        step.check(replay, allocates=False)
