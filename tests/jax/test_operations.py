"""Each operation and its gradients, beside a float64 formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import formulas
import native
from attentile_jax import attention, delta_rule, linear_attention
from formulas import assert_close, assert_matches, normal, uniform

pytestmark = pytest.mark.usefixtures("devices")

B, H, L, S, D, DV = 2, 4, 21, 45, 16, 24
ROWS, KEYS = np.arange(L)[:, None], np.arange(S)


def _qkv(dtype=np.float32, keys=S, heads=(H, 2, 2), batch=B):
    shapes = {"q": (heads[0], L, D), "k": (heads[1], keys, D), "v": (heads[2], keys, DV)}
    return {name: normal(batch, *shape, dtype=dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    "dtype",
    [
        jnp.bfloat16,
        *(pytest.param(each, marks=pytest.mark.long) for each in ("float16", "float64")),
    ],
)
def test_types(dtype, devices):
    if dtype == "float64" and (native.EMULATED or devices[0].platform == "gpu"):
        with jax.enable_x64(), pytest.raises(jax.errors.JaxRuntimeError, match="q is float64"):
            attention(**_qkv(dtype)).block_until_ready()
        return
    with jax.enable_x64(dtype == "float64"):
        assert_matches(
            functools.partial(attention, causal=True),
            lambda **arrays: formulas.attention(**arrays, keeps=KEYS <= ROWS + S - L)[0],
            _qkv(dtype),
        )


def test_every_option_of_attention():
    offsets, mask = np.array([3, 20], np.int32), (uniform(L, S) < 0.7) | (KEYS % 4 == 2)
    positions = ROWS + offsets[:, None, None, None]
    keeps = mask & (positions - 9 <= KEYS) & (positions + 4 >= KEYS) & (KEYS >= 1) & (KEYS < 40)
    shared = {"scale": 0.4, "softcap": 5.0}

    def formula(bias, alibi_slopes, **arrays):
        bias -= alibi_slopes[:, None, None] * abs(positions - KEYS)
        return formulas.attention(**arrays, **shared, keeps=keeps, bias=bias)

    ours = functools.partial(
        attention,
        **shared,
        window=(9, 4),
        query_offset=offsets,
        key_ranges=np.array([1, 40], np.int32),
        mask=mask,
        deterministic=True,
        return_lse=True,
        return_weights=True,
    )
    more = {"bias": normal(H, L, S), "alibi_slopes": uniform(H) / 8, "sinks": normal(H)}
    assert_matches(ours, formula, _qkv() | more)


def test_a_loss_that_uses_only_the_lse():
    arrays = _qkv()
    v = arrays.pop("v")
    assert_matches(
        lambda q, k: attention(q, k, v, return_lse=True, batch_invariant=True)[1],
        lambda q, k: formulas.attention(q, k, v)[1],
        arrays,
    )


def test_dropout():
    def dropped(seed, **arrays):
        options = {"dropout_p": 0.25, "dropout_key": jax.random.key(seed)}
        return attention(**arrays, **options, return_weights=True)

    arrays = _qkv()
    kept, other = (np.asarray(jax.jit(dropped)(seed, **arrays)[1]) != 0 for seed in (1, 2))
    assert 0.72 < kept.mean() < 0.78
    assert 0.5 < (kept == other).mean() < 0.7

    def formula(q, k, v):
        weights = formulas.attention(q, k, v)[2] * kept / 0.75
        return weights @ jnp.repeat(v, 2, axis=1), weights

    assert_matches(functools.partial(dropped, 1), formula, arrays)


@pytest.mark.parametrize("empty", ["q", "kv"])
def test_empty_arrays(empty):
    arrays = {name: array[:, :, :0] if name in empty else array for name, array in _qkv().items()}
    gradients = jax.jit(jax.grad(lambda arrays: attention(**arrays).sum()))(arrays)
    assert_close(gradients, jax.tree.map(np.zeros_like, arrays), 0)


def _swapped(function, *names):
    """Calls a function with `tokens_first`, on arrays that have their heads first."""

    def call(**arrays):
        arrays |= {name: arrays[name].swapaxes(1, 2) for name in names}
        out, state = function(**arrays, tokens_first=True, return_state=True)
        return out.swapaxes(1, 2), state

    return call


def _decays():
    return {"log_decay": -uniform(B, H, L) / 4, "feature_log_decay": -uniform(B, H, L, D) / 4}


def test_every_option_of_linear_attention():
    def formula(q, k, v, log_decay, feature_log_decay, initial_state):
        q, k = jax.nn.elu(q) + 1, jax.nn.elu(k) + 1
        decay = log_decay[..., None] + feature_log_decay
        return formulas.linear_attention(q, k, v, decay, initial_state, scale=0.5, eps=0.25)

    def ours(**arrays):
        options = {"feature_map": "elu+1", "normalize": True, "scale": 0.5, "eps": 0.25}
        out, state = linear_attention(**arrays, **options, causal=True)
        return out, (state.kv, state.k_sum)

    arrays = _qkv(keys=L, heads=(H, H, H)) | _decays()
    arrays["initial_state"] = (normal(B, H, D, DV), uniform(B, H, D))
    assert_matches(_swapped(ours, *"qkv", *_decays()), formula, arrays, slack=5)


def test_linear_attention_with_key_lengths():
    lengths = np.array([S, 10], np.int32)

    def formula(q, k, v):
        k = jnp.where(KEYS[:, None] < lengths[:, None, None, None], jax.nn.relu(k), 0)
        return jax.nn.relu(q) @ jnp.repeat(k.mT @ v, 2, axis=1)

    ours = functools.partial(linear_attention, feature_map="relu", key_lengths=lengths)
    assert_matches(ours, formula, _qkv())


def test_every_option_of_the_delta_rule():
    def formula(log_decay, feature_log_decay, initial_state, **arrays):
        decay = log_decay[..., None] + feature_log_decay
        return formulas.delta_rule(**arrays, log_decay=decay, state=initial_state, scale=0.5)

    arrays = _qkv(keys=L, heads=(2, 2, H)) | _decays()
    arrays |= {"beta": uniform(B, H, L), "initial_state": normal(B, H, D, DV)}
    ours = functools.partial(delta_rule, scale=0.5, l2_norm=True)
    assert_matches(_swapped(ours, *"qkv", "beta", *_decays()), formula, arrays, slack=5)


@pytest.mark.parametrize("name", ["linear_attention", "delta_rule"])
def test_packed_sequences(name):
    arrays = _qkv(keys=L, heads=(H, H, H), batch=1)
    function = functools.partial(linear_attention, causal=True, return_state=True)
    if name == "delta_rule":
        arrays["beta"] = uniform(1, H, L)
        function = functools.partial(delta_rule, l2_norm=True, return_state=True)
    out, states = jax.tree.map(np.asarray, function(**arrays, cu_seqlens=np.int32([0, 8, L])))
    alone = function(**{name: array[:, :, 8:] for name, array in arrays.items()})
    assert_close((out[:, :, 8:], jax.tree.map(lambda each: each[1:], states)), alone, 1e-5)
