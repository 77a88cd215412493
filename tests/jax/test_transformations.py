"""Under vmap, checkpoint, scan and shard_map, a call gives what it gives without them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from attentile_jax import attention, delta_rule, dot_product_attention, linear_attention
from formulas import assert_close, normal, quick_jit, uniform

pytestmark = pytest.mark.usefixtures("devices")

N, B, H, L, D = 3, 2, 2, 9, 8
TOLERANCE = 4e-6


def _qkv(*shape):
    return {name: normal(*shape or (B, H, L, D)) for name in "qkv"}


def _with_gradients(function):
    """Gives the results, and the gradients of the sum of their squares."""

    def both(arrays):
        results, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
        gradients = pull_back(results)[0].items()
        return results, {name: each for name, each in gradients if each.dtype != jax.dtypes.float0}

    return both


def _linear(kv, k_sum, **arrays):
    options = {"causal": True, "feature_map": "elu+1", "normalize": True, "return_state": True}
    return linear_attention(**arrays, **options, initial_state=(kv, k_sum))


def _dropout(seed, **arrays):
    return attention(**arrays, dropout_p=0.5, dropout_key=jax.random.wrap_key_data(seed))


def _with_lse(**arrays):
    return attention(**arrays, causal=True, return_lse=True)


def _delta(**arrays):
    return delta_rule(**arrays, l2_norm=True, return_state=True)


def _state(*heads):
    return {"kv": normal(*heads, D, D), "k_sum": uniform(*heads, D)}


def _long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("function", "arrays", "mapped", "loops"),
    [
        (_with_lse, _qkv() | {"bias": normal(L, L), "alibi_slopes": uniform(H)}, "k bias", False),
        (_linear, _qkv(L, D) | _state() | {"log_decay": -uniform(L)}, "v log_decay", False),
        (_delta, _qkv() | {"beta": uniform(H, L), "initial_state": normal(H, D, D)}, "q v", False),
        (_with_lse, _qkv() | {"sinks": normal(H)}, "q", True),
        (_dropout, _qkv() | {"seed": np.uint32([1, 2])}, "q k v", True),
        _long(_dropout, _qkv() | {"seed": np.uint32([1, 2])}, "seed", True),
        _long(_with_lse, _qkv(L, D), "q k v", False),
        _long(attention, _qkv() | {"mask": np.tri(L, dtype=bool)[None, None, None]}, "mask", False),
        _long(_with_lse, _qkv() | {"query_offset": np.int32(1)}, "query_offset", False),
        _long(_with_lse, _qkv() | {"q": normal(H, L, D)}, "q", False),
        _long(_with_lse, _qkv(2, 1, 1, 1, 1, H, L, D), "v", True),
        _long(functools.partial(attention, tokens_first=True), _qkv(L, H, D), "q k v", False),
        _long(_linear, _qkv() | _state(B, H) | {"key_lengths": np.int32([3, 5])}, "kv", False),
        _long(
            _delta,
            _qkv(H, L, D) | {"beta": uniform(H, L), "cu_seqlens": np.int32([0, 4, L])},
            "k",
            True,
        ),
    ],
)
def test_vmap_of_the_gradient_equals_a_loop(function, arrays, mapped, loops):
    def item(name, index):
        array = arrays[name]
        return (
            np.roll(array, index) if array.dtype.kind in "fb" else array + array.dtype.type(index)
        )

    items = [arrays | {name: item(name, index) for name in mapped.split()} for index in range(N)]
    stacked = {name: np.stack([each[name] for each in items]) for name in mapped.split()}
    both = _with_gradients(function)
    axes = {name: 0 if name in stacked else None for name in arrays}
    traced = quick_jit(jax.vmap(both, [axes])).trace(arrays | stacked)
    assert ("scan[" in str(traced.jaxpr)) == loops

    one = quick_jit(both)
    expected = jax.tree.map(lambda *each: np.stack(each), *map(one, items))
    assert_close(traced.lower().compile()(arrays | stacked), expected, 10 * TOLERANCE)


def test_the_gradient_of_nested_vmaps_sums_over_shared_arrays():
    arrays = _qkv() | {"k": normal(L, D), "v": normal(H, L, D)}
    over_heads = jax.vmap(attention, (0, None, 0))

    def nested(q, k, v):
        return jax.vmap(over_heads, (1, None, None))(q.swapaxes(0, 1), k, v)

    expected = quick_jit(_with_gradients(attention))(arrays)
    assert_close(quick_jit(_with_gradients(nested))(arrays), expected, TOLERANCE)


def test_a_jacobian_maps_only_the_cotangent():
    q, k, v = _qkv(H, 2, D).values()
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            quick_jit(jax.jacrev(function, argnums=(0, 1, 2)))(q, k, v)
            for function in (dot_product_attention, jax.nn.dot_product_attention)
        )
    assert_close(ours, theirs, TOLERANCE)


def _results_of_calls(function, *arrays):
    lines = jax.jit(function).lower(*arrays).as_text().splitlines()
    return [each.rpartition("->")[2].count("xf32>") for each in lines if "@attentile" in each]


def test_only_what_is_needed_is_computed():
    def loss(q, k, v, bias):
        return jax.checkpoint(attention)(q, k, v, bias=bias).sum()

    arrays = (*_qkv().values(), normal(L, L))
    assert _results_of_calls(loss, *arrays) == [1]
    assert _results_of_calls(jax.grad(loss, (0, 1, 2)), *arrays) == [2, 3]
    assert _results_of_calls(jax.grad(loss, 3), *arrays) == [2, 1]


def test_gradients_do_not_depend_on_those_that_were_taken_before():
    def gradients(function):
        return [
            quick_jit(jax.grad(lambda *arrays: function(*arrays).sum(), places))(*arrays)
            for places in (1, (0, 1), 0, 1)
        ]

    arrays = _qkv().values()
    with jax.default_matmul_precision("highest"):
        expected = gradients(jax.nn.dot_product_attention)
    assert_close(gradients(dot_product_attention), expected, TOLERANCE)


def test_a_policy_can_keep_the_forward_pass():
    def calls(policy):
        layer = jax.checkpoint(lambda q, k, v: attention(q, k, v).sum(), policy=policy)
        return len(_results_of_calls(jax.value_and_grad(layer), *_qkv().values()))

    assert calls(None) == 3
    assert calls(jax.checkpoint_policies.save_only_these_names("attentile")) == 2


def test_checkpoint_inside_scan():
    def layers(wrap, q, k, v):
        layer = wrap(lambda x, _: (x + attention(x, k, v, causal=True), None))
        return jax.lax.scan(layer, q, length=2)[0]

    arrays = _qkv()
    plain, checkpointed = (
        quick_jit(_with_gradients(functools.partial(layers, wrap)))(arrays)
        for wrap in (lambda layer: layer, jax.checkpoint)
    )
    assert_close(checkpointed, plain, TOLERANCE)


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.long)])
def test_shard_map_sums_the_gradients_of_shared_arrays(devices, check_vma):
    def function(q, k, v, bias):
        return jax.vmap(lambda q: attention(q, k, v, bias=bias, causal=True))(q)

    def sharded(**arrays):
        specs = {"in_specs": (P("x"), P(), P(), P()), "out_specs": P("x"), "check_vma": check_vma}
        mapped = jax.shard_map(function, mesh=Mesh(devices[:2], "x"), **specs)
        return mapped(*(arrays[name] for name in ("q", "k", "v", "bias")))

    arrays = _qkv(H, L, D) | {"q": normal(4, H, L, D), "bias": normal(L, L)}
    expected = quick_jit(_with_gradients(function))(arrays)
    assert_close(quick_jit(_with_gradients(sharded))(arrays), expected, TOLERANCE)


def _tokens_first(q, k, v, bias):
    return dot_product_attention(q, k, v, bias, key_value_seq_lengths=np.int32([L, 3]))


def _reshaped(q, k, v):
    return dot_product_attention(*(each.reshape(B, L, 1, 2 * D) for each in (q, k, v)))


_GROUPED = _qkv(B, L, 1, D) | {"q": normal(B, L, 4, D), "bias": normal(4, L, L)}
_ONE_KEY_HEAD = _qkv(B, 1, L, D) | _state(B, 1) | {"q": normal(B, H, L, D)}
_AUTO, _EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.mark.parametrize(
    ("axis_type", "function", "arrays", "of_q", "shard"),
    [
        (_AUTO, _tokens_first, _GROUPED, P("x", None, "y"), (1, L, 2, D)),
        (_EXPLICIT, _with_lse, _qkv() | {"sinks": normal(H)}, P("x", "y"), (1, 1, L, D)),
        (_AUTO, _linear, _ONE_KEY_HEAD, P("x", "y"), (1, H, L, D)),
        (_AUTO, _dropout, _qkv() | {"seed": np.uint32([1, 2])}, P("x"), (B, H, L, D)),
        _long(_EXPLICIT, _tokens_first, _GROUPED, P("x", None, "y"), (1, L, 2, D)),
        _long(_EXPLICIT, jax.vmap(_with_lse), _qkv(), P("x", "y"), (1, 1, L, D)),
        _long(_AUTO, attention, _qkv(4, H, L, D), P(("y", "x")), (1, H, L, D)),
        _long(_AUTO, attention, _qkv(B, H, 8, D), P("x", None, "y"), (1, H, 8, D)),
        _long(_AUTO, _reshaped, _qkv(B, L, 2 * D), P("x", None, "y"), (1, L, 1, 2 * D)),
    ],
)
def test_sharded_arrays_outside_shard_map(devices, axis_type, function, arrays, of_q, shard):
    if len(devices) < 4:
        pytest.skip("needs four devices")
    mesh = Mesh(np.reshape(devices[:4], (2, 2)), ("x", "y"), axis_types=(axis_type,) * 2)
    both = quick_jit(_with_gradients(function))
    expected = both(arrays)
    specs = {
        name: of_q if each.shape == arrays["q"].shape else P() for name, each in arrays.items()
    }
    with jax.set_mesh(mesh):
        sharded = {name: jax.device_put(arrays[name], spec) for name, spec in specs.items()}
        compiled = both.lower(sharded).compile()
        assert_close(compiled(sharded), expected, TOLERANCE)
    calls = [line for line in compiled.as_text().splitlines() if 'target="attentile' in line]
    assert f"f32[{','.join(map(str, shard))}]" in calls[0].partition("custom-call")[0]


def test_other_derivatives_are_refused():
    q, k, v = _qkv().values()

    def loss(q):
        return attention(q, k, v).sum()

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss, (q,), (q,))
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(lambda q: jnp.square(jax.grad(loss)(q)).sum()), q)
