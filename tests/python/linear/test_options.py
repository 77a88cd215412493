"""Linear attention against its oracle: options, types, shapes and layouts."""

import math

import pytest
import torch

import attentile
from support.accuracy import assert_accurate
from support.families import each_type
from support.linear import (
    TYPES,
    both_passes,
    check,
    draw_decay,
    draw_state,
    every_option,
    oracle,
    ours,
)
from support.tensors import LAYOUTS

both_orders = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])


def without_state(q, k, v, **options):
    return [attentile.linear_attention(q, k, v, **options)]


@each_type()
@both_orders
@pytest.mark.parametrize("features", [64, 128])
def test_plain_product(draw, dtype, causal, features):
    inputs = draw.qkv(200, 200, heads=(2, 2), features=features, dtype=dtype)
    check(inputs, without_state, outputs=1, causal=causal)


@each_type()
@both_orders
@pytest.mark.parametrize("features", [(40, 72), (136, 200)], ids=str)
def test_every_option_at_once(draw, dtype, causal, features):
    q, k, v = draw.qkv(150 if causal else 70, 150, features=features, dtype=dtype)
    check((q, k, v), **every_option(draw, k, v, causal))


@both_orders
@pytest.mark.parametrize(
    "options",
    [
        {"feature_map": "relu"},
        {"feature_map": "elu+1"},
        {"feature_map": "relu", "normalize": True},
        {"feature_map": "elu+1", "normalize": True, "eps": 30.0},
        {"scale": -0.7},
        {"scale": 0.0},
    ],
    ids=str,
)
def test_each_option(draw, causal, options):
    for dtype in (torch.float32, torch.bfloat16):
        check(draw.qkv(130, 130, features=48, dtype=dtype), causal=causal, **options)


@each_type(TYPES)
@pytest.mark.parametrize("strength", [1e-4, 0.05, 1, 5])
def test_decay(draw, dtype, strength):
    q, k, v = draw.qkv(300, 300, heads=(2, 2), features=32, dtype=dtype)
    log_decay = draw_decay(draw, 2, 2, 300, strength=strength)
    options = {"log_decay": log_decay, "initial_state": draw_state(draw, k, v)}
    check((q, k, v), wanted=["q", "k", "v", "log_decay", "kv"], causal=True, **options)


def test_the_gradient_of_a_decay_is_accurate_beside_larger_tokens(draw):
    """A running sum would carry the rounding errors of the large tokens over to the small ones."""
    q, k, v = draw.qkv(450, 450, batch=(1,), heads=(1, 1), features=16, dtype=torch.bfloat16)
    v[..., :30, :] *= 4096
    v[..., -30:, :] *= 4096
    options = {"causal": True, "log_decay": draw_decay(draw, 1, 1, 450, strength=1)}
    found, expected = (
        both_passes(function, (q, k, v), options, dtype, outputs=1)["gradient of log_decay"]
        for function, dtype in ((ours, None), (oracle, torch.float64))
    )
    small = slice(70, 420)
    assert_accurate("log_decay", found[..., small], expected[..., small], q.dtype, gradient=True)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("shape", [(), (150,), (2, 1), (2, 1, 150), (1, 2, 150)], ids=str)
def test_decay_broadcasts(draw, dtype, shape):
    # With inputs of one sign nothing cancels in the gradient's sum over the broadcast axes.
    inputs = [each.abs() for each in draw.qkv(150, 150, features=(16, 136), dtype=dtype)]
    check(inputs, causal=True, log_decay=draw_decay(draw, *shape))


@each_type((torch.float16, torch.bfloat16))
def test_decay_in_the_inputs_type(draw, dtype):
    log_decay = draw_decay(draw, 2, 2, 100, dtype=dtype)
    check(draw.qkv(100, 100, dtype=dtype), causal=True, log_decay=log_decay)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("length", [1, 2, 15, 17, 63, 64, 65, 128, 129])
def test_lengths(draw, dtype, length):
    q, k, v = draw.qkv(length, length, features=24, dtype=dtype)
    check((q, k, v), **every_option(draw, k, v))


@pytest.mark.parametrize(
    "features",
    [(1, 1), (1, 70), (3, 5), (65, 1), (129, 63), (256, 256), (2048, 9), (7, 2048)],
    ids=str,
)
@each_type((torch.float32, torch.bfloat16))
def test_feature_sizes(draw, dtype, features):
    q, k, v = draw.qkv(70, 70, batch=(2,), heads=(2, 2), features=features, dtype=dtype)
    options = {"log_decay": draw_decay(draw, 2, 2, 70), "initial_state": draw_state(draw, k, v)}
    check((q, k, v), causal=True, feature_map="elu+1", **options)


@pytest.mark.per_device
def test_the_largest_state(draw):
    check(draw.qkv(70, 70, batch=(), heads=(1, 1), features=2048), causal=True)


@both_orders
@each_type(TYPES)
@pytest.mark.card  # the emulator has too few multiprocessors to cut it
def test_a_long_sequence_is_cut_into_segments(draw, dtype, causal, set_threads):
    set_threads(16)
    q, k, v = draw.qkv(1500, 1500, batch=(1,), heads=(2, 1), features=(72, 40), dtype=dtype)
    options = every_option(draw, k, v, causal)
    if causal:
        options["log_decay"] /= 50
    assert "scan over segments" in attentile.explain(attentile.linear_attention, q, k, v, **options)
    check((q, k, v), **options)


@both_orders
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": (0,)},
        {"heads": (0, 0)},
        {"heads": (0, 2)},
        {"queries": 0, "keys": 0},
        {"features": (0, 8)},
        {"features": (8, 0)},
    ],
    ids=str,
)
def test_empty_axes(draw, causal, sizes):
    q, k, v = draw.qkv(**{"queries": 9, "keys": 9, "features": 8, **sizes})
    check((q, k, v), **every_option(draw, k, v, causal))


@pytest.mark.parametrize(("queries", "keys"), [(0, 9), (9, 0), (1, 200), (200, 1)])
def test_queries_and_keys_differ_without_causal(draw, queries, keys):
    q, k, v = draw.qkv(queries, keys, features=16)
    check((q, k, v), **every_option(draw, k, v, causal=False))


@both_orders
def test_batch_axes_broadcast(draw, causal):
    q, k, v = draw.normal(2, 1, 4, 70, 16), draw.normal(3, 2, 70, 16), draw.normal(2, 70, 24)
    state = draw_state(draw, k[:1, :1], v)
    check((q, k, v), causal=causal, initial_state=state, key_lengths=draw.int32([[70], [33]]))


def test_matrices_need_no_head_axis(draw):
    q, k, v = draw.qkv(70, 70, batch=(), heads=(1, 1))
    whole, state = attentile.linear_attention(q, k, v, causal=True, return_state=True)
    out, bare = attentile.linear_attention(q[0], k[0], v[0], causal=True, return_state=True)
    assert all(map(torch.equal, (out, *bare), (whole[0], state.kv[0], state.k_sum[0])))


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(draw, dtype, layout):
    q, k, v = draw.qkv(70, 70, heads=(2, 2), features=(16, 24), dtype=dtype)
    options, arrange = every_option(draw, k, v), LAYOUTS[layout]
    options["log_decay"] = arrange(options["log_decay"])
    options["initial_state"] = tuple(map(arrange, options["initial_state"]))
    check([arrange(each) for each in (q, k, v)], **options)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "log_decay", "kv", "k_sum"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_one_gradient_alone(draw, wanted, outputs):
    q, k, v = draw.qkv(100, 100, features=16)
    check((q, k, v), wanted=[wanted], outputs=outputs, **every_option(draw, k, v))


@both_orders
@each_type(TYPES)
def test_nothing_past_a_length_matters(draw, dtype, causal):
    q, k, v = draw.qkv(140, 140, batch=(4,), features=32, dtype=dtype)
    options = every_option(draw, k, v, causal)
    options["key_lengths"] = lengths = draw.int32([0, 64, 77, 140]).long()
    for item, length in enumerate(lengths.tolist()):
        k[item, :, length:] = v[item, :, length:] = math.nan
        if causal:
            options["log_decay"][item, :, length:] = math.nan
    found = check((q, k, v), **options)
    assert not found["gradient of k"][2, :, 77:].any()
    assert torch.equal(found["kv"][0], options["initial_state"].kv[0])
