"""The products as a PyTorch user meets them: out, errors, BLAS, compilers and very large sizes."""

import functools
import math
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attentile
from attentile import attention_scores, batched_matmul, explain, triangular_matmul
from support.accuracy import assert_accurate
from support.poison import poisoned_allocations
from support.products import above, check, scores_formula, triangular_formula
from support.tensors import LAYOUTS, leaves
from support.watchers import use_pytorchs_operators

pytestmark = pytest.mark.per_device


def _unfused(qkv):
    q, k, v = (qkv[:, :, i].transpose(1, 2) for i in range(3))
    weights = attention_scores(q, k, causal=True, fill=-math.inf).softmax(-1)
    return triangular_matmul(weights, v).transpose(1, 2)


def _both_passes(run, qkv):
    (qkv,) = leaves(qkv)
    out = run(qkv)
    return out, *torch.autograd.grad(out, qkv, qkv[:, :, 0].detach().to(out.dtype))


def test_unfused_attention_from_a_packed_buffer_needs_no_permute(family, draw):
    qkv = draw.normal(2, 72, 3, 2, 32, dtype=torch.float32)

    def fused(qkv):
        q, k, v = qkv.transpose(1, 3).unbind(2)
        return attentile.attention(q, k, v, causal=True).transpose(1, 2)

    with poisoned_allocations() as sizes:
        assert _unfused(qkv).is_contiguous()
    assert not family.gpu or sizes == [2 * 2 * 72 * 72 * 4, 2 * 72 * 2 * 32 * 4]
    assert "by elements" not in explain(_unfused, *leaves(qkv))
    for ours, theirs in zip(_both_passes(_unfused, qkv), _both_passes(fused, qkv), strict=True):
        assert_accurate("result", ours, theirs, gradient=True)


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("fill", [None, 1.0])
def test_out_carries_gradients(draw, fill, watched):
    def written(q, k, old):
        buffer = old * 2
        attention_scores(q, k, causal=True, fill=fill, out=buffer.transpose(0, 1))
        return buffer.transpose(0, 1)

    def formula(q, k, old):
        upper = 2 * old.transpose(0, 1) if fill is None else fill + 0 * old.transpose(0, 1)
        return torch.where(above(upper), upper, scores_formula(q, k))

    inputs = leaves(draw.normal(2, 16, 8), draw.normal(2, 24, 8), draw.normal(16, 2, 24))
    exact = leaves(*(x.double() for x in inputs))
    grad_out = draw.normal(2, 16, 24)
    with torch.autograd.profiler.profile(enabled=watched):
        out = written(*inputs)
    assert_accurate("out", out, formula(*exact))
    expected = torch.autograd.grad(formula(*exact), exact, grad_out.double())
    for actual, wanted in zip(torch.autograd.grad(out, inputs, grad_out), expected, strict=True):
        assert_accurate("gradient", actual, wanted, gradient=True)


@pytest.mark.parametrize("watched", [False, True])
def test_autograd_notices_a_write_to_out(draw, watched):
    x, saved = leaves(draw.normal(8, 8))[0], draw.normal(8, 8)
    loss = (x * saved).sum()
    with torch.autograd.profiler.profile(enabled=watched):
        triangular_matmul(x.detach(), x.detach(), out=saved)
    assert_accurate("out", saved, triangular_formula(x.double(), x.double()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_interleave_with_an_input(draw):
    packed, p = draw.normal(24, 2, 16), draw.normal(24, 24)
    expected = triangular_formula(p.double(), packed[:, 0].double())
    assert_accurate("out", triangular_matmul(p, packed[:, 0], out=packed[:, 1]), expected)


def test_a_bad_call_writes_nothing(draw):
    memory = draw.normal(3, 4, 8, 8)
    before = memory.clone()
    a, b, out = memory
    for call, error, message in [
        (lambda: attention_scores(a, b, out=a), ValueError, "out .* overlaps q"),
        (
            lambda: attention_scores(a, b, out=memory.view(-1)[300:556].view_as(a)),
            ValueError,
            "overlaps k",
        ),
        (lambda: triangular_matmul(a, b, out=b.mT), ValueError, "out .* overlaps v"),
        (lambda: triangular_matmul(a, b, out=out[:1].expand_as(a)), ValueError, "overlaps itself"),
        (
            lambda: triangular_matmul(a, b, out=out[:3]),
            ValueError,
            r"\[3, 8, 8\]; expected \[4, 8, 8\]",
        ),
        (lambda: triangular_matmul(a, b, out=out.double()), TypeError, "out has type float64"),
        (lambda: triangular_matmul(a, b, out=leaves(out)[0]), ValueError, "out is a leaf"),
        (
            lambda: triangular_matmul(a, b[:, :5], out=out),
            ValueError,
            "8 columns and v has 5 tokens",
        ),
        (lambda: triangular_matmul(a[:, :5], b, transpose=True), ValueError, "5 rows and v has 8"),
        (lambda: triangular_matmul(a, b[:3], out=out), ValueError, "p has 4 heads and v has 3"),
        (lambda: attention_scores(a, b[..., :5], out=out), ValueError, "8 features and k has 5"),
        (
            lambda: attention_scores(memory, memory[:2]),
            ValueError,
            r"batch shape \[3\] and k has \[2\]",
        ),
        (lambda: attention_scores(a[0, 0], b), ValueError, "q has shape .* at least 2 axes"),
        (lambda: attention_scores(a, b, scale=math.inf, out=out), ValueError, "scale is inf"),
        (lambda: attention_scores(a, b, feature_map="gelu"), ValueError, "feature_map is 'gelu'"),
        (lambda: attention_scores(a, b, fill="0"), TypeError, "fill is of type str"),
        (lambda: attention_scores(a, None), TypeError, "k is of type NoneType"),
        (lambda: attention_scores(a.int(), b.int()), TypeError, "q has type int32"),
        (lambda: batched_matmul(a, b.double()), TypeError, "y has type float64"),
        (lambda: batched_matmul(a, b.to("meta")), ValueError, "y is on meta"),
        (lambda: batched_matmul(a, b[:, :5]), ValueError, "x has size 8 and that of y has 5"),
        (lambda: batched_matmul(a, b[:3]), ValueError, r"batch shape \[4\] and y has \[3\]"),
        (lambda: batched_matmul(a[0, 0], b), ValueError, "x has shape .* at least 2 axes"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert torch.equal(memory, before)


@pytest.mark.parametrize(
    ("contracting", "batching", "error", "message"),
    [
        ((3, 1), None, ValueError, "contracting_dims has axis 3 for x.*expected -3 to 2"),
        ((2, -4), None, ValueError, "contracting_dims has axis -4 for y"),
        ((2, 2**40), None, ValueError, "contracting_dims has axis 1099511627776"),
        ((0, 1), None, ValueError, "batching_dims is required"),
        ((2, 1), ((0,), (5,)), ValueError, "batching_dims has axis 5 for y"),
        ((2, 1), ((-1,), (0,)), ValueError, "axis -1 is also contracted"),
        ((2, 1), ((0, -3), (0, 2)), ValueError, "axis -3 is repeated"),
        ((2, 1), ((), ()), ValueError, "expected 1 axes, which leave one contracted and one free"),
        ((2, 1), ((0,), (0, 2)), ValueError, "1 axes of x and 2 of y"),
        (2, None, TypeError, "contracting_dims is 2; expected a pair"),
        ((2, 1.0), None, TypeError, "contracting_dims is of type float"),
        ((2, 1), (0, 0), TypeError, "batching_dims holds 0; expected a tuple"),
    ],
)
def test_bad_axes(draw, contracting, batching, error, message):
    x = draw.normal(8, 8, 8)
    with pytest.raises(error, match=message):
        batched_matmul(x, x, contracting_dims=contracting, batching_dims=batching)


@pytest.mark.parametrize(
    ("x", "y", "options", "on_blas"),
    [
        ((3, 2, 9, 8), (3, 2, 8, 7), {}, 3),
        ((3, 8, 9), (3, 7, 8), {"contracting_dims": (1, 2)}, 3),
        ((9, 3, 8), (8, 3, 7), {"contracting_dims": (2, 0), "batching_dims": ((1,), (1,))}, 3),
        ((3, 1, 8), (3, 8, 1), {}, 3),
        ((3, 9, 1), (3, 1, 7), {}, 3),
        ((9, 8), (3, 8, 7), {}, 2),  # x's gradient is a sum over the batch
        ((3, 1, 9, 8), (3, 2, 8, 7), {}, 0),
        (
            (2, 9, 3, 8),
            (2, 7, 3, 8),
            {"contracting_dims": (3, 3), "batching_dims": ((0, 2), (0, 2))},
            0,
        ),
    ],
)
def test_blas_takes_what_needs_no_copy(draw, x, y, options, on_blas):
    inputs = draw.normal(*x, dtype=torch.float32), draw.normal(*y, dtype=torch.float32)
    assert explain(batched_matmul, *leaves(*inputs), **options).count("BLAS") == on_blas
    check(batched_matmul, *inputs, **options)
    for arrange in LAYOUTS.values():
        check(batched_matmul, *map(arrange, inputs), grad_layout=arrange, **options)


def test_what_decides_between_blas_and_the_library(family, draw):
    x, y = (draw.normal(3, 8, 8, dtype=torch.float32) for _ in range(2))
    assert_accurate("out", batched_matmul(x.mT, y), x.double().mT @ y.double())
    swapped = batched_matmul(x, y, contracting_dims=[1, 2])
    assert_accurate("out", swapped, x.double().mT @ y.double().mT)
    assert "BLAS" in explain(batched_matmul, x, y)
    with torch.autocast(family.device, torch.bfloat16):
        assert batched_matmul(x, y).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="type"):
        batched_matmul(x, y.half())


@pytest.mark.per_device("cuda")
@pytest.mark.card
@pytest.mark.parametrize(("side", "terms"), [(16, 4096), (256, 16384), (2048, 4096), (16, 128)])
def test_no_part_of_a_float16_sum_is_rounded(draw, side, terms):
    x = torch.full((1, side, terms), 256.0, dtype=torch.float16, device=draw.device)
    y = x.mT.clone()
    y[:, terms // 2 :] *= -1  # each half of the sum overflows, and the whole is 0
    assert not batched_matmul(x, y).any()


def test_blas_is_not_used_at_a_lower_precision(draw):
    x = draw.normal(2, 8, 8, dtype=torch.float32)
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    batched_matmul(x, x)
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, "tf32"
    try:
        assert "BLAS" not in explain(batched_matmul, x, x)
        assert_accurate("out", batched_matmul(x, x), x.double() @ x.double())
    finally:
        backend.matmul.fp32_precision = before


def test_explain_runs_nothing(family, draw):
    q, k, _ = draw.qkv()
    out = draw.normal(2, 4, 70, 150)
    before = out.clone()
    text = explain(attention_scores, q, k, causal=True, out=out)
    assert torch.equal(out, before)
    for words in (
        f"kernel: {'cuda' if family.gpu else 'cpu'}",
        "lower triangle",
        "tiles",
        "workspace",
    ):
        assert words in text
    assert "the gradient of k" in explain(attention_scores, q, *leaves(k))


def test_autocast_checkpointing_and_deterministic_mode(family, draw):
    qkv = draw.normal(1, 40, 3, 2, 16, dtype=torch.float32)
    with torch.autocast(family.device, torch.bfloat16):
        assert _unfused(qkv).dtype == batched_matmul(qkv, qkv.mT).dtype == torch.bfloat16
    expected = _both_passes(_unfused, qkv)
    torch.use_deterministic_algorithms(True)
    try:
        found = _both_passes(functools.partial(checkpoint, _unfused, use_reentrant=False), qkv)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, found, expected))


def test_a_second_derivative_is_refused_with_a_feature_map(draw):
    (x,) = leaves(draw.normal(8, 8))
    scores = attention_scores(x, x, feature_map="relu")
    (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"second derivatives .* with a feature_map"):
        gradient.sum().backward()


@pytest.mark.per_device("cpu")
def test_other_devices_get_the_same_results_from_pytorch(draw, monkeypatch):
    q, k, v = draw.qkv(9, 12, features=8)
    assert "PyTorch's own operators" in explain(attention_scores, q.to("meta"), k.to("meta"))
    use_pytorchs_operators(monkeypatch)
    p, _, _ = check(attention_scores, q, k, causal=True, feature_map="elu+1", fill=-1.0)
    check(triangular_matmul, p, v)
    check(triangular_matmul, p[0, 0], q[0, 0], transpose=True)
    check(batched_matmul, q, p, contracting_dims=(2, 2), batching_dims=((1, 0), (1, 0)))
    kept = attention_scores(q, k, causal=True, fill=None, out=torch.full_like(p, 7))
    assert torch.equal(kept == 7, above(p).expand_as(p))
    with pytest.raises(ValueError, match="p has 12 columns and v has 9 tokens"):
        triangular_matmul(p, q)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(draw, dynamic):
    def layer(qkv):
        q, k = qkv[:, :, 0], qkv[:, :, 1]
        mixed = batched_matmul(q, k, contracting_dims=(1, 1), batching_dims=((0, 2), (0, 2)))
        tracked, constant = mixed.clone(), torch.ones_like(mixed)
        attention_scores(mixed, mixed, causal=True, fill=None, out=tracked)
        attention_scores(mixed.detach(), mixed.detach(), causal=True, fill=None, out=constant)
        return batched_matmul(_unfused(qkv).transpose(1, 2), tracked + constant).transpose(1, 2)

    qkv = draw.normal(2, 24, 3, 4, 16, dtype=torch.float32)
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        found = _both_passes(compiled, qkv)
    for actual, expected in zip(found, _both_passes(layer, qkv), strict=True):
        assert actual.stride() == expected.stride()
        assert_accurate("result", actual, expected)


@pytest.mark.slow
def test_opcheck(draw):
    q, k, v = map(LAYOUTS["token-major"], draw.qkv(12, 20, features=8))
    p, operators = draw.normal(2, 4, 12, 20), torch.ops.attentile
    torch.library.opcheck(operators.attention_scores.default, (*leaves(q, k), None, True, 1, 0.5))
    torch.library.opcheck(operators.triangular_matmul.default, (*leaves(p, v), False))
    torch.library.opcheck(
        operators.batched_matmul.default, (*leaves(p, q), [2, 2, 2, 0, 1, 0, 1], True)
    )
    torch.library.opcheck(operators.attention_scores_out.default, (q, k, p, None, True, 0, None))


@pytest.mark.per_device("cpu")
@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
def test_a_large_result_asks_for_huge_pages(draw):
    q = draw.normal(3000, 8)
    out = attention_scores(q, q)
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            begin, end = (int(address, 16) for address in first.split("-"))
            inside = begin <= out[1500].data_ptr() < end
        elif inside and first == "VmFlags:":
            flags = rest
    assert "hg" in flags


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_graph_capture_on_a_side_stream(draw):
    qkv = draw.normal(2, 200, 3, 2, 64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = _unfused(qkv)
    qkv.copy_(draw.like(qkv))
    graph.replay()
    assert torch.equal(out, _unfused(qkv))


@pytest.mark.large
def test_more_items_than_a_grid_has_rows(draw):
    q, k, _ = draw.qkv(4, 4, batch=(65536,), heads=(2, 1), features=8)
    check(attention_scores, q, k, causal=True)


def test_offsets_past_32_bits(family, draw):
    # Only the rows are touched, so the gaps between them cost no memory on the CPU.
    if family.device == "cuda" and torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB of free memory")
    q, k = (draw.normal(136, 16, dtype=torch.bfloat16) for _ in range(2))
    try:
        out = q.new_empty_strided((136, 136), (2**25, 1))
    except RuntimeError:
        pytest.skip("needs 9 GB of address space")
    expected = attention_scores(q, k, causal=True)
    assert torch.equal(attention_scores(q, k, causal=True, out=out), expected)
    for transpose in (False, True):
        product = functools.partial(triangular_matmul, v=k, transpose=transpose)
        assert torch.equal(product(out), product(expected))


@pytest.mark.large
@pytest.mark.per_device("cuda")
def test_a_triangle_of_more_than_32_bits(draw):
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB of free memory")
    q, k = (draw.normal(65537, 16, dtype=torch.bfloat16) for _ in range(2))
    p = attention_scores(q, k, causal=True)
    assert torch.equal(p[-3:], attention_scores(q[-3:], k, causal=True))
    expected = triangular_formula(p[-3:].double(), k.double())
    assert_accurate("out", triangular_matmul(p, k)[-3:], expected)
