"""Hopper's kernels for short rows. Every case first makes sure that it reaches them."""

import math

import pytest
import torch

import attentile
from attentile._native import library
from support import options
from support.check import assert_same_bits, check, with_gradients
from support.emulator import EMULATED
from support.families import HALF_TYPES, each_type
from support.tensors import LAYOUTS, Source
from support.varlen import check_packed, packed

pytestmark = [
    pytest.mark.per_device("cuda"),
    pytest.mark.skipif("sm90" not in library.kernel_families(), reason="needs a Hopper card"),
]

# Enough that blocks take whole groups of heads, and several sequences that share a bias.
MANY = 30 if EMULATED else 600


def assert_short(function, *arguments, passes=2, **chosen):
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in arguments]
    assert attentile.explain(function, *leaves, **chosen).count("(short rows)") == passes


def check_short(family, q, k, v, passes=2, **chosen):
    assert_short(attentile.attention, q, k, v, passes=passes, **chosen)
    return check(family, q, k, v, wanted=["q", "k", "v", "bias"], **chosen)


@each_type(HALF_TYPES)
@pytest.mark.parametrize("features", [8, 32, 40, (24, 64), 72, 128, (128, 20)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(9, 7), (49, 49), (70, 77), (130, 128)])
def test_sizes(family, queries, keys, features, dtype):
    check_short(family, *Source(family.device, dtype).qkv(queries, keys, features=features))


@pytest.mark.parametrize("features", [32, 64, 128])
@pytest.mark.parametrize("name", options.NAMES)
def test_options(family, draw, name, features):
    q, k, v = draw.qkv(81, 37 if features == 32 else 101, features=features)
    chosen = options.example(name, draw, q, k)
    if name == "weights" or chosen.get("return_weights"):
        check(family, q, k, v, wanted=["q", "k", "v", "bias"], through=["out", "lse"], **chosen)
    else:
        check_short(family, q, k, v, **chosen)


@pytest.mark.parametrize("name", ["plain", "causal-window", "mask", "dropout", "bias"])
@pytest.mark.parametrize(("keys", "features"), [(129, 64), (197, 64), (256, 32)])
def test_the_backward_pass_takes_more_keys(family, draw, name, keys, features):
    q, k, v = draw.qkv(197, keys, batch=(1,), features=features)
    check_short(family, q, k, v, passes=1, **options.example(name, draw, q, k))


@pytest.mark.parametrize("name", ["plain", "causal", "mask", "softcap"])
@pytest.mark.parametrize(("keys", "features"), [(12, (32, 192)), (64, 256)], ids=str)
def test_the_forward_pass_takes_more_features(family, draw, name, keys, features):
    q, k, v = draw.qkv(150, keys, batch=(9,), features=features)
    check_short(family, q, k, v, passes=1, **options.example(name, draw, q, k))


@pytest.mark.parametrize("name", ["causal", "ranges-per-query", "dropout", "shared-float32-bias"])
@pytest.mark.parametrize(("queries", "heads"), [(5, (7, 1)), (34, (6, 2)), (70, (6, 3, 1))])
def test_grouped_heads_share_tiles(family, draw, name, queries, heads):
    q, k, v = draw.qkv(queries, 70, batch=(MANY,), heads=heads, features=16)
    check_short(family, q, k, v, **options.example(name, draw, q, k))


@pytest.mark.parametrize("name", ["plain", "window", "mask"])
def test_blocks_split_the_queries_of_few_heads(family, draw, name):
    q, k, v = draw.qkv(1100, 77, batch=(1,), heads=(1, 1), features=40)
    check_short(family, q, k, v, **options.example(name, draw, q, k))


@each_type((torch.bfloat16, torch.float32))
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("tokens", [49, 100])
def test_a_shared_bias_gets_the_same_gradient_on_every_run(family, draw, tokens, heads, dtype):
    q, k, v = draw.qkv(tokens, tokens, batch=(MANY,), heads=(3, 3), features=32)
    bias = draw.normal(heads, tokens, tokens, dtype=dtype)
    first, second = (check_short(family, q, k, v, bias=bias, causal=True) for _ in range(2))
    assert_same_bits([first["dbias"]], [second["dbias"]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(family, draw, layout):
    inputs = [LAYOUTS[layout](each) for each in draw.qkv(70, 50)]
    assert_short(attentile.attention, *inputs)
    check(family, *inputs, gradient_layout=LAYOUTS[layout])


@pytest.mark.parametrize("factor", [30, 3000])
def test_large_logits(family, draw, factor):
    q, k, v = draw.qkv(70, 100)
    check(family, q * factor, k, v, large_logits=True, causal=True)


def test_garbage_in_padding_changes_no_bit(family, draw):
    """The exact route would round differently, so this also shows that it is not needed."""
    inputs = draw.qkv(100, 100)
    real = torch.arange(100, device=family.device) < draw.int32([37, 90])[:, None, None]
    mask = real[..., None] & real[..., None, :]
    assert_short(attentile.attention, *inputs, mask=mask)
    clean = [*inputs, draw.like(inputs[0])]
    dirty = [each.masked_fill(~real[..., None], math.nan) for each in clean]
    results = [
        with_gradients(lambda *qkv: attentile.attention(*qkv, mask=mask), each[:3], each[3])
        for each in (clean, dirty)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize("features", [32, 64, 128])
@pytest.mark.parametrize(
    "chosen", [{}, {"causal": True}, {"window": (9, 3), "softcap": 2.0}], ids=str
)
def test_packed_sequences(family, draw, chosen, features):
    queries, keys = (79, 0, 1, 16, 5, 130, 33), (79, 3, 1, 128, 0, 20, 33)
    arguments = packed(draw, queries, keys, features=features, slack=(3, 2))
    chosen = chosen | {"max_seqlen_q": 130, "max_seqlen_k": 128}
    assert_short(attentile.attention_varlen, *arguments, **chosen)
    check_packed(*arguments, **chosen)
