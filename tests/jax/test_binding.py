"""Errors, the layouts that the binding copies from headers, and the manual's page."""

import ctypes
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import native
from attentile_jax import (
    _library,
    _run,
    attention,
    delta_rule,
    dot_product_attention,
    linear_attention,
)
from attentile_jax._structs import STRUCTS, Tensor
from formulas import assert_close, normal

X = normal(2, 4, 8, 16)


@pytest.mark.parametrize(
    ("function", "changes", "kind", "message"),
    [
        (attention, {"k": X[:, :3]}, ValueError, "attention: q has 4 heads and k has 3; the query"),
        (attention, {"v": X.astype("float16")}, TypeError, "v has type float16 and q has float32"),
        (attention, {"q": X.astype("complex64")}, TypeError, "q has type complex64"),
        (attention, {"q": X[(None,) * 5]}, ValueError, "q has 9 axes"),
        (attention, {"mask": X[..., :8]}, TypeError, "mask has type float32; expected bool"),
        (attention, {"window": (-1, 0)}, ValueError, "window has a left side of -1"),
        (attention, {"window": (2**64, 0)}, ValueError, "a side of window is 1844"),
        (attention, {"window": 3}, TypeError, "window is 3; expected a pair"),
        (attention, {"scale": "1"}, TypeError, "scale is '1'; expected a number"),
        (attention, {"dropout_p": 0.5}, ValueError, "expected a dropout_key"),
        (linear_attention, {"feature_map": "exp"}, ValueError, "feature_map is 'exp'"),
        (linear_attention, {"initial_state": X}, TypeError, "expected a pair (kv, k_sum)"),
        (linear_attention, {"log_decay": X[..., 0]}, ValueError, "is given without causal"),
        (delta_rule, {"beta": X}, ValueError, "delta_rule: beta has shape [2, 4, 8, 16]"),
    ],
)
def test_a_bad_call_raises_while_it_is_traced(function, changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        jax.eval_shape(lambda: function(**{"q": X, "k": X, "v": X} | changes))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"implementation": "flash"}, ValueError, "implementation is 'flash'"),
        (
            {"query_seq_lengths": np.int32([1, 2, 3])},
            ValueError,
            "query_seq_lengths has shape (3,)",
        ),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size is (1, 2, 3)"),
        ({"key_value_seq_lengths": np.ones(2)}, TypeError, "key_value_seq_lengths has type float"),
    ],
)
def test_bad_arguments_of_jax_nn(options, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        dot_product_attention(X, X, X, **options)


def test_a_traced_option_is_named():
    with pytest.raises(TypeError, match="softcap is traced"):
        jax.eval_shape(lambda softcap: attention(X, X, X, softcap=softcap), 1.0)
    with pytest.raises(TypeError, match=re.escape("scale has shape (8, 1)")):
        jax.eval_shape(lambda scale: dot_product_attention(X, X, X, scale=scale), X[0, 0, :, :1])


def test_a_bad_value_raises_when_the_call_runs(devices, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"cu_seqlens\[1\] is 9"):
        linear_attention(X[0], X[0], X[0], cu_seqlens=np.int32([0, 9])).block_until_ready()


@pytest.fixture
def unknown_gpu(monkeypatch):
    """As when a program is traced on a machine without the GPU that will run it."""
    monkeypatch.setattr(_library, "gpus", list)
    _run._compiled.clear_cache()
    yield
    _run._compiled.clear_cache()


def _gradient():
    return jax.jit(jax.grad(lambda x: attention(x, x, x).sum()))


def test_a_call_can_be_lowered_for_a_gpu_without_one(unknown_gpu):
    lowered = _gradient().trace(X).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@attentile(") == 2


def test_a_gpus_workspace_is_planned_with_xlas_own_memory(devices):
    text = _gradient().lower(X).as_text()
    is_gpu = native.EMULATED or devices[0].platform == "gpu"
    assert text.count("@attentile_with_workspace(" if is_gpu else "@attentile(") == 2


def test_a_call_that_was_traced_without_its_gpu(devices, request):
    expected = _gradient()(X)
    request.getfixturevalue("unknown_gpu")
    assert "@attentile(" in _gradient().lower(X).as_text()
    assert_close(_gradient()(X), expected, 4e-6)


@pytest.mark.gpu
@pytest.mark.skipif(not native.EMULATED, reason="needs the emulator")
def test_an_unplanned_workspace_comes_from_xla_and_goes_back(unknown_gpu):
    mock, gradient = native.mock_gpu(), _gradient()
    gradient(X).block_until_ready()
    counts = [ctypes.c_size_t.in_dll(mock, name) for name in ("bytes_allocated", "bytes_freed")]
    assert counts[0].value == counts[1].value > 0
    is_full = ctypes.c_bool.in_dll(mock, "is_full")
    is_full.value = True
    try:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="RESOURCE_EXHAUSTED"):
            gradient(X).block_until_ready()
    finally:
        is_full.value = False


def test_the_layouts_are_those_of_jaxlibs_header():
    native.mock_gpu()


def test_the_structs_are_those_of_the_c_headers(tmp_path):
    lines = ["#include <attentile/attentile.h>", "#include <type_traits>"]
    for struct in [Tensor, *(each for pair in STRUCTS.values() for each in pair)]:
        name = "attentile_tensor" if struct is Tensor else struct.__name__
        for member, kind in struct._fields_:
            field, is_real = getattr(struct, member), int(kind is ctypes.c_double)
            lines += [
                f"static_assert(offsetof({name}, {member}) == {field.offset});",
                f"static_assert(sizeof({name}::{member}) == {field.size});",
                f"static_assert(std::is_same_v<decltype({name}::{member}), double> == {is_real});",
            ]
    (tmp_path / "structs.cpp").write_text("\n".join(lines))
    native.compiled(tmp_path / "structs.cpp", f"-I{native.ROOT}/include")


@pytest.mark.slow
def test_the_manuals_examples_run_without_pytorch():
    page = (native.ROOT / "docs/jax.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)
    assert examples
    program = "".join([*examples, "import sys\nassert 'torch' not in sys.modules\n"])
    subprocess.run([sys.executable, "-c", program], check=True)
