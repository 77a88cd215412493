"""A result of softmax attention that is finite in its type comes out finite, and accurate."""

import math

import pytest
import torch

import attentile
from support.accuracy import assert_accurate, distance, norm
from support.check import check, results_and_gradients
from support.oracle import formula
from support.tensors import Source

pytestmark = [pytest.mark.also_unforced, pytest.mark.also_unfused]


def _both(family, inputs, grad_out, **options):
    """What the library gives, and what float64 does."""
    arguments = dict(zip("qkv", inputs, strict=True)) | options
    given = {"out": grad_out}
    with family.skip_if_declined():
        actual = results_and_gradients(attentile.attention, arguments, given)
    return actual, results_and_gradients(formula, arguments, given, True)


@pytest.mark.parametrize("queries", [2, 140])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e35), (torch.float32, 2e37)])
def test_huge_values_and_one_key_far_above_the_rest(family, draw, queries, dtype, size):
    q, k, v = draw.qkv(queries, 1024, batch=(1,), heads=(1, 1), dtype=dtype)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[..., 700, 0] = 10, 1
    check(family, q, k, (v + 8) * size, scale=1.0, return_lse=True, wanted=["v"])


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("factor", [1e9, 1e-9])
@pytest.mark.parametrize("features", [2, 64])
def test_each_feature_of_float32_values_is_accurate(family, draw, queries, factor, features):
    q, k, v = draw.qkv(queries, 90, features=(64, features), dtype=torch.float32)
    v[..., 1] *= factor
    grad_out = draw.normal(*q.shape[:-1], features, dtype=torch.float32)
    grad_out[..., 1] /= factor
    actual, expected = _both(family, (q, k, v), grad_out)
    others = torch.arange(features) != 1
    for name, result in actual.items():
        for part in (others, ~others) if name in ("out", "dv") else (slice(None),):
            assert_accurate(
                name, result[..., part], expected[name][..., part], gradient=name != "out"
            )


def test_features_of_float32_queries_and_keys_may_differ_in_size(family, draw):
    q, k, v = draw.qkv(70, 90, batch=(1,), dtype=torch.float32)
    q[..., 3] *= 1e9
    k[..., 3] *= 1e-9
    actual, expected = _both(family, (q, k, v), draw.like(q))
    for name, result in actual.items():
        for part in (slice(3, 4), slice(4, None)):
            assert_accurate(
                name, result[..., part], expected[name][..., part], gradient=name != "out"
            )


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("outlier", [1e12, math.inf])
def test_one_outlier_in_float32_values_spares_the_other_features(family, draw, queries, outlier):
    q, k, v = draw.qkv(queries, 90, batch=(1,), dtype=torch.float32)
    v[..., 40, 0] = outlier
    actual, expected = _both(family, (q, k, v), draw.like(q))
    for part in (slice(0, 1), slice(1, None)):
        assert_accurate("out", actual["out"][..., part], expected["out"][..., part])


def test_float16_gradients_of_logits_may_pass_the_top(family, draw):
    q, k, v = draw.qkv(70, 70, batch=(1,), heads=(2, 2), dtype=torch.float16)
    grad_out = (4096 * draw.like(q).float()).half()
    actual, expected = _both(family, (q / 16, k / 16, v * 8), grad_out, causal=True)
    for name, result in actual.items():
        assert_accurate(name, result, expected[name], gradient=name != "out")


@pytest.mark.parametrize("shared_by", ["heads", "batch", "second batch axis"])
def test_float16_parts_of_a_gradient_may_pass_the_top(family, draw, shared_by):
    q, k, v = draw.qkv(400, 4, batch=(), heads=(1, 1), dtype=torch.float16)
    shape = {"heads": (8,), "batch": (8, 1), "second batch axis": (2, 1, 1)}[shared_by]
    if shared_by == "second batch axis":
        q, k, v = (each.expand(1, 3, *each.shape).contiguous() for each in (q, k, v))
    signed = torch.tensor([1000, -992]).repeat(shape[0] // 2).view(*shape, 1, 1).to(q)
    q = (q * torch.ones_like(signed)).contiguous()
    actual, expected = _both(family, (q, k, v / 64), signed.expand_as(q))
    assert_accurate("dv", actual["dv"], expected["dv"], gradient=True)
    assert actual["dk"].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 100.0}, {"return_lse": True, "sinks": 14.0}],
    ids=["plain", "softcap", "sinks"],
)
@pytest.mark.parametrize(("features", "offsets"), [(256, (0.5, 2, 3)), (64, (0, 8, 8))], ids=str)
def test_float32_inputs_with_large_means(family, draw, features, offsets, options):
    """The gradient of q is then a small difference of large terms."""
    inputs = draw.qkv(256, 256, batch=(1,), heads=(1, 1), features=features, dtype=torch.float32)
    inputs = [each + offset for each, offset in zip(inputs, offsets, strict=True)]
    options = {"causal": True} | options
    if "sinks" in options:
        options["sinks"] = inputs[0].new_full((1,), options["sinks"] * offsets[0])
    grad_out = draw.like(inputs[0])
    actual, expected = _both(family, inputs, grad_out, **options)
    arguments = dict(zip("qkv", inputs, strict=True)) | options
    unfused = results_and_gradients(formula, arguments, {"out": grad_out})
    bound = max(4e-6 * norm(expected["dq"]), 2 * distance(unfused["dq"], expected["dq"]))
    assert distance(actual["dq"], expected["dq"]) <= bound


# The factors of q, k, v and the gradient of out.
_SIZES = {
    "tiny values": (1, 1, 1e-36, 1),
    "tiny gradient": (1, 1, 1, 1e-36),
    "both small": (1, 1, 1e-18, 1e-18),
    "tiny queries": (1e-36, 1e36, 1, 1),
    "tiny keys": (1e36, 1e-36, 1, 1),
    "huge values": (1, 1, 1e35, 1),
    "huge gradient": (1, 1, 1e-30, 1e35),
    "huge products": (1e-6, 1e-6, 1e21, 1e21),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("sizes", _SIZES)
def test_the_ends_of_the_range(family, sizes, queries, dtype):
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(queries, 200)
    *inputs, grad_out = (
        x * size for x, size in zip((q, k, v, draw.like(q)), _SIZES[sizes], strict=True)
    )
    options = {"bias": draw.normal(queries, 200), "sinks": draw.normal(4) + 4}
    options |= {"alibi_slopes": draw.normal(2, 4).abs() / 16, "causal": True}
    # Their gradients would be past the top.
    actual, expected = _both(
        family, inputs, grad_out, **{} if sizes == "huge products" else options
    )
    for name, result in actual.items():
        assert_accurate(name, result, expected[name], gradient=name != "out")


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("power", [-63, -60, 63])
def test_scale_at_the_ends_of_float32(family, draw, power, dtype, queries):
    q, k, v = draw.qkv(queries, 90, batch=(1,), dtype=dtype)
    check(family, q * 2.0**power, k * 2.0**power, v, scale=2.0 ** (-2 * power - 3))


def test_every_product_is_past_the_bottom_of_float32(family, draw):
    q, k, v = draw.qkv(70, 90, batch=(1,), dtype=torch.bfloat16)
    check(family, q.abs() * 2.0**64, k.abs() * -(2.0**64), v, scale=2.0**-133, wanted=["v"])


def _products_past_the_bottom(draw, queries, dtype, size):
    """An even query's products are -size^2 or less, and a quarter of the keys tie for first."""
    q, k, v = draw.qkv(queries, 90, batch=(1,), heads=(2, 1), dtype=dtype)
    q, k = torch.zeros_like(q), k * size
    q[..., ::2, 0] = size
    k[..., 0] = -size * (1 + torch.arange(90, device=k.device) % 4 / 8)
    return q, k, v


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("features", [64, 128, 320])
@pytest.mark.parametrize("keys", [90, 400])
@pytest.mark.parametrize("overflowing", ["first", "last", "all"])
def test_products_that_overflow_beside_the_lowest_bias(
    family, draw, queries, features, keys, overflowing
):
    """One such key has no bias, and wins. If all overflow, the bias absorbs their logits."""
    q, k, v = draw.qkv(
        queries, keys, batch=(1,), heads=(2, 1), features=features, dtype=torch.bfloat16
    )
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0] = 2.0**66
    chosen = {"first": 0, "last": -1, "all": slice(None)}[overflowing]
    k[..., chosen, 0] = -(2.0**66)
    bias = torch.full((queries, keys), torch.finfo(torch.float32).min, device=q.device)
    if overflowing != "all":
        bias[:, chosen] = 0
    actual, expected = _both(family, (q, k, v), draw.like(q), bias=bias, scale=1e-10)
    for name in ("out", "dv"):
        assert_accurate(name, actual[name], expected[name], q.dtype, gradient=name == "dv")


def _option(name, draw, queries, dtype):
    mask = draw.normal(queries, 90) > -1
    mask[2] = False
    return {
        "plain": {},
        "causal": {"causal": True},
        "mask": {"mask": mask},
        "bias": {"bias": draw.normal(queries, 90, dtype=dtype).masked_fill(~mask, -math.inf)},
        "sinks": {"sinks": torch.tensor([-3e38, 1], device=mask.device)},
        "huge softcap": {"softcap": 1e35},
    }[name]


@pytest.mark.parametrize("option", ["plain", "causal", "mask", "bias", "sinks", "huge softcap"])
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [
        (torch.bfloat16, 2.0**66, 1e-10),
        (torch.bfloat16, 1.25 * 2.0**64, 1 / 8),
        (torch.float32, 1e20, 1e-10),
    ],
    ids=["bfloat16", "bfloat16-usual-scale", "float32"],
)
def test_a_row_whose_products_all_pass_the_bottom_sees_its_keys(
    family, draw, dtype, size, scale, queries, option
):
    inputs = _products_past_the_bottom(draw, queries, dtype, size)
    options = _option(option, draw, queries, dtype) | {"scale": scale, "return_lse": True}
    actual, expected = _both(family, inputs, draw.like(inputs[0]), **options)
    for name, result in actual.items():
        assert_accurate(name, result, expected[name], dtype, gradient=name.startswith("d"))
