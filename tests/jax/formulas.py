"""Plain formulas that share no code with the library, and the way to compare with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

TOLERANCES = {"float64": 1e-13, "float32": 2e-6, "float16": 7e-4, "bfloat16": 5e-3}

# The references are tiny, so optimising them would take longer than running them.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

random = np.random.RandomState(0)  # seeded again for each test


def normal(*shape, dtype=np.float32):
    return random.normal(size=shape).astype(dtype)


def uniform(*shape):
    return random.uniform(size=shape).astype(np.float32)


def assert_close(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, one), other in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        assert one.shape == other.shape, path
        assert np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other), path


def _with_gradients(function, arrays, cotangents):
    results, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
    return results, pull_back(cotangents)[0]


def assert_matches(function, reference, arrays, slack=1, in_float64=True):
    """Compares the results, and the gradients of all of `arrays`, which are passed by name."""
    shapes = jax.eval_shape(lambda arrays: function(**arrays), arrays)
    cotangents = jax.tree.map(lambda each: normal(*each.shape, dtype=each.dtype), shapes)
    results, gradients = quick_jit(functools.partial(_with_gradients, function))(arrays, cotangents)
    with jax.enable_x64(in_float64), jax.default_device(jax.devices("cpu")[0]):
        given = (arrays, cotangents)
        given = jax.tree.map(lambda each: each.astype(np.float64), given) if in_float64 else given
        expected = quick_jit(functools.partial(_with_gradients, reference))(*given)
    tolerance = slack * TOLERANCES[jax.tree.leaves(results)[0].dtype.name]
    assert_close(results, expected[0], tolerance)
    assert_close(gradients, expected[1], 2 * tolerance)


def _for_each_head(shared, heads):
    return jnp.repeat(shared, heads // shared.shape[-3], axis=-3)


def attention(q, k, v, *, scale=None, keeps=True, bias=0, softcap=None, sinks=None):
    """Returns out, lse and the weights. Every row must keep a key."""
    k, v = _for_each_head(k, q.shape[-3]), _for_each_head(v, q.shape[-3])
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    terms = jnp.where(keeps, jnp.exp(logits + bias), 0)
    total = terms.sum(-1) + (0 if sinks is None else jnp.exp(sinks)[:, None])
    weights = terms / total[..., None]
    return weights @ v, jnp.log(total), weights


def _over_tokens(step, state, *arrays):
    """Each array is [batch, heads, tokens, features]."""
    state, out = jax.lax.scan(step, state, [jnp.moveaxis(each, 2, 0) for each in arrays])
    return jnp.moveaxis(out, 0, 2), state


def linear_attention(q, k, v, log_decay, state, *, scale=1, eps=None):
    """Causal, with a decay for each feature. With `eps`, it normalises."""

    def step(state, token):
        q, k, v, decay = token
        kv = decay[..., None] * state[0] + k[..., None] * v[..., None, :]
        k_sum = decay * state[1] + k
        out = scale * (q[..., None] * kv).sum(-2)
        if eps is not None:
            out /= scale * (q * k_sum).sum(-1, keepdims=True) + eps
        return (kv, k_sum), out

    return _over_tokens(step, tuple(state), q, k, v, jnp.exp(log_decay))


def delta_rule(q, k, v, beta, log_decay, state, *, scale):
    """With the L2 norm, and a decay for each feature."""

    def step(state, token):
        q, k, v, beta, decay = token
        state = decay[..., None] * state
        state += k[..., None] * (beta * (v - (k[..., None] * state).sum(-2)))[..., None, :]
        return state, scale * (q[..., None] * state).sum(-2)

    q, k = (
        _for_each_head(each / jnp.sqrt((each**2).sum(-1, keepdims=True) + 1e-6), v.shape[-3])
        for each in (q, k)
    )
    return _over_tokens(step, state, q, k, v, beta[..., None], jnp.exp(log_decay))
