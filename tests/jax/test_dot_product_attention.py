"""The replacement for jax.nn's function, beside that function."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attentile_jax import dot_product_attention
from formulas import assert_close, assert_matches, normal, quick_jit, uniform

pytestmark = pytest.mark.usefixtures("devices")

B, L, S, H, D = 2, 19, 37, 4, 16


def _qkv(batch=(B,)):
    shapes = {"query": (L, H, D), "key": (S, 2, D), "value": (S, 2, D)}
    return {name: normal(*batch, *shape) for name, shape in shapes.items()}


def _lengths(*lengths):
    return np.array(lengths, np.int32)


def _mask(*shape):
    return (uniform(*shape) < 0.7) | (np.arange(S) == 0)


def _assert_as_in_jax_nn(arrays, **options):
    # Its softmax is in float32 whatever the type, so both sides have a rounding error.
    ours, theirs = (
        functools.partial(function, **options)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_matches(ours, theirs, arrays, in_float64=False)


def test_the_signature_is_that_of_jax_nn():
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in listed]

    assert parameters(dot_product_attention) == parameters(jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3, "implementation": "xla"},
        {"mask": _mask(B, 1, L, S), "return_residual": True},
        {"local_window_size": (3, 5)},
        {"query_seq_lengths": _lengths(L, 7), "key_value_seq_lengths": _lengths(11, S + 5)},
        *(
            pytest.param(options, marks=pytest.mark.long)
            for options in [
                {},
                {"local_window_size": 4},
                {"local_window_size": (4, 4), "is_causal": True},
                {"local_window_size": (-1, 6)},
                {"local_window_size": np.array([2, 3])},
                {"local_window_size": (2.5, float("inf"))},
                {"mask": _mask(S)},
                {"query_seq_lengths": _lengths(0, 7)},
                {"key_value_seq_lengths": _lengths(1, 20), "is_causal": True},
            ]
        ),
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_options(options):
    _assert_as_in_jax_nn(_qkv(), **options)


def test_a_bias_gets_its_gradient():
    _assert_as_in_jax_nn(_qkv() | {"bias": normal(H, 1, S)})


def test_a_traced_scale_gets_its_gradient():
    def loss(function, scale, arrays):
        return (function(**arrays, scale=scale) ** 2).sum()

    arrays = _qkv()
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            quick_jit(jax.value_and_grad(functools.partial(loss, function)))(0.3, arrays)
            for function in (dot_product_attention, jax.nn.dot_product_attention)
        )
    assert_close(ours, theirs, 4e-6)


def test_a_traced_window():
    def attend(function, window, arrays):
        return function(**arrays, local_window_size=window, key_value_seq_lengths=_lengths(17, S))

    arrays = _qkv()
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            quick_jit(functools.partial(attend, function))((3, 5), arrays)
            for function in (dot_product_attention, jax.nn.dot_product_attention)
        )
    assert_close(ours, theirs, 2e-6)


def test_arrays_without_a_batch_axis():
    options = {"key_value_seq_lengths": _lengths(20), "mask": _mask(1, H, L, S)}
    _assert_as_in_jax_nn(_qkv(batch=()), return_residual=True, **options)
    arrays = _qkv(batch=(1,)) | {"query": normal(L, H, D)}
    assert jax.eval_shape(dot_product_attention, **arrays).shape == (L, H, D)


def test_a_bias_of_any_type():
    arrays, bias = _qkv(), np.arange(S, dtype=np.int32) % 3
    out = dot_product_attention(**arrays, bias=bias)
    assert_close(out, dot_product_attention(**arrays, bias=bias.astype(np.float32)), 0)


def test_the_residual_has_the_type_of_the_query():
    arrays = {name: array.astype(jnp.bfloat16) for name, array in _qkv().items()}
    ours, theirs = (
        jax.eval_shape(functools.partial(function, return_residual=True), **arrays)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


def test_padding_may_hold_nan():
    arrays, lengths = _qkv(), {"key_value_seq_lengths": _lengths(0, 20)}
    clean = dot_product_attention(**arrays, **lengths)
    arrays["key"][:, 20:] = arrays["value"][:, 20:] = np.nan
    assert_close(dot_product_attention(**arrays, **lengths), clean, 2e-6)
    assert not np.asarray(clean)[0].any()


def test_a_query_that_sees_no_key_gives_zeros():
    mask = _mask(L, S) & (np.arange(L) != 3)[:, None]
    options = {"mask": mask, "query_seq_lengths": np.uint8([L, 7]), "return_residual": True}
    out, residual = map(np.asarray, dot_product_attention(**_qkv(), **options))
    is_blind = np.zeros((B, L), bool)
    is_blind[:, 3] = is_blind[1, 7:] = True
    assert (out.any(axis=(2, 3)) != is_blind).all()
    assert (np.isneginf(residual) == is_blind[..., None]).all()


def test_nothing_is_transposed_or_copied():
    def loss(arrays):
        return (dot_product_attention(**arrays, is_causal=True) ** 2).sum()

    text = jax.jit(jax.grad(loss)).lower(_qkv()).compile().as_text()
    assert text.count('custom_call_target="attentile') == 2
    assert " transpose(" not in text
    assert " copy(" not in text


@pytest.mark.card
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_model_sized_step_in_a_command_buffer(devices, dtype):
    """XLA records the whole step in a command buffer, and updates it for new addresses."""

    def gradients(attend, x, weight):
        def loss(x):
            for _ in range(3):
                x += attend(x @ weight, x, x @ weight.T, is_causal=True) / 4
            return (x.astype(jnp.float32) ** 2).sum()

        return jax.grad(loss)(x)

    x, weight = normal(2, 1500, 8, 128, dtype=dtype), (normal(128, 128) / 30).astype(dtype)
    with jax.default_matmul_precision("highest"):
        wide = x.astype(np.float32), weight.astype(np.float32)
        expected = jax.jit(functools.partial(gradients, jax.nn.dot_product_attention))(*wide)
    step = jax.jit(functools.partial(gradients, dot_product_attention))
    for result in [step(x, weight) for _ in range(4)]:
        assert_close(result, expected, 4 * float(jnp.finfo(dtype).eps))
    for _ in range(3):  # replays, since each result is freed before the next
        assert_close(step(x, weight), expected, 4 * float(jnp.finfo(dtype).eps))
