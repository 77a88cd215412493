"""The delta rule as PyTorch's users meet it: errors, autograd, compilers and other devices."""

import functools
import math

import pytest
import torch
import torch.utils.checkpoint

import attentile
from attentile import delta_rule
from support import delta
from support.delta import both_passes, check, draw_inputs, offsets_of, ours
from support.tensors import leaves
from support.watchers import use_pytorchs_operators

pytestmark = pytest.mark.per_device


def _offsets(like, *values):
    return torch.tensor(values, device=like.device)


# Each gets q, v and beta, of 2 items, 2 and 4 heads, 9 tokens and 16 features.
BAD_CALLS = {
    "q has 2 heads and k has 4": lambda q, v, beta: {"k": v},
    "q has 8 tokens and k has 9": lambda q, v, beta: {"q": q[:, :, :8]},
    "k has 9 tokens and v has 8": lambda q, v, beta: {"v": v[:, :, :8]},
    "q has 16 features and k has 8": lambda q, v, beta: {"k": q[..., :8]},
    "v has 3 heads and k has 2": lambda q, v, beta: {"v": v[:, :3]},
    r"q has shape \[9, 16\]; expected at least 3 axes": lambda q, v, beta: {"q": q[0, 0]},
    r"beta has shape \[2, 9, 4\]; expected \[2, 4, 9\]": lambda q, v, beta: {"beta": beta.mT},
    r"log_decay has shape \[2, 2, 9\]": lambda q, v, beta: {"log_decay": q[..., 0]},
    r"feature_log_decay has shape \[2, 4, 9\]": lambda q, v, beta: {"feature_log_decay": beta},
    r"initial_state has shape \[2, 4, 9, 16\]; expected \[2, 4, 16, 16\]": lambda q, v, beta: {
        "initial_state": v.float()
    },
    "k has 257 features; expected 1 to 256": lambda q, v, beta: dict.fromkeys(
        "qk", q.new_zeros(2, 2, 9, 257)
    ),
    "v has 513 features; expected 1 to 512": lambda q, v, beta: {"v": v.new_zeros(2, 4, 9, 513)},
    "v has 0 features": lambda q, v, beta: {"v": v[..., :0]},
    "scale is inf": lambda q, v, beta: {"scale": math.inf},
    r"batch shape \[2\]; with cu_seqlens": lambda q, v, beta: {"cu_seqlens": _offsets(q, 0, 9)},
    r"cu_seqlens has shape \[1, 2\]": lambda q, v, beta: {"cu_seqlens": _offsets(q, [0, 9])},
    "v has type float64 and q has": lambda q, v, beta: {"v": v.double()},
    "beta has type float64": lambda q, v, beta: {"beta": beta.double()},
    "beta is of type float": lambda q, v, beta: {"beta": 0.5},
    "initial_state has type float16; expected float32": lambda q, v, beta: {
        "initial_state": v.new_zeros(2, 4, 16, 16).half()
    },
    "cu_seqlens has type float32": lambda q, v, beta: {"cu_seqlens": _offsets(q, 0.0, 9.0)},
    "cu_seqlens is of type list": lambda q, v, beta: {"cu_seqlens": [0, 9]},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors(draw, message):
    inputs = draw_inputs(draw, 9, "none", batch=(2,), heads=(2, 4), features=(16, 16))
    changes = BAD_CALLS[message](inputs["q"], inputs["v"], inputs["beta"])
    with pytest.raises(TypeError if "type" in message else ValueError, match=message):
        delta_rule(**inputs | changes)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("log_decay", 0.5, "log_decay holds 0.5; expected at most 0"),
        ("feature_log_decay", math.inf, "feature_log_decay holds inf"),
        ("beta", 2.25, "beta holds 2.25; expected 0 to 2"),
        ("beta", -0.25, "beta holds -0.25"),
    ],
)
def test_bad_gates(family, draw, monkeypatch, name, value, message):
    inputs = draw_inputs(draw, 70, "both", batch=(2,))
    inputs[name][1, 1, 40].view(-1)[-1] = value
    if family.gpu:
        out = delta_rule(**inputs)
        assert out[0].isfinite().all()
        assert name == "beta" or out[1, 1, 40:].isnan().all()
        monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        delta_rule(**inputs)


@pytest.mark.parametrize("bad", [10, 1 << 40, -5])
def test_bad_offsets(family, draw, monkeypatch, bad):
    inputs = draw_inputs(draw, 90)
    offsets = _offsets(inputs["q"], 0, 20, bad, 90)
    if family.gpu:
        found = both_passes(ours, inputs, {"cu_seqlens": offsets})
        for name in ("out", "gradient of k", "gradient of beta"):
            assert found[name][:, :, :20].isfinite().all(), name
            assert found[name][:, :, 20:].isnan().all(), name
        assert found["state"][0].isfinite().all()
        assert found["state"][1:].isnan().all()
        monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=rf"cu_seqlens\[2\] is {bad}; expected 20 to 90"):
        delta_rule(**inputs, cu_seqlens=offsets)


def test_explain_covers_both_passes(draw):
    inputs = draw_inputs(draw, 9)
    inputs["beta"].requires_grad_()
    text = attentile.explain(delta_rule, **inputs, l2_norm=True)
    for words in ("delta_rule backward", "l2_norm", "kernel: ", "the gradient of beta"):
        assert words in text


def test_little_is_saved_beyond_the_inputs(draw):
    inputs = draw_inputs(draw, 256, "feature", features=(128, 128))
    inputs = dict(zip(inputs, leaves(*inputs.values()), strict=True))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        delta_rule(**inputs, l2_norm=True)
    own = {each.data_ptr() for each in inputs.values()}
    assert own <= {each.data_ptr() for each in saved}
    extra = sum(each.nbytes for each in saved if each.data_ptr() not in own)
    assert extra < sum(inputs[name].nbytes for name in "qkv")


def test_the_result_may_be_overwritten_and_its_gradient_expanded(draw):
    inputs = leaves(*draw_inputs(draw, 70, "none").values())
    out = delta_rule(*inputs)
    dense = torch.autograd.grad(out, inputs, torch.ones_like(out), retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(out.add_(1).sum(), inputs), dense))


def test_a_second_derivative_is_refused(draw):
    inputs = leaves(*draw_inputs(draw, 9, "none").values())
    (gradient,) = torch.autograd.grad(delta_rule(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        gradient.sum().backward()


def test_autocast_leaves_the_gates_and_the_state_in_float32(draw):
    inputs = draw_inputs(draw, 70, "both", states=(1,), dtype=torch.float32)
    inputs["beta"] = inputs["beta"].half()
    with torch.autocast(draw.device, torch.bfloat16):
        found = ours(**inputs)
    cast = {name: inputs[name].bfloat16() for name in "qkv"} | {"beta": inputs["beta"].float()}
    assert all(map(torch.equal, found, ours(**inputs | cast)))


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
@pytest.mark.parametrize("packed", [True, False])
def test_wrappers_change_no_bit(draw, wrapper, packed):
    def call(**arguments):
        return ours(**arguments) if packed else [delta_rule(**arguments)]

    if wrapper == "compile":
        wrapped = torch.compile(call, fullgraph=True, dynamic=packed, backend="aot_eager")
    else:
        wrapped = functools.partial(torch.utils.checkpoint.checkpoint, call, use_reentrant=False)
    inputs = draw_inputs(draw, 70, "both", states=(2,)) if packed else draw_inputs(draw, 70)
    options = {"cu_seqlens": offsets_of(draw, [30, 40]), "scale": 0.5} if packed else {}
    delta.assert_same_bits(*(both_passes(each, inputs, options) for each in (wrapped, call)))


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_graph_replays_both_passes_with_new_offsets(draw):
    def step():
        out = delta_rule(*inputs, cu_seqlens=offsets)
        return out, *torch.autograd.grad(out, inputs, given)

    inputs = leaves(*draw_inputs(draw, 300, "none", features=(128, 128)).values())
    offsets, given = offsets_of(draw, [100, 100, 100]), draw.like(inputs[2])
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    offsets.copy_(offsets_of(draw, [3, 0, 290]))
    graph.replay()
    assert all(map(torch.equal, found, step()))


@pytest.mark.card
@pytest.mark.parametrize("packed", [True, False])
def test_the_fallback(draw, monkeypatch, packed):
    use_pytorchs_operators(monkeypatch)
    batch, options = ((1,), {"cu_seqlens": offsets_of(draw, [9, 0], 2)}) if packed else ((2,), {})
    inputs = draw_inputs(draw, 14, "both", batch=batch, states=(2,), dtype=torch.float64)
    check(inputs, l2_norm=True, **options)
    assert "PyTorch's own operators" in attentile.explain(delta_rule, **inputs, **options)


@pytest.mark.per_device("cpu")
def test_meta_tensors_give_the_layouts(draw):
    inputs = draw_inputs(draw, 9, dtype=torch.bfloat16) | {"cu_seqlens": offsets_of(draw, [4, 5])}
    outlines = ours(**{name: each.to("meta") for name, each in inputs.items()})
    for outline, result in zip(outlines, ours(**inputs), strict=True):
        assert (outline.shape, outline.dtype) == (result.shape, result.dtype)
