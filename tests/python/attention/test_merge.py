"""merge_attention, against its formula in float64 and against attention over all the keys."""

import math
import os
import random

import pytest
import torch

import attentile
from attentile._attention.merge import _in_pytorch
from support.accuracy import assert_accurate
from support.families import each_type
from support.oracle import formula
from support.poison import poisoned_allocations
from support.tensors import LAYOUTS, leaves


def _wide(dtype):
    return dtype if dtype == torch.float64 else torch.float32


def _draw_parts(draw, count, shape=(2, 3, 5, 24), dtype=None):
    dtype = dtype or draw.dtype
    outs = [draw.normal(*shape, dtype=dtype) for _ in range(count)]
    return outs, [draw.normal(*shape[:-1], dtype=_wide(dtype)) for _ in range(count)]


def _merged(outs, lses):
    lses = torch.stack(torch.broadcast_tensors(*lses))
    weights = lses.softmax(0)[..., None]
    return sum(weight * out for weight, out in zip(weights, outs, strict=True)), lses.logsumexp(0)


def _check(draw, outs, lses, merge=attentile.merge_attention):
    count, inputs = len(outs), leaves(*outs, *lses)
    exact = leaves(*(each.double() for each in inputs))
    with poisoned_allocations():
        results = merge(inputs[:count], inputs[count:])
        given = [draw.like(each) for each in results]
        gradients = torch.autograd.grad(results, inputs, given)
    expected = _merged(exact[:count], exact[count:])
    wanted = torch.autograd.grad(expected, exact, [each.double() for each in given])
    for name, actual, right in zip(("out", "lse"), results, expected, strict=True):
        assert_accurate(name, actual, right)
    for index, (actual, right) in enumerate(zip(gradients, wanted, strict=True)):
        assert_accurate(f"gradient {index}", actual, right, gradient=True)
    return results


@each_type()
@pytest.mark.parametrize("count", [1, 2, 8, 19])
def test_values_and_gradients(draw, dtype, count):
    assert _check(draw, *_draw_parts(draw, count, dtype=dtype))[0].dtype == dtype


@pytest.mark.per_device
@pytest.mark.parametrize(
    "shape", [(7,), (33, 1), (2, 3, 300), (2, 1, 2, 1, 2, 2, 3, 9), (0, 4, 8), (3, 4, 0), (900, 64)]
)
def test_shapes(draw, shape):
    _check(draw, *_draw_parts(draw, 3, shape))


@pytest.mark.per_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(draw, layout):
    outs, lses = _draw_parts(draw, 3)
    outs[0], lses[1] = LAYOUTS[layout](outs[0]), LAYOUTS[layout](lses[1])
    out, _ = _check(draw, outs, lses)
    assert out.transpose(1, 2).is_contiguous() == (layout == "token-major")


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", 10))))
def test_random_merges(family, draw, seed):
    chance = random.Random(seed)
    shape = [*chance.choices([1, 2, 5], k=chance.randrange(3)), 37, chance.choice([7, 64, 130])]
    outs, lses = _draw_parts(draw, chance.randint(2, 11), shape, chance.choice(family.dtypes))
    outs, lses = ([chance.choice([*LAYOUTS.values()])(x) for x in each] for each in (outs, lses))
    _check(draw, outs, lses)


@pytest.mark.per_device
def test_mixed_types_broadcast_batches_and_stacks(draw):
    outs, lses = _draw_parts(draw, 3, dtype=torch.float32)
    assert _check(draw, [outs[0].bfloat16(), outs[1], outs[2].half()], lses)[0].dtype == torch.float
    _check(draw, [outs[0][:1], outs[1], outs[2][0]], [lses[0][:1], lses[1], lses[2][0]])
    stacked = attentile.merge_attention(torch.stack(outs), torch.stack(lses))
    assert all(map(torch.equal, stacked, attentile.merge_attention(outs, lses)))


@pytest.mark.per_device
def test_parts_of_the_keys_give_the_whole(draw):
    inputs = leaves(*draw.qkv(20, 50, batch=(1,), dtype=torch.float32), draw.normal(4).float())
    q, k, v, sinks = inputs
    parts = [
        attentile.attention(
            q,
            k[:, :, first:end],
            v[:, :, first:end],
            causal=True,
            query_offset=30 - first,
            sinks=sinks if first == 0 else None,
            return_lse=True,
        )
        for first, end in ((0, 35), (35, 35), (35, 50))
    ]
    out, lse = attentile.merge_attention(*zip(*parts, strict=True))
    exact = leaves(*(each.double() for each in inputs))
    expected = formula(*exact[:3], causal=True, sinks=exact[3])
    assert_accurate("out", out, expected["out"])
    assert_accurate("lse", lse, expected["lse"])
    given = draw.like(out)
    wanted = torch.autograd.grad(expected["out"], exact, given.double())
    for actual, right in zip(torch.autograd.grad(out, inputs, given), wanted, strict=True):
        assert_accurate("gradient", actual, right, gradient=True)


def _fallback(outs, lses):
    return _in_pytorch([x for part in zip(outs, lses, strict=True) for x in part], (False,))


@pytest.mark.parametrize("merge", [attentile.merge_attention, _fallback])
def test_rows_that_saw_no_key_count_for_nothing(draw, merge):
    outs, lses = _draw_parts(draw, 2, (3, 16))
    for part, rows in ((0, [0, 1]), (1, [0])):
        outs[part][rows], lses[part][rows] = math.nan, -math.inf
    inputs = leaves(*outs, *lses)
    out, lse = merge(inputs[:2], inputs[2:])
    assert not out[0].any()
    assert torch.equal(out[1], outs[1][1])
    assert lse[:2].tolist() == [-math.inf, lses[1][1]]
    gradients = torch.autograd.grad((out, lse), inputs, (draw.like(out), torch.ones_like(lse)))
    assert not any(each[0].any() for each in gradients)
    assert not gradients[0][1].any()
    assert [float(each[1]) for each in gradients[2:]] == [0, 1]


def test_extreme_lses_and_nan(draw):
    outs, lses = _draw_parts(draw, 2, (4, 16))
    lowest = torch.finfo(torch.float32).min
    lses[0][:3] = torch.tensor([lowest, -lowest, math.nan])
    lses[1][:2] = lowest
    outs[1][3, 5] = math.nan
    out, lse = attentile.merge_attention(outs, lses)
    assert_accurate("mean", out[0], (outs[0][0].double() + outs[1][0].double()) / 2)
    assert torch.equal(out[1], outs[0][1])
    assert lse[:2].tolist() == [lowest, -lowest]
    assert out[2].isnan().all()
    assert lse[2].isnan()
    assert out[3].isnan().nonzero().tolist() == [[5]]


@pytest.mark.per_device
def test_one_gradient_of_one_result(draw):
    outs, lses = _draw_parts(draw, 2)
    lses[1].requires_grad_()
    (gradient,) = torch.autograd.grad(attentile.merge_attention(outs, lses)[1].sum(), lses[1])
    assert_accurate("gradient", gradient, (lses[1].double() - lses[0].double()).sigmoid())


@pytest.mark.per_device("cpu")
def test_compile_explain_and_second_derivative(draw):
    outs, lses = _draw_parts(draw, 2)
    compiled = torch.compile(attentile.merge_attention, fullgraph=True, backend="aot_eager")
    _check(draw, outs, lses, compiled)
    assert attentile.explain(attentile.merge_attention, outs, lses).count("kernel: cpu") == 1
    lses = leaves(*lses)
    assert attentile.explain(attentile.merge_attention, outs, lses).count("kernel: cpu") == 2
    loss = attentile.merge_attention(outs, lses)[0].sum()
    (gradient,) = torch.autograd.grad(loss, lses[0], create_graph=True)
    with pytest.raises(ValueError, match="second derivatives"):
        gradient.sum().backward()


@pytest.mark.per_device("cpu")
def test_errors(draw):
    (a, b), (p, r) = _draw_parts(draw, 2)
    for outs, lses, kind, words in [
        ([], [], ValueError, "0 outs and 0 lses"),
        ([a, b], [p], ValueError, "2 outs and 1 lses"),
        (None, [p], TypeError, "outs is of type NoneType"),
        ([a, b], [p, 1.0], TypeError, r"lses\[1\] is of type float"),
        ([a, b[..., :3]], [p, r], ValueError, r"outs\[1\] has shape \[2, 3, 5, 3\]"),
        ([a, b], [p, r.mT], ValueError, r"lses\[1\] has shape \[2, 5, 3\]; expected \[2, 3, 5\]"),
        ([a, b], [p, r.half()], TypeError, r"lses\[1\] has type float16; expected float32"),
        ([a, b.double()], [p, r], TypeError, r"outs\[1\] has type float64"),
        ([a, b.to("meta")], [p, r], ValueError, r"outs\[1\] is on meta"),
    ]:
        with pytest.raises(kind, match=words):
            attentile.merge_attention(outs, lses)
