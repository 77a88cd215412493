"""The public names, which are kept for good; explain; and how the package loads."""

import inspect
import os
import re
import subprocess
import sys

import pytest
import torch

import attentile
from attentile.__main__ import main
from attentile._native import library
from support.families import FORCED
from support.poison import poisoned_allocations
from support.tensors import LAYOUTS, leaves

SIGNATURES = {
    "attention": (
        "(q, k, v, *, scale=None, causal=False, window=None, query_offset=None, key_ranges=None, "
        "mask=None, bias=None, alibi_slopes=None, softcap=None, sinks=None, dropout_p=0.0, "
        "deterministic=None, batch_invariant=False, return_lse=False, return_weights=False)"
    ),
    "attention_scores": (
        "(q, k, *, scale=None, causal=False, feature_map=None, fill=0.0, out=None)"
    ),
    "attention_varlen": (
        "(q, k, v, cu_seqlens_q, cu_seqlens_k, *, max_seqlen_q=None, max_seqlen_k=None, **options)"
    ),
    "attention_with_cache": (
        "(q, k_cache, v_cache, cache_lengths, *, k=None, v=None, page_table=None, "
        "cu_seqlens_q=None, max_seqlen_q=None, k_scale=None, v_scale=None, causal=True, "
        "batch_invariant=False, **options)"
    ),
    "batched_matmul": "(x, y, *, contracting_dims=(-1, -2), batching_dims=None)",
    "causal_dot_product": "(Q, K, V)",
    "delta_rule": (
        "(q, k, v, beta, *, log_decay=None, feature_log_decay=None, scale=None, l2_norm=False, "
        "cu_seqlens=None, initial_state=None, return_state=False)"
    ),
    "delta_rule_with_states": (
        "(q, k, v, beta, states, state_indices, *, log_decay=None, feature_log_decay=None, "
        "scale=None, l2_norm=False, cu_seqlens=None)"
    ),
    "explain": "(fn, *args, **kwargs)",
    "linear_attention": (
        "(q, k, v, *, causal=False, feature_map=None, normalize=False, eps=1e-06, scale=1.0, "
        "log_decay=None, feature_log_decay=None, key_lengths=None, cu_seqlens=None, "
        "initial_state=None, return_state=False)"
    ),
    "LinearState": "(kv, k_sum)",
    "merge_attention": "(outs, lses)",
    "override_sdpa": "()",
    "register_transformers": "()",
    "scaled_dot_product_attention": (
        "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, "
        "enable_gqa=False)"
    ),
    "triangular_matmul": "(p, v, *, transpose=False, out=None)",
}


def test_public_names():
    public = {name for name in vars(attentile) if not name.startswith("_")}
    assert public == set(attentile.__all__) == {*SIGNATURES, "compat", "distributed", "sparse"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", attentile.__version__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(attentile, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == SIGNATURES[name]


def test_every_kernel_family_is_tested():
    assert set(library.kernel_families()) <= {family.kernel for family in FORCED}


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"version: {attentile.__version__}" in printed
    assert "kernels: baseline" in printed


def test_explain_names_the_kernel_and_runs_nothing(family, draw):
    inputs = draw.qkv()
    with poisoned_allocations(expected=False) as sizes:
        text = attentile.explain(attentile.attention, *inputs, causal=True)
    assert not sizes
    for word in (
        f"kernel: {'cuda' if family.gpu else 'cpu'} {family.kernel}",
        "tiles",
        "workspace",
    ):
        assert word in text


@pytest.mark.per_device
def test_explain_covers_the_backward_pass_if_there_is_one(draw):
    def explain(*inputs):
        return attentile.explain(attentile.scaled_dot_product_attention, *inputs, enable_gqa=True)

    inputs = draw.qkv()
    assert explain(*inputs).count("kernel:") == 1
    assert explain(*leaves(*inputs)).count("kernel:") == 2
    with torch.no_grad():
        assert explain(*leaves(*inputs)).count("kernel:") == 1


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("layout", ["token-major", "padded", "misaligned", "column-major"])
def test_explain_shows_copies(draw, layout):
    q, k, v = draw.qkv()
    text = attentile.explain(attentile.attention, q, LAYOUTS[layout](k), v)
    assert ("copy: k" in text) == (layout in ("misaligned", "column-major"))


@pytest.mark.per_device("cuda")
def test_explain_says_why_a_faster_kernel_declined(draw):
    text = attentile.explain(attentile.attention, *draw.qkv(dtype=torch.float32))
    assert "kernel: cuda sm80" in text
    assert re.search("declined.*(float32|compute capability)", text)


@pytest.mark.per_device("cpu")
def test_explain_draws_no_random_number(draw):
    state = torch.get_rng_state()
    attentile.explain(attentile.attention, *draw.qkv(), dropout_p=0.5)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.per_device
def test_explain_reports_bad_calls_and_leaves_no_trace(draw):
    q, k, v = draw.qkv()
    with pytest.raises(ValueError, match="k has 150 tokens and v has 70"):
        attentile.explain(attentile.attention, q, k, q)
    with pytest.raises(ValueError, match="relu called no function of attentile"):
        attentile.explain(torch.relu, q)
    assert attentile.attention(q, k, v).any()


def _python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_call_loads_no_heavy_module():
    code = (
        "import sys, torch, attentile\n"
        "x = torch.ones(2, 8, requires_grad=True)\n"
        "attentile.scaled_dot_product_attention(x, x, x).sum().backward()\n"
        "print({'transformers', 'matplotlib', 'torch._dynamo', 'sympy'} & set(sys.modules))"
    )
    assert _python(code).stdout == "set()\n"


@pytest.mark.slow
def test_a_missing_library_is_explained(tmp_path):
    errors = _python("import attentile", ATTENTILE_LIBRARY=str(tmp_path / "absent.so")).stderr
    assert re.search(r"ImportError: attentile cannot load its library .*absent\.so", errors)


def test_a_repeated_call_notices_other_strides(family, draw):
    q, k, v = leaves(*draw.qkv())

    def key_gradient(k):
        return torch.autograd.grad(attentile.attention(q, k, v), k, q)[0]

    usual = [key_gradient(k) for _ in range(3)][-1]
    other = key_gradient(*leaves(k.transpose(1, 2).contiguous().transpose(1, 2)))
    assert other.transpose(1, 2).is_contiguous()
    assert torch.equal(other, usual)
