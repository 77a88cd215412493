"""A server's step with bad offsets, lengths, pages, scales and arguments."""

import math

import pytest
import torch

from support.accuracy import assert_accurate
from support.poison import poisoned_allocations
from support.step import FLOAT8, Step, same_bits

pytestmark = pytest.mark.per_device

_SEQUENCES = [(100, 1), (10, 50), (40, 60), (70, 2)]


def _is_refused(family, monkeypatch, step, message, **changes):
    """Returns whether a GPU would go on without ATTENTILE_CHECK."""
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=message):  # noqa: PT012
        patch.setenv("ATTENTILE_CHECK", "1")
        step.run(**changes)
    assert step.holds([length for length, _ in step.sequences])
    return family.gpu


def _spoils_only(step, spoiled, **changes):
    with poisoned_allocations():
        out, lse = step.run(return_lse=True, **changes)
    expected, _ = step.expected()
    for item in range(len(step.sequences)):
        rows = step.tokens(item)
        if item in spoiled:
            assert out[rows].isnan().all()
            assert lse[:, rows].isnan().all()
        else:
            assert_accurate("out", out[rows], expected[rows])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("index", "value", "first_bad"), [(0, -1, 0), (2, 0, 1), (3, 114, 2), (4, (1 << 31) - 1, 3)]
)
def test_a_bad_offset_spoils_the_rest(family, draw, monkeypatch, dtype, index, value, first_bad):
    step = Step(draw, _SEQUENCES)
    offsets = step.cu_seqlens.to(dtype, copy=True)
    offsets[index] = value
    message = rf"cu_seqlens_q\[{index}\] is {value}"
    if _is_refused(family, monkeypatch, step, message, cu_seqlens_q=offsets):
        _spoils_only(step, range(first_bad, 4), cu_seqlens_q=offsets)
        assert step.holds([at + n * (i < first_bad) for i, (at, n) in enumerate(_SEQUENCES)])


def test_a_sequence_past_max_seqlen_q(family, draw, monkeypatch):
    step = Step(draw, _SEQUENCES)
    if _is_refused(family, monkeypatch, step, "sequence 2 has 60 tokens in q", max_seqlen_q=50):
        _spoils_only(step, [2, 3], max_seqlen_q=50)
        assert step.holds([101, 60, 40, 70])


@pytest.mark.parametrize("item", [0, 2])
@pytest.mark.parametrize("value", [-1, 112, (1 << 32) + 3, (1 << 63) - 1])
def test_a_bad_length_spoils_its_own_sequence(family, draw, monkeypatch, item, value):
    step = Step(draw, _SEQUENCES)
    lengths = step.lengths.long()
    lengths[item] = value
    if _is_refused(family, monkeypatch, step, rf"\[{item}\] is {value}", cache_lengths=lengths):
        _spoils_only(step, [item], cache_lengths=lengths)
        assert step.holds([at + n * (i != item) for i, (at, n) in enumerate(_SEQUENCES)])


@pytest.mark.parametrize("item", [0, 2])
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("value", [-1, 1 << 20, (1 << 32) + 3])
def test_a_bad_page_spoils_its_own_sequence(family, draw, monkeypatch, item, page_size, value):
    step = Step(draw, _SEQUENCES, page_size=page_size)
    table = step.table.long()
    table[item, 1] = value
    message = rf"page_table\[{item}, 1\] is {value}"
    if _is_refused(family, monkeypatch, step, message, page_table=table):
        _spoils_only(step, [item], page_table=table)
        assert step.holds(step.totals)


def test_pages_that_a_step_does_not_need_may_be_anything(draw):
    step = Step(draw, [*_SEQUENCES, (0, 0), (90, 0)])
    expected = step.run(window=(20, 0))
    table = step.table.clone()
    table[0, :5] = table[1, 4:] = table[4:] = -1
    assert same_bits(step.run(window=(20, 0), page_table=table), expected)


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan])
def test_a_bad_scale_spoils_its_own_head(family, draw, monkeypatch, name, value):
    step = Step(draw, _SEQUENCES, scales=(0.5, 0.5))
    with pytest.raises(ValueError, match=f"{name} is {value:g}; expected a finite"):
        step.run(**{name: value})
    bad = {name: torch.tensor([0.5, value], device=family.device)}
    if _is_refused(family, monkeypatch, step, rf"{name}\[1\] is {value:g}", **bad):
        out = step.run(**bad)
        assert out[:, 2:].isnan().all()
        assert_accurate("out", out[:, :2], step.expected()[0][:, :2])
        side = name == "v_scale"
        cache = (step.k_cache, step.v_cache)[side]
        assert same_bits(cache[:, 1], step.holding(step.lengths)[side][:, 1])


def test_errors(draw):
    step = Step(draw, _SEQUENCES, features=(64, 32))
    k, v = step.new.values()
    float8 = {"k_cache": step.k_cache.to(FLOAT8), "v_cache": step.v_cache.to(FLOAT8)}
    dense = {"q": draw.normal(4, 4, 1, 64), "k": None, "v": None, "cu_seqlens_q": None}
    for changes, kind, words in [
        ({"q": step.q[None]}, ValueError, r"q has shape .*; expected \[tokens, heads, features\]"),
        ({"k": k[None]}, ValueError, r"k has shape .*; expected \[tokens, heads, features\]"),
        ({"v": v[:5]}, ValueError, "q has 113 tokens and v has 5"),
        ({"k": k[:, :1]}, ValueError, "k_cache has 2 heads and k has 1"),
        ({"v": None}, ValueError, r"k is given and v is not; .* k_cache\[\.\.\., :Dv\]"),
        ({"v_cache": step.k_cache[..., :32]}, ValueError, "k_cache .* overlaps v_cache"),
        ({"v_cache": step.k_cache[..., 32:], "v": None}, ValueError, "k is given and v is not"),
        ({"cu_seqlens_q": step.cu_seqlens[:3]}, ValueError, "has 2 sequences and page_table has 4"),
        ({"cu_seqlens_q": step.cu_seqlens[None]}, ValueError, "cu_seqlens_q has shape"),
        ({"cu_seqlens_q": step.cu_seqlens.float()}, TypeError, "cu_seqlens_q has type float32"),
        ({"cu_seqlens_q": step.offsets}, TypeError, "cu_seqlens_q is of type list"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
        (dense | {"max_seqlen_q": 1}, ValueError, "max_seqlen_q is 1; .* only with cu_seqlens_q"),
        ({"k_scale": 2.0}, ValueError, "k_scale is given and the cache has type"),
        ({"k_cache": float8["k_cache"]}, TypeError, "v_cache has type .* k_cache has float8"),
        ({"v_cache": float8["v_cache"]}, TypeError, "v_cache has type float8"),
        (float8 | {"q": step.q.to(FLOAT8)}, TypeError, "q has type float8_e4m3fn"),
        (float8 | {"k": k.to(FLOAT8)}, TypeError, "k has type float8_e4m3fn"),
        ({"k_cache": step.k_cache.to(torch.float8_e5m2)}, TypeError, "k_cache has type .*e5m2"),
        (float8 | {"k_scale": k.new_ones(3).float()}, ValueError, r"k_scale has shape \[3\]"),
        (float8 | {"v_scale": k.new_ones(2).half()}, TypeError, "v_scale has type float16"),
        (float8 | {"v_scale": "1"}, TypeError, "v_scale is of type str"),
    ]:
        with pytest.raises(kind, match=f"attention_with_cache: .*{words}"):
            step.run(**changes)
    assert step.holds(step.lengths.tolist())
