"""Keys that a row does not list, or that are hidden from it, never affect it or its gradients."""

import math

import pytest
import torch

from attentile import sparse
from support.accuracy import assert_accurate
from support.check import with_gradients
from support.key_lists import call_of, each_kind
from support.oracle import formula

pytestmark = pytest.mark.also_unforced


def _results(family, inputs, grad_out, **options):
    with family.skip_if_declined():
        return with_gradients(lambda *qkv: sparse.attention(*qkv, **options), inputs, grad_out)


def _expected(inputs, grad_out, **options):
    wide = [each.double() for each in inputs]
    return with_gradients(lambda *qkv: formula(*qkv, **options)["out"], wide, grad_out.double())


def _visible(inputs, **options):
    zeros = (torch.zeros_like(each, dtype=torch.float64) for each in inputs)
    return formula(*zeros, **options)["weights"] != 0


def _hiding(name, draw, queries, keys):
    if name == "causal":
        return {"causal": True, "query_offset": keys // 2 - queries // 2}
    if name == "ranges":
        return {"key_ranges": draw.int32([13, keys - 70])}
    return {"mask": draw.flags(queries, keys) & draw.flags(keys)} if name == "mask" else {}


each_hiding = pytest.mark.parametrize("hiding", ["none", "causal", "ranges", "mask"])


@each_kind
@each_hiding
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_keys_that_no_row_sees_may_hold_anything(family, draw, kind, hiding, garbage):
    (q, k, v, indices), options = call_of(kind, draw, batch=(1,), heads=(2, 1))
    # A kernel might read the first key in place of a void entry.
    options["indices"] = torch.where(indices == 0, -1, indices)
    options |= _hiding(hiding, draw, q.shape[-2], k.shape[-2])
    grad_out = draw.like(q)
    unseen = ~_visible((q, k, v), **options).flatten(0, -2).any(dim=0)
    spoilt = [each.masked_fill(unseen[:, None], garbage) for each in (k, v)]
    found = _results(family, (q, *spoilt), grad_out, **options)
    expected = _expected((q, k, v), grad_out, **options)
    for name, result, truth in zip(("out", "dq", "dk", "dv"), found, expected, strict=True):
        assert_accurate(name, result, truth, gradient=name != "out")
    assert not any(gradient[..., unseen, :].any() for gradient in found[2:])


@each_kind
@each_hiding
@pytest.mark.parametrize("operand", ["k", "v"])
def test_a_nan_reaches_only_the_rows_that_see_it(family, draw, kind, hiding, operand):
    (q, k, v, indices), options = call_of(kind, draw, batch=(1,), heads=(2, 1))
    options |= {"indices": indices} | _hiding(hiding, draw, q.shape[-2], k.shape[-2])
    grad_out = draw.like(q)
    visible = _visible((q, k, v), **options)[0, 0]
    viewers = visible.sum(dim=0)
    key = int(torch.where(viewers > 0, viewers, len(visible) + 1).argmin())
    inputs = {"q": q, "k": k.clone(), "v": v.clone()}
    inputs[operand][..., key, :] = math.nan

    found = _results(family, inputs.values(), grad_out, **options)
    expected = _expected((q, k, v), grad_out, **options)
    rows = visible[:, key]
    keys = visible[rows].any(dim=0)
    assert found[0][..., rows, :].isnan().all()
    names, touched = ("out", "dq", "dk", "dv"), (rows, rows, keys, keys)
    for name, result, truth, exempt in zip(names, found, expected, touched, strict=True):
        kept = (..., ~exempt, slice(None))
        assert_accurate(name, result[kept], truth[kept], gradient=name != "out")


@each_kind
def test_a_query_that_lists_nothing_may_hold_anything(family, draw, kind):
    (q, k, v, indices), options = call_of(kind, draw, batch=(1,), heads=(2, 1))
    indices[..., 0, :] = -1
    options["indices"], grad_out = indices, draw.like(q)
    expected = _expected((q, k, v), grad_out, **options)
    q[..., 0, :] = grad_out[..., 0, :] = math.nan
    found = _results(family, (q, k, v), grad_out, **options)
    for name, result, truth in zip(("out", "dq", "dk", "dv"), found, expected, strict=True):
        assert_accurate(name, result, truth, gradient=name != "out")


@each_kind
def test_values_near_the_largest_number_stay_finite(family, draw, kind):
    (q, k, v, indices), options = call_of(kind, draw, batch=(1,), heads=(2, 1))
    v = (v.sigmoid() * 0.5 + 0.25) * torch.finfo(v.dtype).max
    with family.skip_if_declined():
        out = sparse.attention(q, k, v, indices, **options)
    expected = formula(q.double(), k.double(), v.double(), indices=indices, **options)["out"]
    assert_accurate("out", out, expected)
