"""Cases that reach each tile shape of the GPU kernels, and float32 at the ends of its range."""

import functools
import math

import pytest
import torch

import attentile
from support import options
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, assert_same_bits, check, with_gradients
from support.emulator import EMULATED
from support.families import each_type
from support.oracle import formula
from support.tensors import Source

FEATURES = [64, 72, 96, 128, (192, 128), 192, 256, (40, 300), 512]


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("features", FEATURES, ids=str)
@pytest.mark.parametrize("name", ["causal-window", "mask", "deterministic", "everything"])
def test_every_feature_bucket(family, name, features, dtype):
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(203, 290, features=features)
    chosen = options.example(name, draw, q, k)
    check(family, q, k, v, **chosen | {"deterministic": name == "deterministic"})


@pytest.mark.per_device("cuda")
@each_type((torch.float16, torch.bfloat16))
@pytest.mark.parametrize("features", [(192, 128), 256, (320, 136), (448, 392)], ids=str)
@pytest.mark.parametrize(
    "name", ["softcap", "dropout", "alibi", "bias", "shared-float32-bias", "sinks"]
)
def test_each_modifier_on_wide_rows(family, name, features, dtype):
    """Odd and even counts of panels, and tiles both on the diagonal and wholly below it."""
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(136, 264, batch=(1,), heads=(2, 1), features=features)
    check(family, q, k, v, causal=True, **options.example(name, draw, q, k))


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("features", [24, 64, 80, 128, 256, 320])
@pytest.mark.parametrize(
    "name", ["lse", "negative-offset", "window", "ranges-per-query", "mask", "everything"]
)
def test_blocks_that_take_many_full_tiles(family, name, features):
    """Small calls leave warpgroups idle, and give a block only one tile of queries."""
    draw = Source(family.device, torch.bfloat16)
    heads = 6 if EMULATED else 136
    q, k, v = draw.qkv(460, 460, batch=(1,), heads=(heads, 2), features=features)
    chosen = options.example(name, draw, q, k) | {"return_weights": False}
    check(family, q, k, v, wanted=["q"], **chosen)


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize(("features", "tiles"), [(24, "256 queries"), (128, "192 queries")])
@pytest.mark.parametrize("name", ["lse", "window", "negative-offset"])
def test_tiles_of_64_keys(family, name, features, tiles):
    draw = Source(family.device, torch.bfloat16)
    heads = 6 if EMULATED else 136
    q, k, v = draw.qkv(530, 570, batch=(1,), heads=(heads, 2), features=features)
    chosen = options.example(name, draw, q, k)
    plan = attentile.explain(attentile.attention, q, k, v, **chosen)
    assert "sm90" not in plan or f"{tiles} x 64 keys" in plan
    check(family, q, k, v, wanted=[], **chosen)


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("features", [64, 128, 256])
@pytest.mark.parametrize(
    "option", [{"softcap": 2.0}, {"softcap": 30.0}, {"dropout_p": 0.2}], ids=str
)
@pytest.mark.parametrize("window", [None, (333, 0)], ids=str)
def test_softcap_or_dropout_alone_over_many_tiles(family, window, option, features):
    draw = Source(family.device, torch.bfloat16)
    heads = 3 if EMULATED else 70
    q, k, v = draw.qkv(300, 700, batch=(1,), heads=(heads, 1), features=features)
    check(family, q, k, v, window=window, return_lse=True, wanted=[], **option)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize(
    "shape", ["ABHLS", "A1HLS", "1BHLS", "HLS", "LS", "AB11S", "1BHL1", "A1111", "S"]
)
@pytest.mark.also_unfused
def test_bias_gradient_sums_over_every_axis(family, shape, dtype):
    draw = Source(family.device, dtype)
    sizes = {"A": 2, "B": 3, "H": 4, "L": 264, "S": 392, "1": 1}
    q, k, v = draw.qkv(sizes["L"], sizes["S"], batch=(2, 3), features=128)
    bias = draw.normal(*(sizes[axis] for axis in shape))
    # Without a gradient through the LSE, that of a bias with one column would be zero.
    first, second = (
        check(family, q, k, v, bias=bias, causal=True, return_lse=True, wanted=["bias"])
        for _ in range(2)
    )
    if first:
        assert_same_bits([first["dbias"]], [second["dbias"]])


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("shape", ["ABH", "A1H", "B1", "H", ""])
def test_slope_gradient_sums_over_every_axis(family, shape, dtype):
    draw = Source(family.device, dtype)
    sizes = {"A": 2, "B": 3, "H": 4, "1": 1}
    q, k, v = draw.qkv(136, 200, batch=(2, 3), features=32)
    slopes = draw.normal(*(sizes[axis] for axis in shape), dtype=torch.float32).abs() / 16
    options = {"alibi_slopes": slopes, "causal": True, "wanted": ["alibi_slopes"]}
    if first := check(family, q, k, v, **options):
        assert torch.equal(
            first["dalibi_slopes"], check(family, q, k, v, **options)["dalibi_slopes"]
        )


@each_type((torch.bfloat16,))
@pytest.mark.parametrize("features", [24, 72, 96, (40, 120), 128], ids=str)
def test_query_gradients_summed_over_long_rows(family, features, dtype):
    # The last tile of keys has one step, and the ranges leave the third with none.
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(200, 643, batch=(1,), heads=(2, 1), features=features)
    early = torch.arange(200, device=family.device)[:, None] < 64
    ranges = torch.where(early, draw.int32([0, 256]), draw.int32([384, 643]))
    check(family, q, k, v, causal=True, key_ranges=ranges)


@each_type((torch.float16, torch.bfloat16))
@pytest.mark.parametrize("features", [40, 96, 128])
@pytest.mark.parametrize("names", ["softcap", "dropout", "alibi", "softcap dropout alibi"])
def test_options_over_long_rows(family, names, features, dtype):
    """Rows this long have their query gradients summed. The first queries see no key."""
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(150, 580, batch=(1,), heads=(2, 1), features=features)
    ranges = (torch.arange(150, device=family.device)[:, None] >= 5) * draw.int32([0, 570])
    chosen = {"key_ranges": ranges}
    for name in names.split():
        chosen |= options.example(name, draw, q, k)
    check(family, q, k, v, **chosen)


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize(
    ("queries", "keys", "features", "group", "options"),
    [
        (520, 520, 72, 1, {}),
        pytest.param(1150, 1030, 40, 2, {}, marks=pytest.mark.card),
        pytest.param(1100, 1100, 128, 1, {"causal": True}, marks=pytest.mark.card),
        pytest.param(1300, 1200, 96, 1, {"causal": True, "softcap": 5}, marks=pytest.mark.card),
    ],
)
def test_query_sums_of_many_heads(family, queries, keys, features, group, options):
    """With this many heads, Hopper's kernel zeroes and rounds most of the sums itself."""
    heads = 4 if EMULATED else 96
    draw = Source(family.device, torch.bfloat16)
    q, k, v = draw.qkv(queries, keys, batch=(1,), heads=(heads * group, heads), features=features)
    check(family, q, k, v, **options)


def test_more_tiles_than_a_warp_searches_at_once(family, draw):
    q, k, v = draw.qkv(2200, 4300, batch=(1,), heads=(2, 1))
    blocks = draw.flags(9, 17, chance=0.4).repeat_interleave(256, 0).repeat_interleave(256, 1)
    check(family, q, k, v, mask=blocks[:2200, :4300] & draw.flags(2200, 4300, chance=0.9))


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("garbage", [math.nan, 3e38])
@pytest.mark.parametrize("features", [64, 128, 256, 512])
def test_garbage_in_padded_queries_and_keys(family, features, garbage, dtype):
    draw = Source(family.device, dtype)
    inputs = draw.qkv(200, 200, features=features)
    token = torch.arange(200, device=family.device)[:, None]
    real = (token >= 37) & (token < 171)
    ranges = real * draw.int32([37, 171])
    grad_out = draw.like(inputs[0])
    *spoilt, spoilt_gradient = (each.masked_fill(~real, garbage) for each in (*inputs, grad_out))
    attend = functools.partial(attentile.attention, key_ranges=ranges)
    with family.skip_if_declined():
        results = with_gradients(attend, spoilt, spoilt_gradient)
    assert_follows_formula(results, inputs, grad_out, key_ranges=ranges)


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("features", [192, 320])
def test_a_softcap_on_wide_rows_ignores_nan_in_padding(family, features):
    """The cap's derivative would carry the NaN past a weight of zero."""
    draw = Source(family.device, torch.bfloat16)
    inputs = draw.qkv(136, 136, batch=(1,), heads=(2, 1), features=features)
    token = torch.arange(136, device=family.device)[:, None]
    real = (token >= 37) & (token < 101)
    chosen = {"key_ranges": real * draw.int32([37, 101]), "softcap": 2.0}
    grad_out = draw.like(inputs[0])
    *spoilt, spoilt_gradient = (each.masked_fill(~real, math.nan) for each in (*inputs, grad_out))
    attend = functools.partial(attentile.attention, **chosen)
    results = with_gradients(attend, spoilt, spoilt_gradient)
    assert_follows_formula(results, inputs, grad_out, **chosen)
    # The exact route would repair the results too, but not to the same bits.
    assert_same_bits(results, with_gradients(attend, inputs, grad_out))


@pytest.mark.parametrize("features", [64, 128, 320])
@pytest.mark.parametrize(
    ("query_size", "value_size"),
    [(1, 1e-20), (1, 1e20), (1e-20, 1), (1e20, 1), (1e-15, 1e-15), (1e15, 1e15)],
)
def test_float32_of_any_size(family, query_size, value_size, features):
    q, k, v = Source(family.device, torch.float32).qkv(features=features)
    check(family, q * query_size, k / query_size, v * value_size, causal=True)


def test_float32_with_outliers(family):
    draw = Source(family.device, torch.float32)
    q, k, v = draw.qkv(150, 150, heads=(2, 2))
    v[..., 70, :] *= 1e15
    v[..., 20, 3] *= 1e4
    q[..., 5] *= 1e3
    k[..., 5] /= 1e3
    if results := check(family, q, k, v, causal=True):
        # A norm over all rows would hear only of those that see the outlier.
        expected = formula(q.double(), k.double(), v.double(), causal=True)["out"]
        for rows in (slice(0, 20), slice(20, 70)):
            assert_accurate("out", results["out"][..., rows, :], expected[..., rows, :])


def test_float32_over_many_keys(family):
    q, k, v = Source(family.device, torch.float32).qkv(64, 100_000, batch=(1,), heads=(1, 1))
    check(family, q, k, v, return_lse=True)
