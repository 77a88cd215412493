"""Both passes of the delta rule against the token-by-token recurrence in float64."""

import math

import pytest
import torch

import attentile
from support import delta
from support.delta import DECAYS, TYPES, both_passes, check, draw_inputs, offsets_of, ours
from support.families import each_type
from support.tensors import LAYOUTS

either_decay = pytest.mark.parametrize("decay", ["head", "feature"])


@each_type(TYPES)
@pytest.mark.parametrize("decay", DECAYS)
def test_types_and_decays(family, draw, dtype, decay):
    with family.skip_if_declined():
        check(draw_inputs(draw, 70, decay, states=(1,), dtype=dtype))


@either_decay
def test_a_layer_of_a_model(family, draw, decay):
    tokens, heads = (200, (2, 4)) if family.gpu else (40, (1, 2))
    inputs = draw_inputs(draw, tokens, decay, heads=heads, features=(128, 128), strength=0.5)
    inputs |= {"k": draw.like(inputs["k"]), "beta": inputs["beta"].to(draw.dtype)}
    check({name: LAYOUTS["token-major"](each) for name, each in inputs.items()}, l2_norm=True)


@pytest.mark.parametrize(
    "features",
    [(1, 1), (2, 17), (15, 1), (64, 64), (96, 192), (129, 40), (72, 250), (256, 512)],
    ids=str,
)
@either_decay
def test_feature_sizes(family, draw, features, decay):
    tokens = 67 if family.gpu else 35 if math.prod(features) < 5000 else 4
    inputs = draw_inputs(draw, tokens, decay, heads=(1, 1), features=features, states=(1,))
    with family.skip_if_declined():
        check(inputs, l2_norm=features[0] > 2)


@pytest.mark.parametrize("tokens", [0, 1, 2, 9, 32, 64, 65, 129])
def test_lengths(draw, tokens):
    check(draw_inputs(draw, tokens, batch=(2,), features=(16, 16), states=(2,)))


@pytest.mark.parametrize(("batch", "heads"), [(0, (1, 2)), (2, (0, 0)), (2, (2, 0))], ids=str)
def test_nothing_to_do(draw, batch, heads):
    inputs = draw_inputs(draw, 5, batch=(batch,), heads=heads, states=(batch,))
    check(inputs | {"q": draw.normal(1, heads[0], 5, 48)})


@pytest.mark.parametrize("heads", [(3, 3), (2, 6), (1, 5)], ids=str)
def test_grouped_value_heads(draw, heads):
    check(draw_inputs(draw, 20, "both", batch=(2,), heads=heads, features=(16, 8)), l2_norm=True)


@pytest.mark.parametrize("batch", [(), (2, 1, 3)], ids=str)
def test_batch_axes(draw, batch):
    inputs = draw_inputs(draw, 9, batch=batch, features=(8, 8), states=batch)
    check(inputs | {"v": LAYOUTS["batch-inside"](inputs["v"])})


@pytest.mark.parametrize("names", ["q k log_decay", "v beta", "feature_log_decay initial_state"])
def test_batch_axes_broadcast(draw, names):
    inputs = draw_inputs(draw, 20, "both", batch=(2, 3), features=(16, 8), states=(2, 3))
    first, *others = names.split()
    check(inputs | {first: inputs[first][:, :1]} | {name: inputs[name][0] for name in others})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(draw, layout):
    inputs = draw_inputs(draw, 12, "both", batch=(2,), heads=(2, 4), features=(16, 16), states=(2,))
    found = check({name: LAYOUTS[layout](each) for name, each in inputs.items()}, l2_norm=True)
    if layout == "token-major":
        assert found["out"].transpose(1, 2).is_contiguous()


@each_type((torch.float16, torch.bfloat16))
def test_gates_of_the_inputs_type(draw, dtype):
    inputs = draw_inputs(draw, 70, "both", dtype=dtype)
    check({name: each.to(dtype) for name, each in inputs.items()})


@pytest.mark.per_device("cpu")
def test_float64_with_a_float32_gate(draw):
    inputs = draw_inputs(draw, 40, "both", states=(1,), dtype=torch.float64)
    check(inputs | {"beta": inputs["beta"].float()}, l2_norm=True)


@pytest.mark.parametrize("scale", [0.0, -3.0, 1e-3])
def test_scales(draw, scale):
    check(draw_inputs(draw, 20), scale=scale, l2_norm=scale > 0)


@pytest.mark.parametrize("name", [*delta.TOKEN_AXES, "initial_state"])
def test_one_gradient_alone(draw, name):
    check(draw_inputs(draw, 12, "both", states=(1,)), wanted=[name], used=1)


@either_decay
@pytest.mark.parametrize("beta", [1.0, 1.9])
def test_repeated_keys(draw, decay, beta):
    """The triangular system of a chunk is then as far from the identity as it gets."""
    inputs = draw_inputs(draw, 130, decay, heads=(1, 1), strength=0.002)
    inputs["k"][:, :, 3:100] = inputs["k"][:, :, 2:3]
    inputs["k"][:, :, 100:] = inputs["k"][:, :, :2].repeat(1, 1, 15, 1)
    inputs["beta"].fill_(beta)
    check(inputs, l2_norm=True)


@pytest.mark.parametrize("decay", ["none", "feature"])
@pytest.mark.parametrize("betas", [[0], [2], [0, 2, 2]], ids=str)
def test_the_ends_of_betas_range(draw, decay, betas):
    inputs = draw_inputs(draw, 72, decay, heads=(1, 1), states=(1,))
    inputs["beta"][:] = torch.tensor(betas).repeat(72 // len(betas))
    check(inputs, l2_norm=True)


@either_decay
@pytest.mark.parametrize("value", [-3e4, -math.inf])
def test_some_decays_erase_the_state(draw, decay, value):
    """A running sum of the decays would lose the small ones that follow such a one."""
    inputs = draw_inputs(draw, 100, decay, heads=(1, 1), states=(1,))
    logs = inputs[DECAYS[decay][0]]
    logs.masked_fill_(draw.flags(*logs.shape, chance=0.04), value)
    logs[:, :, [31, 64]] = value
    check(inputs)


@either_decay
@pytest.mark.parametrize("strength", [8, 3e4])
def test_every_decay_is_strong(draw, decay, strength):
    inputs = draw_inputs(draw, 70, decay, heads=(1, 1), states=(1,), strength=strength)
    if strength > 100:
        inputs[DECAYS[decay][0]] -= strength
    check(inputs)


def test_rows_of_zeros_under_the_norm(draw):
    inputs = draw_inputs(draw, 20, dtype=torch.bfloat16)
    inputs["q"][:, :, 3] = inputs["k"][:, :, 7] = 0
    check(inputs, l2_norm=True)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize(("names", "factor"), [("qk", 1e25), ("v", 1e33), ("v", 1e-30)])
def test_large_and_small_inputs(family, draw, dtype, names, factor):
    inputs = draw_inputs(draw, 40, dtype=dtype)
    with family.skip_if_declined():
        check(inputs | {name: inputs[name] * factor for name in names}, l2_norm=True)


@either_decay
@pytest.mark.parametrize(
    ("start", "lengths", "spare"),
    [(0, [5, 0, 70, 1, 0, 9], 0), (3, [64, 2], 6), (0, [0, 0], 4), (2, [], 1)],
    ids=str,
)
def test_packed_sequences(draw, decay, start, lengths, spare):
    offsets = offsets_of(draw, lengths, start)
    tokens = start + sum(lengths) + spare
    inputs = draw_inputs(draw, tokens, decay, states=(len(lengths),))
    if not lengths:
        found = both_passes(ours, inputs, {"cu_seqlens": offsets})
        assert not any(each.any() for each in found.values())
        return
    for each in (*delta.tokens_of(inputs, tokens - spare, tokens).values(),):
        each.fill_(math.nan)
    check(inputs, cu_seqlens=offsets)


def test_packed_without_a_batch_axis_or_a_state(draw):
    offsets = LAYOUTS["every-other"](offsets_of(draw, [20, 13]).long())
    check(draw_inputs(draw, 33, batch=()), cu_seqlens=offsets, l2_norm=True)


@either_decay
def test_a_carried_state_continues_the_sequence(draw, decay):
    def in_pieces(**inputs):
        outs, state = [], inputs["initial_state"]
        for begin, end in [(0, 37), (37, 38), (38, 38), (38, 60)]:
            out, state = ours(**delta.tokens_of(inputs, begin, end), initial_state=state)
            outs.append(out)
        return torch.cat(outs, -2), state

    inputs = draw_inputs(draw, 60, decay, features=(32, 32), states=(1,))
    expected = both_passes(delta.oracle, inputs, dtype=torch.float64)
    delta.assert_all_accurate(both_passes(in_pieces, inputs), expected, draw.dtype)


def _in_blocks(state, *rows):
    """The recurrence on 256 blocks at once. A first run finds how each acts on its first state."""
    q, k, v, beta, logs = (each.unflatten(2, (256, -1)) for each in rows)
    features = k.shape[-1]
    identity = torch.eye(features).to(k).expand(*k.shape[:3], -1, -1)
    pad = torch.nn.functional.pad
    start, values = pad(identity, (0, v.shape[-1])), pad(v, (features, 0))
    starts = [state]
    for block in delta.recurrence(start, q.detach(), k, values, beta, logs)[1].unbind(2):
        starts.append(block[..., :features] @ starts[-1] + block[..., features:])
    out, _ = delta.recurrence(torch.stack(starts[:-1], 2), q, k, v, beta, logs)
    return out.flatten(2, 3), starts[-1]


@pytest.mark.per_device
@pytest.mark.card
@pytest.mark.parametrize(
    ("decay", "dtype"),
    [
        ("head", torch.float32),
        pytest.param("head", torch.bfloat16, marks=pytest.mark.long),
        pytest.param("feature", torch.bfloat16, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_64k_tokens_with_a_long_memory(family, draw, decay, dtype):
    """No warm-up could stand in for this state, and a constant decay repeats its rounding error."""
    features = (16, 8) if family.gpu else (8, 2)
    inputs = draw_inputs(draw, 65536, decay, heads=(1, 1), features=features, dtype=dtype)
    inputs["beta"] *= 1e-3
    inputs[DECAYS[decay][0]].fill_(-3e-5)
    check(inputs, sweep=_in_blocks)


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("case", ["long memory", "reflections"])
def test_rounding_errors_do_not_add_up_from_chunk_to_chunk(draw, case):
    """Against the kernels for float64, which the other tests hold to the recurrence."""
    inputs = draw_inputs(draw, 16384 if case == "long memory" else 512, heads=(1, 1))
    inputs["log_decay"].fill_(-3e-5)
    if case == "long memory":
        inputs["beta"] *= 1e-3
    else:
        inputs["k"][:] = inputs["k"][:, :, :1].clone()
        inputs["beta"].fill_(2)
    expected = both_passes(ours, inputs, dtype=torch.float64)
    delta.assert_all_accurate(both_passes(ours, inputs), expected, torch.float32)


@pytest.mark.per_device("cpu")
def test_threads_share_the_columns_of_one_head(draw, set_threads):
    set_threads(4)
    inputs = draw_inputs(draw, 70, "both", heads=(1, 1), features=(64, 100), states=(1,))
    assert "slices 1\n" not in attentile.explain(ours, **inputs)
    check(inputs, l2_norm=True)


@pytest.mark.per_device("cpu")
@pytest.mark.long
def test_a_backward_pass_that_cannot_keep_every_chunks_state(draw, set_threads):
    set_threads(1)
    inputs = draw_inputs(draw, 2100, heads=(1, 1), features=(256, 256), dtype=torch.float64)
    inputs["log_decay"] *= 0.01

    def in_thirds(**leaves):
        outs, state = [], None
        for begin in range(0, 2100, 700):
            out, state = ours(**delta.tokens_of(leaves, begin, begin + 700), initial_state=state)
            outs.append(out)
        return torch.cat(outs, -2), state

    delta.assert_all_accurate(
        both_passes(ours, inputs), both_passes(in_thirds, inputs), torch.float64
    )


@either_decay
def test_the_same_bits_on_every_run(family, draw, decay):
    tokens = 700 if family.device == "cuda" else 70
    inputs = draw_inputs(draw, tokens, decay, batch=(2,), heads=(2, 4), features=(128, 128))
    first = both_passes(ours, inputs, {"l2_norm": True})
    for _ in range(2):
        delta.assert_same_bits(both_passes(ours, inputs, {"l2_norm": True}), first)


@pytest.mark.per_device
@pytest.mark.large
def test_offsets_past_32_bits(draw):
    inputs = draw_inputs(draw, 70, heads=(2, 2), features=(64, 64), dtype=torch.bfloat16)
    apart = (1 << 32) + 64
    storage = inputs["v"].new_empty(apart + 70 * 64)
    check(inputs | {"v": storage.as_strided((1, 2, 70, 64), (0, apart, 64, 1)).copy_(inputs["v"])})
