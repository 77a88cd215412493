"""delta_rule_with_states: a pool of states that serving advances in place."""

import math

import pytest
import torch

import attentile
from attentile import delta_rule_with_states
from support import delta
from support.delta import TYPES, draw_inputs, offsets_of
from support.families import each_type
from support.poison import poisoned_allocations
from support.tensors import LAYOUTS
from support.watchers import use_pytorchs_operators

INDICES = [4, -1, 0, 2]


def draw_step(draw, tokens, decay="head", *, batch=(4,), **sizes):
    """The inputs, and a pool of six states whose unused ones are NaN."""
    inputs = draw_inputs(draw, tokens, decay, batch=batch, states=(6,), **sizes)
    states = inputs.pop("initial_state")
    states[[1, 3, 5]] = math.nan
    return inputs, states


def expected_step(inputs, states, indices, **options):
    """Returns out and the pool."""
    live, states = indices >= 0, states.double()
    wide = {name: each.double() for name, each in inputs.items()}
    out, final = delta.oracle(**wide, initial_state=states[indices], **options)
    if (offsets := options.get("cu_seqlens")) is None:
        out[~live] = 0
    for sequence in (~live).nonzero() if offsets is not None else ():
        out[..., offsets[sequence] : offsets[sequence + 1], :] = 0
    return out, states.index_put((indices[live],), final[live])


def assert_step(out, states, expected):
    dtype, used = out.dtype, expected[1].isfinite()
    delta.assert_accurate("out", out, expected[0], dtype)
    assert torch.equal(states.isfinite(), used)
    delta.assert_accurate("states", states[used], expected[1][used], dtype)


def check(inputs, states, indices, **options):
    expected = expected_step(inputs, states.clone(), indices, **options)
    with poisoned_allocations():
        out = delta_rule_with_states(**inputs, states=states, state_indices=indices, **options)
    assert_step(out, states, expected)


@pytest.mark.parametrize("decay", delta.DECAYS)
@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_a_step(draw, decay, tokens):
    features = (128, 128) if tokens == 1 else (32, 24)
    check(*draw_step(draw, tokens, decay, features=features), draw.int32(INDICES), l2_norm=True)


@each_type(TYPES)
@pytest.mark.parametrize("features", [(1, 1), (20, 33), (64, 240), (256, 512)], ids=str)
def test_one_token_of_any_size(draw, dtype, features):
    step = draw_step(draw, 1, heads=(1, 1), features=features, dtype=dtype)
    check(*step, draw.int32(INDICES).long())


@pytest.mark.parametrize("layout", ["token-major", "odd-pitch", "misaligned", "column-major"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_strides(draw, layout, tokens):
    inputs, states = draw_step(draw, tokens, "both", features=(32, 32))
    inputs = {name: LAYOUTS[layout](each) for name, each in inputs.items()}
    check(inputs, LAYOUTS[layout](states), LAYOUTS["every-other"](draw.int32(INDICES)))


@pytest.mark.parametrize("decay", ["head", "feature"])
@pytest.mark.parametrize("lengths", [[1, 1, 1, 1], [70, 12, 0, 1]], ids=str)
def test_packed_prompts_and_decodes(draw, decay, lengths):
    step = draw_step(draw, sum(lengths) + 3, decay, batch=(1,), features=(32, 32))
    check(*step, draw.int32(INDICES), cu_seqlens=offsets_of(draw, lengths, start=1))


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_reset_clears_a_slot_that_held_nan(draw, tokens):
    inputs, states = draw_step(draw, tokens, features=(32, 32))
    inputs["log_decay"][:, :, 0] = -math.inf
    check(inputs, states, draw.int32([1, 3, 0, -1]))


def test_nan_in_one_step_does_not_make_it_run_twice(draw):
    inputs, states = draw_step(draw, 70, strength=0.001)
    inputs["v"][0, 0, 69, 0] = math.nan
    expected_out, expected_states = expected_step(inputs, states.clone(), draw.int32(INDICES))
    out = delta_rule_with_states(**inputs, states=states, state_indices=draw.int32(INDICES))
    assert torch.equal(out.isnan(), expected_out.isnan())
    assert_step(out.nan_to_num(), states, (expected_out.nan_to_num(), expected_states))


@pytest.mark.per_device
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([4, 6, 0, 2], r"state_indices\[1\] is 6; expected one of the 6 states"),
        ([4, -2, 0, 2], r"state_indices\[1\] is -2"),
        ([4, 2, 0, 2], r"state_indices\[1\] and state_indices\[3\] are both 2"),
    ],
)
def test_bad_indices(family, draw, monkeypatch, tokens, indices, message):
    inputs, states = draw_step(draw, tokens)
    if family.gpu and "both" not in message:
        expected = expected_step(inputs, states.clone(), draw.int32(INDICES))
        out = delta_rule_with_states(**inputs, states=states, state_indices=draw.int32(indices))
        assert out[1].isnan().all()
        out[1] = 0
        assert_step(out, states, expected)
    monkeypatch.setenv("ATTENTILE_CHECK", "1" if family.gpu else "0")
    before = states.nan_to_num()
    with pytest.raises(ValueError, match=message):
        delta_rule_with_states(**inputs, states=states, state_indices=draw.int32(indices))
    assert torch.equal(states.nan_to_num(), before)


BAD_CALLS = {
    r"state_indices has shape \[3\]; expected \[4\]": lambda s, i: (s, i[:3]),
    r"states has shape \[6, 1, 48, 56\]; expected \[6, 2, 48, 56\]": lambda s, i: (s[:, :1], i),
    r"states has shape \[2, 48, 56\]; expected at least 4 axes": lambda s, i: (s[0], i),
    "states has shape .* so it overlaps itself": lambda s, i: (s[:1].expand_as(s), i),
    "states has type float16; expected float32": lambda s, i: (s.half(), i),
    "state_indices has type float32": lambda s, i: (s, i.float()),
    "state_indices is of type list": lambda s, i: (s, INDICES),
}


@pytest.mark.per_device
@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors(draw, message):
    inputs, states = draw_step(draw, 1)
    states, indices = BAD_CALLS[message](states, draw.int32(INDICES))
    with pytest.raises(TypeError if "type" in message else ValueError, match=message):
        delta_rule_with_states(**inputs, states=states, state_indices=indices)


@pytest.mark.per_device
def test_explain_leaves_the_states_alone_and_a_step_tells_autograd(draw):
    inputs, states = draw_step(draw, 1)
    arguments = {**inputs, "states": states.nan_to_num_(), "state_indices": draw.int32(INDICES)}
    weight, before = torch.ones_like(states, requires_grad=True), states.clone()
    loss = (weight * states).sum()
    assert "delta_rule_with_states" in attentile.explain(delta_rule_with_states, **arguments)
    assert torch.equal(states, before)
    delta_rule_with_states(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.per_device
def test_compiled(draw):
    inputs, states = draw_step(draw, 2)
    indices = draw.int32(INDICES)
    expected = expected_step(inputs, states.clone(), indices)
    step = torch.compile(delta_rule_with_states, fullgraph=True, backend="aot_eager")
    assert_step(step(**inputs, states=states, state_indices=indices), states, expected)


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_one_graph_serves_any_lengths_and_indices(draw):
    inputs, states = draw_step(draw, 150, batch=(1,), features=(128, 128))
    indices, offsets = draw.int32([-1] * 4), offsets_of(draw, [0] * 4)
    arguments = {**inputs, "states": states, "state_indices": indices, "cu_seqlens": offsets}
    delta_rule_with_states(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = delta_rule_with_states(**arguments)
    for lengths, order in [([130, 5, 14, 1], INDICES), ([1, 1, 0, 1], [0, 2, -1, 4])]:
        offsets.copy_(offsets_of(draw, lengths))
        indices.copy_(draw.int32(order))
        expected = expected_step(inputs, states.clone(), indices, cu_seqlens=offsets)
        graph.replay()
        assert_step(out, states, expected)


@pytest.mark.per_device("cpu")
def test_the_fallback(draw, monkeypatch):
    use_pytorchs_operators(monkeypatch)
    indices = draw.int32(INDICES)
    check(*draw_step(draw, 3), indices)
    inputs, states = draw_step(draw, 12, "feature", batch=(1,))
    check(inputs, states, indices, cu_seqlens=offsets_of(draw, [4, 2, 0, 3], start=1))
    for bad, message in [([0, 6, 2, 4], "is 6"), ([0, 2, 2, 4], "are both 2")]:
        with pytest.raises(ValueError, match=message):
            delta_rule_with_states(
                *list(draw_step(draw, 1)[0].values())[:4], states, draw.int32(bad)
            )
