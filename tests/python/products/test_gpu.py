"""What only the GPU's product kernels have: their choice, long schedules, and stores by boxes."""

import math

import pytest
import torch

from attentile import attention_scores, batched_matmul, explain, triangular_matmul
from attentile._products import blas
from support.accuracy import assert_accurate
from support.emulator import EMULATED
from support.families import each_type
from support.products import above, check, scores_formula, spoiled_above
from support.tensors import LAYOUTS, padded_with_nan

pytestmark = pytest.mark.gpu

_TYPES = (torch.float32, torch.bfloat16)


@pytest.fixture(autouse=True)
def _own_kernels(monkeypatch):
    monkeypatch.setattr(blas, "suits", lambda tensors: False)


def _blocks():
    return 6 if EMULATED else torch.cuda.get_device_properties().multi_processor_count


def test_explain_says_why_the_hopper_kernel_declines(family, draw):
    q, k, _ = draw.qkv(40, 72, features=16)
    if family.kernel == "sm80":
        assert "kernel: cuda sm80\ndeclined: sm90" in explain(attention_scores, q, k)
        return
    assert "kernel: cuda sm90" in explain(attention_scores, q, k)
    for inputs, reason in [
        ((LAYOUTS["misaligned"](q), k), "cannot follow"),
        ((draw.normal(2, 3, 2, 8, 16).permute(2, 1, 0, 3, 4), draw.normal(2, 3, 2, 8, 16)), None),
        ((draw.normal(3, 3, 3, 8, 16)[:2, :2, :2], draw.normal(2, 2, 2, 8, 16)), "cannot follow"),
        ((draw.normal(8, 4096), draw.normal(8, 4096)), "in parts"),
    ]:
        assert (reason or "kernel: cuda sm90") in explain(attention_scores, *inputs)
        check(attention_scores, *inputs)


@each_type(_TYPES)
def test_a_block_takes_many_tasks(draw, dtype):
    items = 35 * _blocks() + 1
    x, y = (draw.normal(items, 8, 8, dtype=dtype) for _ in range(2))
    assert_accurate("out", batched_matmul(x, y), x.double() @ y.double())


@pytest.mark.card
def test_a_result_far_larger_than_the_cache(draw):
    q, k = draw.normal(2, 5000, 16), draw.normal(2, 20_008, 16)
    out = attention_scores(q, k)
    for rows in (slice(0, 130), slice(-130, None)):
        assert_accurate("out", out[:, rows], scores_formula(q[:, rows].double(), k.double()))


@each_type(_TYPES)
@pytest.mark.parametrize("spare_heads", [0, 1], ids=["in-order", "sorted"])
def test_triangles_in_several_sections(draw, dtype, spare_heads):
    heads = 2 * _blocks() + spare_heads
    p = spoiled_above(draw.normal(heads, 136, 136, dtype=dtype))
    check(triangular_matmul, p, draw.normal(heads, 136, 8, dtype=dtype))


@pytest.mark.card
@each_type(_TYPES)
@pytest.mark.parametrize("features", [16, 160, 400])
def test_a_left_factor_that_serves_many_tiles(draw, dtype, features):
    heads = 2 * _blocks()
    q, k = (draw.normal(heads, rows, features, dtype=dtype) for rows in (200, 720))
    check(attention_scores, q, k, causal=True, fill=None, feature_map="relu")


@pytest.mark.parametrize("features", [72, 96, 104, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_a_sum_of_two_steps(draw, features, causal):
    q, k = (draw.normal(2 * _blocks(), rows, features) for rows in (140, 520))
    check(attention_scores, q, k, causal=causal, fill=None, feature_map="relu")


@each_type(_TYPES)
@pytest.mark.parametrize("fill", [None, 1.0])
@pytest.mark.parametrize("keys", [134, 136])
def test_the_padding_after_a_row_of_out_is_left_alone(draw, dtype, fill, keys):
    q, k = draw.normal(70, 16, dtype=dtype), draw.normal(keys, 16, dtype=dtype)
    padded = torch.full((80, 144), math.nan, dtype=dtype, device=q.device)
    out = attention_scores(q, k, causal=True, fill=fill, out=padded[:70, :keys])
    assert padded[70:].isnan().all()
    assert padded[:, keys:].isnan().all()
    assert torch.equal(out.isnan(), above(out) & (fill is None))
    expected = scores_formula(q.double(), k.double(), causal=True, fill=fill)
    assert_accurate("out", out.nan_to_num(), expected)


@each_type(_TYPES)
@pytest.mark.parametrize(("queries", "keys"), [(302, 302), (131, 387), (263, 133), (40, 257)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "fill": None}], ids=str)
@pytest.mark.parametrize("heads", [2, 12], ids=["short-runs", "long-runs"])
def test_scores_whose_rows_are_not_aligned(family, draw, dtype, queries, keys, options, heads):
    q = draw.normal(heads, queries, 16, dtype=dtype)
    k = draw.normal(heads // 2, keys, 16, dtype=dtype)
    if family.kernel == "sm90":
        assert "result by shifted vectors" in explain(attention_scores, q, k, **options)
    check(attention_scores, q, k, **options)


@pytest.mark.parametrize("infinite_key", [5, 70, 200])
def test_unaligned_scores_beside_a_tile_that_is_summed_again(draw, infinite_key):
    q, k = (draw.normal(4 * _blocks(), rows, 8, dtype=torch.float32) for rows in (20, 203))
    k[:, infinite_key, 0] = math.inf
    out, expected = attention_scores(q, k), scores_formula(q.double(), k.double())
    assert torch.equal(out[..., infinite_key].double(), expected[..., infinite_key])
    assert_accurate("out", out.nan_to_num(math.nan, 0, 0), expected.nan_to_num(math.nan, 0, 0))


@pytest.mark.parametrize("offset", [1, 8, 15])
def test_unaligned_scores_stay_within_their_rows(draw, offset):
    q, k = draw.normal(20, 16), draw.normal(256, 16)
    padded = torch.full((24, 275), math.nan, dtype=q.dtype, device=q.device)
    out = attention_scores(q, k, feature_map="relu", out=padded[:20, offset : offset + 256])
    assert padded.isnan().sum() == padded.numel() - out.numel()
    assert_accurate("out", out, scores_formula(q.double(), k.double(), feature_map="relu"))


@pytest.mark.parametrize(("queries", "keys"), [(61, 59), (130, 450), (387, 131)])
@pytest.mark.parametrize("features", [64, 136])
@pytest.mark.parametrize("layout", ["contiguous", "odd-pitch", "misaligned"])
@pytest.mark.parametrize("transpose", [False, True])
def test_a_triangle_whose_rows_are_not_aligned(
    family, draw, queries, keys, features, layout, transpose
):
    p = LAYOUTS[layout](spoiled_above(draw.normal(4, queries, keys)))
    v = draw.normal(2, queries if transpose else keys, features)
    if family.kernel == "sm90":
        text = explain(triangular_matmul, p, v, transpose=transpose)
        assert "left factor by shifted vectors" in text
    check(triangular_matmul, p, v, transpose=transpose)


@each_type(_TYPES)
def test_the_padding_after_a_factors_row_is_not_read(draw, dtype):
    q, k, p, v = (draw.normal(2, rows, 61, dtype=dtype) for rows in (70, 130, 61, 61))
    scores = attention_scores(padded_with_nan(q), padded_with_nan(k))
    assert_accurate("scores", scores, scores_formula(q.double(), k.double()))
    out = triangular_matmul(padded_with_nan(p), padded_with_nan(v))
    assert_accurate("out", out, p.double().tril() @ v.double())
