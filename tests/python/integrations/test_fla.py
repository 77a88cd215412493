"""compat.fla: flash-linear-attention's names, layouts and defaults."""

import inspect

import pytest
import torch
from torch.nn.functional import logsigmoid, softplus

from attentile.compat import fla
from support.accuracy import TOLERANCES, distance, norm

pytestmark = pytest.mark.per_device

_STATE = "scale initial_state output_final_state"
_BETA = "use_beta_sigmoid_in_kernel allow_neg_eigval"
_L2 = "use_qk_l2norm_in_kernel"
ARGUMENTS = {
    "chunk_delta_rule": f"beta {_STATE} {_L2} cu_seqlens cu_seqlens_cpu",
    "fused_recurrent_delta_rule": f"beta {_STATE} {_L2} cu_seqlens",
    "chunk_gated_delta_rule": (
        f"g beta {_STATE} {_L2} {_BETA} state_v_first cu_seqlens cu_seqlens_cpu chunk_indices "
        "cp_context return_intermediate_states disable_recompute use_graph max_num_seqs"
    ),
    "fused_recurrent_gated_delta_rule": (
        f"g gk gv beta {_STATE} {_L2} use_gate_in_kernel A_log dt_bias {_BETA} state_v_first "
        "cu_seqlens"
    ),
    "chunk_kda": (
        f"g beta {_STATE} {_L2} use_gate_in_kernel {_BETA} safe_gate lower_bound disable_recompute "
        "return_intermediate_states state_v_first cu_seqlens cu_seqlens_cpu cp_context use_graph "
        "max_num_seqs"
    ),
    "fused_recurrent_kda": (
        f"g beta A_log dt_bias {_STATE} {_L2} use_gate_in_kernel {_BETA} lower_bound state_v_first "
        "cu_seqlens"
    ),
    "chunk_gla": f"g {_STATE} state_v_first cu_seqlens cu_seqlens_cpu return_intermediate_states",
    "fused_recurrent_gla": f"gk gv {_STATE} reverse state_v_first cu_seqlens out",
    "chunk_simple_gla": f"g g_gamma {_STATE} state_v_first cu_seqlens cu_seqlens_cpu",
    "fused_recurrent_simple_gla": f"g g_gamma {_STATE} reverse state_v_first cu_seqlens out",
    "chunk_linear_attn": f"{_STATE} normalize cu_seqlens",
    "fused_recurrent_linear_attn": f"{_STATE} reverse normalize cu_seqlens out",
}
TOKENS, HEADS, D, DV = 12, 4, 16, 32


@pytest.mark.parametrize("name", fla.__all__)
def test_arguments_are_in_the_originals_order(name):
    parameters = inspect.signature(getattr(fla, name)).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == ["q", "k", "v", *ARGUMENTS[name].split()]


def recurrence(q, k, v, state, decay, beta, reverse):
    """For one sequence, `[L, H, D]`. `decay` is `[L, H, 1 or D]`."""
    rows = {}
    for t in range(len(q))[:: -1 if reverse else 1]:
        state = state * decay[t, :, :, None].exp()
        value = v[t]
        if beta is not None:
            value = beta[t, :, None] * (value - torch.einsum("hd,hde->he", k[t], state))
        state = state + k[t, :, :, None] * value[:, None]
        rows[t] = torch.einsum("hd,hde->he", q[t], state)
    return [rows[t] for t in sorted(rows)], state


def expected(name, given):
    """What fla's documentation says, in float64."""
    get = {n: x.double() if torch.is_tensor(x) else x for n, x in given.items()}.get
    q, k = (x.repeat_interleave(HEADS // x.shape[2], 2) for x in (get("q"), get("k")))
    v, beta, g = get("v"), get("beta"), get("g")
    if get(_L2):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if "delta" in name and beta is None:
        beta = torch.ones_like(v[..., 0])
    if get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if get("allow_neg_eigval") else 1)
    g = torch.zeros_like(v[..., :1]) if g is None else g.view(*v.shape[:3], -1)
    if get("use_gate_in_kernel"):
        g, rate = g + get("dt_bias").view(HEADS, -1), get("A_log").exp()[:, None]
        g = get("lower_bound") * (rate * g).sigmoid() if get("lower_bound") else -rate * softplus(g)
    g = g + get("gk", 0) + get("g_gamma", g.new_zeros(1))[:, None]

    offsets = given["cu_seqlens"].tolist() if "cu_seqlens" in given else [0, TOKENS, 2 * TOKENS]
    initial = get("initial_state").mT if get("state_v_first") else get("initial_state")
    rows, states = [], []
    for state, start, end in zip(initial, offsets, offsets[1:], strict=False):
        own = [None if x is None else x.flatten(0, 1)[start:end] for x in (q, k, v, g, beta)]
        found, state = recurrence(*own[:3], state, *own[3:], get("reverse"))
        rows, states = rows + found, [*states, state.mT if get("state_v_first") else state]
    return torch.stack(rows).view(v.shape) * get("scale", D**-0.5), torch.stack(states)


def assert_close(found, truth, dtype, factor=1):
    """The delta rule's bounds."""
    assert found.shape == truth.shape
    bound = TOLERANCES[dtype] * factor * (5 if dtype == torch.float32 else 2)
    assert distance(found, truth) <= bound * norm(truth)


CALLS = [
    "chunk_delta_rule beta l2",
    "fused_recurrent_delta_rule l2 packed",
    "chunk_gated_delta_rule g beta l2 grouped packed",
    "chunk_gated_delta_rule g beta l2 gate sigmoid transposed",
    "fused_recurrent_gated_delta_rule g gk beta scale",
    "fused_recurrent_gated_delta_rule g l2 gate grouped",
    "chunk_kda features beta l2 packed transposed",
    "chunk_kda features beta l2 gate bounded sigmoid",
    "fused_recurrent_kda features beta l2 gate grouped",
    "chunk_gla features packed",
    "fused_recurrent_gla gk reverse transposed",
    "chunk_simple_gla g scale transposed",
    "chunk_simple_gla g_gamma packed",
    "fused_recurrent_simple_gla g g_gamma reverse packed",
    "fused_recurrent_linear_attn packed",
]


@pytest.mark.parametrize("call", CALLS)
def test_results_states_and_gradients(draw, call):
    name, *use = call.split()
    tokens = (1, 2 * TOKENS) if "packed" in use else (2, TOKENS)

    def wide(*shape):
        return draw.normal(*shape, dtype=torch.float32)

    q, k = draw.normal(2, *tokens, 2 if "grouped" in use else HEADS, D) / 4
    features = (DV, D) if "transposed" in use else (D, DV)
    given = {"q": q, "k": k, "v": draw.normal(*tokens, HEADS, DV), "output_final_state": True}
    given["initial_state"] = wide(3 if "packed" in use else 2, HEADS, *features)
    bias = wide(HEADS * D if "features" in use else HEADS)
    additions = {
        "beta": {"beta": draw.normal(*tokens, HEADS).sigmoid()},
        "g": {"g": logsigmoid(wide(*tokens, HEADS) + 2)},
        "features": {"g": logsigmoid(wide(*tokens, HEADS, D) + 2)},
        "gk": {"gk": logsigmoid(wide(*tokens, HEADS, D) + 2)},
        "g_gamma": {"g_gamma": logsigmoid(wide(HEADS) + 2)},
        "gate": {"use_gate_in_kernel": True, "A_log": wide(HEADS) - 1, "dt_bias": bias},
        "bounded": {"safe_gate": True, "lower_bound": -0.5},
        "sigmoid": {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True},
        "packed": {"cu_seqlens": draw.int32([0, 7, 7, 2 * TOKENS]).long()},
        "transposed": {"state_v_first": True},
        "l2": {_L2: True},
        "scale": {"scale": 0.7},
        "reverse": {"reverse": True},
        "grouped": {},
    }
    for each in use:
        given |= additions[each]
    leaves = [
        x.requires_grad_() for x in given.values() if torch.is_tensor(x) and x.is_floating_point()
    ]
    found, truth = getattr(fla, name)(**given), expected(name, given)
    assert found[0].is_contiguous()
    assert (found[0].dtype, found[1].dtype) == (draw.dtype, torch.float32)
    weights = [draw.like(each) for each in found]
    gradients = [
        torch.autograd.grad(
            results, leaves, [w.to(x) for w, x in zip(weights, results, strict=True)]
        )
        for results in (found, truth)
    ]
    for ours, theirs in zip(found, truth, strict=True):
        assert_close(ours, theirs, draw.dtype)
    for ours, theirs in zip(*gradients, strict=True):
        assert_close(ours, theirs, draw.dtype, factor=2)


def test_only_the_chunked_linear_attention_normalises_by_default(draw):
    q, k, v = draw.normal(3, 2, TOKENS, HEADS, D).abs()
    weights = torch.einsum("blhd,bshd->bhls", q.double(), k.double()).tril() / D**0.5
    plain = torch.einsum("bhls,bshd->blhd", weights, v.double())
    out, state = fla.fused_recurrent_linear_attn(q, k, v)
    assert state is None
    assert_close(out, plain, draw.dtype)

    first, state = fla.chunk_linear_attn(q[:, :5], k[:, :5], v[:, :5], output_final_state=True)
    assert_close(state[1], k[:, :5].double().sum(1, keepdim=True), draw.dtype)
    buffer, later = torch.empty_like(v[:, 5:]), (each[:, 5:] for each in (q, k, v))
    rest, _ = fla.fused_recurrent_linear_attn(*later, None, state, normalize=True, out=buffer)
    assert rest is buffer
    assert_close(torch.cat([first, rest], 1), plain / weights.sum(-1).mT[..., None], draw.dtype)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("fused_recurrent_gated_delta_rule", {"gv": torch.zeros(2, 3, 1, 4)}, "gv is not supp"),
        ("fused_recurrent_gated_delta_rule", {"beta": torch.zeros(2, 3, 1, 4)}, "beta has shape"),
        ("chunk_gated_delta_rule", {"cp_context": object()}, "cp_context is not supported"),
        ("chunk_gated_delta_rule", {"return_intermediate_states": True}, "states is not supported"),
        ("chunk_gated_delta_rule", {"head_first": True}, "head_first is not supported"),
        ("chunk_gated_delta_rule", {"window": 3}, "there is no argument window"),
        ("chunk_gated_delta_rule", {"allow_neg_eigval": True}, "sigmoid_in_kernel must be too"),
        ("chunk_gated_delta_rule", {"use_gate_in_kernel": True}, "A_log must be"),
        ("chunk_gated_delta_rule", {"cu_seqlens": torch.tensor([0, 3])}, "its batch is 1"),
        ("chunk_gated_delta_rule", {"initial_state": torch.zeros(1, 1, 4, 4)}, "state has shape"),
        ("chunk_kda", {}, r"g has shape \[2, 3, 1\]; expected \[2, 3, 1, 4\]"),
    ],
)
def test_refusals(name, wrong, message):
    x = torch.zeros(2, 3, 1, 4)
    with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
        getattr(fla, name)(x, x, x, **{"g": x[..., 0], "beta": x[..., 0]} | wrong)
