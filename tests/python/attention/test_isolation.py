"""What a row of softmax attention cannot see never affects it or its gradients."""

import functools
import math

import pytest
import torch

import attentile
from support.accuracy import Conditioning, assert_accurate
from support.cache import Caches
from support.check import dropout_gains, results_and_gradients
from support.families import HALF_TYPES, each_type
from support.options import NAMES, example
from support.oracle import formula
from support.varlen import evaluate, packed, packed_formula

pytestmark = [pytest.mark.also_unforced, pytest.mark.also_unfused]


def _visible(q, k, v, options):
    geometry = {name: each for name, each in options.items() if name != "alibi_slopes"}
    zeros = (torch.zeros_like(each, dtype=torch.float64) for each in (q, k, v))
    return formula(*zeros, **geometry)["weights"] != 0


def _of_shared_heads(flags, tensor):
    """From a flag for each token of each query head to one for each row of `tensor`."""
    of_heads = flags.unflatten(-2, (tensor.shape[-3], -1)).sum(-2)
    return of_heads.sum_to_size(tensor.shape[:-1]) > 0


def check_isolation(family, draw, inputs, operand, token, garbage=math.nan, **options):
    """Spoils one token of the first head. Whatever does not depend on it must not notice."""
    q, k, v = inputs
    visible = _visible(q, k, v, options)
    given = {
        "out": draw.normal(*visible.shape[:-1], v.shape[-1], dtype=q.dtype),
        "lse": draw.normal(*visible.shape[:-1], dtype=torch.float32),
        "weights": draw.normal(*visible.shape, dtype=q.dtype),
    }
    given = {
        name: each for name, each in given.items() if options.get(f"return_{name}", name == "out")
    }
    arguments = {"q": q, "k": k, "v": v, **options}
    with family.skip_if_declined():
        clean = results_and_gradients(attentile.attention, arguments, given)
    gains = dropout_gains(q, k, v, options)
    expected = results_and_gradients(formula, arguments | {"dropout_gains": gains}, given, True)

    spoilt = (given["out"] if operand == "grad_out" else arguments[operand]).clone()
    spoilt[..., 0, token, :] = garbage
    if operand == "grad_out":
        given["out"] = spoilt
    else:
        arguments[operand] = spoilt
    if "weights" in given:
        given["weights"] = given["weights"].masked_fill(~visible, garbage)
    actual = results_and_gradients(attentile.attention, arguments, given)

    touched = torch.zeros_like(visible[..., 0])
    if operand in ("k", "v"):
        served = q.shape[-3] // spoilt.shape[-3]
        touched[..., :served, :] = visible[..., :served, :, token]
    else:
        touched[..., 0, token] = visible[..., 0, token, :].any(-1)
    scores = visible & touched[..., None]
    exempt = {
        "out": touched,
        "lse": touched,
        "weights": touched,
        "dq": touched.sum_to_size(q.shape[:-1]) > 0,
        "dk": _of_shared_heads(scores.any(-2), k),
        "dv": _of_shared_heads(scores.any(-2), v),
    }
    for name, result in actual.items():
        conditioning = None
        if name == "dbias":
            exempt[name] = scores.sum_to_size(result.shape) > 0
        elif name not in exempt:
            exempt[name] = torch.zeros_like(result, dtype=torch.bool)
            exempt[name][..., : q.shape[-3] // k.shape[-3]] = touched.any()
            # One sum for each head can be near zero by chance, with or without the garbage.
            conditioning = functools.partial(Conditioning, True, 0, 0, clean[name][~exempt[name]])
        kept = ~exempt[name]
        assert_accurate(
            name,
            result[kept],
            expected[name][kept],
            q.dtype,
            gradient=name[0] == "d",
            conditioning=conditioning,
        )
    if math.isnan(garbage):
        reached = actual["dq" if operand == "grad_out" else "out"]
        assert reached[exempt["dq" if operand == "grad_out" else "out"]].isnan().all()


@pytest.mark.parametrize("operand", ["q", "k", "v", "grad_out"])
@pytest.mark.parametrize("garbage", [math.nan, math.inf, "largest"])
@each_type((torch.float32, *HALF_TYPES))
def test_a_window_keeps_garbage_from_other_rows(family, draw, operand, garbage, dtype):
    inputs = draw.qkv(150, 150, batch=(1,), heads=(2, 1), dtype=dtype)
    garbage = torch.finfo(dtype).max if garbage == "largest" else garbage
    check_isolation(family, draw, inputs, operand, 70, garbage, window=(20, 0))


@pytest.mark.parametrize("operand", ["k", "v"])
@pytest.mark.parametrize("name", NAMES)
def test_every_option_keeps_a_hidden_nan_away(family, draw, name, operand):
    inputs = draw.qkv(40, 70, batch=(2,), heads=(2, 2), features=16)
    options = example(name, draw, *inputs[:2])
    hidden = draw.flags(40, 70)
    hidden[:, 33] = False
    options["mask"] = options.get("mask", hidden) & hidden
    check_isolation(family, draw, inputs, operand, 33, **options)


@pytest.mark.parametrize("operand", ["q", "k", "v", "grad_out"])
@pytest.mark.parametrize("shape", [(2, 2, 40, 70), (2, 40, 70), (2, 1, 1, 70)], ids=str)
def test_a_bias_of_minus_infinity_hides_nan(family, draw, shape, operand):
    bias = draw.normal(*shape).masked_fill(draw.flags(*shape, chance=0.6), -math.inf)
    bias[..., [0, -1]] = 0
    inputs = draw.qkv(40, 70, heads=(2, 2), features=16)
    check_isolation(family, draw, inputs, operand, 33, bias=bias, return_lse=True)


@pytest.mark.parametrize("hiding", ["mask", "causal", "documents"])
def test_nan_in_one_of_512_values(family, draw, hiding):
    key = torch.arange(512, device=family.device, dtype=torch.int32)
    first = key // 200 * 200
    token, options = {
        "mask": (200, {"mask": key != 200}),
        "causal": (200, {"causal": True}),
        "documents": (210, {"key_ranges": torch.stack([first, first + 200], -1)}),
    }[hiding]
    check_isolation(family, draw, draw.qkv(512, 512, batch=(), heads=(1, 1)), "v", token, **options)


@pytest.mark.parametrize("features", [(8, 20), 128, (192, 128), 256, 320], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_width_isolates(family, draw, features, deterministic):
    inputs = draw.qkv(50, 50, batch=(1,), heads=(2, 1), features=features)
    check_isolation(family, draw, inputs, "k", 30, window=(9, 0), deterministic=deterministic)


@pytest.mark.parametrize("operand", ["q", "k"])
def test_gradients_summed_over_batch_axes_isolate(family, draw, operand):
    q, k, v = draw.normal(2, 1, 2, 40, 16), draw.normal(1, 3, 1, 40, 16), draw.normal(1, 40, 16)
    check_isolation(family, draw, (q, k, v), operand, 20, window=(5, 0))


@pytest.mark.parametrize("page_size", [None, 1, 16])
@pytest.mark.parametrize(("queries", "keys"), [(4, 96), (4, 2048), (130, 256)])
@pytest.mark.parametrize("operand", ["k", "v"])
def test_the_last_cached_token_reaches_only_the_last_query(draw, operand, queries, keys, page_size):
    q, k, v = draw.qkv(queries, keys, batch=(1,), heads=(2, 1))
    expected = formula(q.double(), k.double(), v.double(), causal=True)
    {"k": k, "v": v}[operand][..., -1, :] = math.nan
    out, lse = Caches(k, v, [keys], page_size).attend(q, return_lse=True)
    assert_accurate("out", out[..., :-1, :], expected["out"][..., :-1, :])
    assert_accurate("lse", lse[..., :-1], expected["lse"][..., :-1], q.dtype)
    assert out[..., -1, :].isnan().all()


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=str)
def test_packed_tokens_do_not_see_later_ones(family, draw, options):
    if family.kernel == "unfused":
        pytest.skip("these kernels take no packed sequences")
    arguments = packed(draw, [30, 90, 40], slack=(3, 5), heads=(2, 1))
    options = {"window": (10, 0), "sinks": draw.normal(2), **options}
    expected = evaluate(packed_formula, *arguments, wide=True, **options)
    arguments[2][80] = math.nan
    actual = evaluate(attentile.attention_varlen, *arguments, **options)
    assert actual["out"][80:91].isnan().all()
    for name, first in (("out", 80), ("dq", 80), ("dk", 70), ("dv", 91)):
        kept = [*range(first), *range(91, len(arguments[0]))]
        assert_accurate(name, actual[name][kept], expected[name][kept], gradient=name != "out")
