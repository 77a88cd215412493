"""`activate_flash_attention_impl("attentile")` keeps the contracts of PyTorch's operators."""

import functools
import itertools

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import varlen
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils import _pytree as pytree

import attentile
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, with_gradients
from support.tensors import LAYOUTS
from support.watchers import Recorder

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.skipif(
        not hasattr(attention, "restore_flash_attention_impl"), reason="this PyTorch cannot undo it"
    ),
]

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _switched_on():
    attention.activate_flash_attention_impl("attentile")
    yield
    if attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()


def _our_operators(function, *inputs):
    with torch.autograd.profiler.profile() as profile:
        results = with_gradients(function, inputs, inputs[0])
    names = [event.name for event in profile.function_events]
    return results, [name for name in names if name.startswith("attentile::")]


@pytest.mark.parametrize("features", [20, 64])  # PyTorch pads the first on a GPU
@pytest.mark.parametrize("is_causal", [False, True])
def test_pytorchs_function_comes_here_until_it_is_restored(draw, is_causal, features):
    inputs = draw.qkv(70, 70, features=features)
    attend = functools.partial(scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    results, operators = _our_operators(attend, *inputs)
    assert operators == ["attentile::attention", "attentile::attention_backward"]
    assert_follows_formula(results, inputs, inputs[0], causal=is_causal)
    attention.restore_flash_attention_impl()
    assert not _our_operators(attend, *inputs)[1]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_cpu_operator_takes_masks_and_aligns_the_first_query(draw, dtype):
    inputs, mask = draw.qkv(20, 45, heads=(2, 2), dtype=dtype), draw.flags(20, 45)
    mask[3] = False
    for theirs, ours in (
        ({"attn_mask": mask}, {"mask": mask}),
        ({"attn_mask": draw.normal(1, 1), "is_causal": False}, {}),
        ({"is_causal": True}, {"causal": True, "query_offset": 0}),
    ):
        attend = functools.partial(scaled_dot_product_attention, **theirs)
        results, operators = _our_operators(attend, *inputs)
        assert operators
        assert_follows_formula(results, inputs, inputs[0], **ours)


@pytest.mark.parametrize("lengths", [(20, 45), (45, 20)], ids=str)
def test_the_gpus_operators_align_the_last_query(draw, lengths):
    def head_major(*qkv):
        return aten._scaled_dot_product_flash_attention(*qkv, 0.0, True, scale=0.1)[0]

    def token_major(*qkv):
        qkv = [x.transpose(1, 2) for x in qkv]
        window = {"window_size_left": 7, "window_size_right": -1}
        out = aten._flash_attention_forward(*qkv, None, None, 0, 0, 0.0, True, False, **window)[0]
        return out.transpose(1, 2)

    inputs = draw.qkv(*lengths)
    for function, options in ((head_major, {"scale": 0.1}), (token_major, {"window": (7, None)})):
        results = with_gradients(function, inputs, inputs[0])
        assert_follows_formula(results, inputs, inputs[0], causal=True, **options)


_OFFSETS = [0, 5, 5, 40, 60], [0, 9, 12, 47, 47]


def _one_by_one(q, k, v, lengths=None, slopes=None, **options):
    outs = []
    for item, (rows, keys) in enumerate(zip(*map(itertools.pairwise, _OFFSETS), strict=True)):
        keys = slice(keys[0], keys[1] if lengths is None else keys[0] + lengths[item])
        own = [x.double().transpose(0, 1) for x in (q[slice(*rows)], k[keys], v[keys])]
        options["alibi_slopes"] = None if slopes is None else slopes[item].double()
        outs.append(attentile.attention(*own, **options).transpose(0, 1))
    return torch.cat(outs)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (6, 2)], ids=str)
@pytest.mark.card  # the emulator cannot run its reference, in float64
def test_varlen_attn(draw, window):
    inputs = draw.normal(60, 2, 64), *draw.normal(2, 47, 2, 64)
    offsets = [draw.int32(each) for each in _OFFSETS]
    results, operators = _our_operators(
        lambda *qkv: varlen_attn(*qkv, *offsets, 35, 35, window_size=window), *inputs
    )
    assert operators == ["attentile::attention_varlen", "attentile::attention_varlen_backward"]
    reference = functools.partial(_one_by_one, window=[None if x < 0 else x for x in window])
    wide = [x.double() for x in inputs]
    for pair in zip(results, with_gradients(reference, wide, wide[0]), strict=True):
        assert_accurate("varlen_attn", *pair, gradient=True)


@pytest.mark.card  # the emulator cannot run its reference, in float64
def test_seqused_k_and_slopes(draw):
    inputs, lengths = (draw.normal(60, 2, 64), *draw.normal(2, 47, 2, 64)), [4, 3, 20, 0]
    slopes = draw.normal(4, 2, dtype=torch.float32).abs() / 8
    arguments = (*map(draw.int32, _OFFSETS), 35, 35, 0.0, True, False)
    keywords = {"seqused_k": draw.int32(lengths), "alibi_slopes": slopes}
    out = aten._flash_attention_forward(*inputs, *arguments, **keywords)[0]
    assert_accurate("out", out, _one_by_one(*inputs, lengths, slopes, causal=True))
    with pytest.raises(NotImplementedError, match="none of seqused_k, alibi_slopes"):
        aten._flash_attention_forward(
            inputs[0].requires_grad_(), *inputs[1:], *arguments, **keywords
        )


_HAS_CACHES = pytest.mark.skipif(
    not hasattr(varlen, "varlen_attn_out"), reason="this PyTorch's varlen_attn takes no cache"
)


@_HAS_CACHES
@pytest.mark.parametrize("num_splits", [None, 1])
@pytest.mark.card  # the emulator cannot run its reference, in float64
def test_varlen_attn_over_pages_and_into_out(draw, num_splits):
    q, pools, lengths = draw.normal(60, 2, 64), draw.normal(2, 8, 16, 2, 64), [4, 3, 30, 0]
    table = draw.int32(range(8)).flip(0).view(4, 2)
    arguments = (q, *pools, draw.int32(_OFFSETS[0]), None, 35, 32)
    keywords = {"seqused_k": draw.int32(lengths), "block_table": table, "num_splits": num_splits}
    k, v = pools[:, table].flatten(2, 3).double().transpose(2, 3)
    parts = [
        attentile.attention(x.transpose(0, 1), k[i, :, :n], v[i, :, :n], causal=True)
        for i, (x, n) in enumerate(zip(q.double().split([5, 0, 35, 20]), lengths, strict=True))
    ]
    out = torch.empty_like(q)
    varlen.varlen_attn_out(out, *arguments, window_size=(-1, 0), **keywords)
    assert_accurate("out", out, torch.cat(parts, 1).transpose(0, 1))
    assert torch.equal(varlen_attn(*arguments, window_size=(-1, 0), **keywords), out)


@_HAS_CACHES
def test_the_backward_operator_takes_the_gradient_of_the_lse(draw):
    q, k, v = draw.normal(3, 1, 9, 2, 64)
    rest = (None, None, 9, 9, 0.0, False)
    out, lse, *state, _ = aten._flash_attention_forward(q, k, v, *rest, False)
    found = aten._flash_attention_backward(
        torch.zeros_like(out), q, k, v, out, lse, *rest, *state, grad_logsumexp=torch.ones_like(lse)
    )
    keys = k.double().transpose(1, 2)
    expected = (q.double().transpose(1, 2) @ keys.mT / 8).softmax(-1) @ keys / 8
    assert_accurate("dq", found[0].transpose(1, 2), expected, gradient=True)


def test_autocast_leaves_the_operators_types_alone(draw):
    x, offsets = draw.normal(9, 2, 64), draw.int32([0, 9])
    with torch.autocast(x.device.type, torch.float16):
        assert varlen_attn(x, x, x, offsets, offsets, 9, 9).dtype == x.dtype


def test_the_backward_pass_repeats_the_dropout(draw):
    q, k, _ = draw.qkv(16, 16, heads=(2, 2), features=16)
    v = torch.eye(16).to(q).repeat(2, 2, 1, 1).requires_grad_()
    weights, other = (aten._scaled_dot_product_flash_attention(q, k, v, 0.5)[0] for _ in range(2))
    assert not torch.equal(weights == 0, other == 0)
    expected = weights.double().mT @ q.double()
    assert_accurate("dv", *torch.autograd.grad(weights, v, q), expected, gradient=True)


def test_the_backward_pass_takes_a_share_of_the_keys(draw):
    """As PyTorch's context parallelism calls it."""
    q, k, v = inputs = draw.qkv(20, 64, heads=(2, 2))
    out, lse, *saved, _ = aten._scaled_dot_product_flash_attention(*inputs)
    shares = [
        aten._scaled_dot_product_flash_attention_backward(
            q, q, *part, out, lse, *saved[:4], 0.0, False, *saved[4:]
        )
        for part in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    ]
    grad_q, grad_k, grad_v = zip(*shares, strict=True)
    assert_follows_formula(
        [out, sum(grad_q), torch.cat(grad_k, 2), torch.cat(grad_v, 2)], inputs, q
    )


@pytest.mark.slow
@pytest.mark.per_device("cuda")
def test_inductor_accepts_the_results(draw):
    attend = functools.partial(scaled_dot_product_attention, is_causal=True)
    inputs = [LAYOUTS["token-major"](x) for x in draw.qkv(70, 70, heads=(2, 2))]
    results, operators = _our_operators(torch.compile(attend, fullgraph=True), *inputs)
    assert operators == ["attentile::attention", "attentile::attention_backward"]
    assert_follows_formula(results, inputs, inputs[0], causal=True)


class _FlashCalls(Recorder):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if "flash" in str(operator):
            self.calls.append((operator, args, kwargs, results))
        return results


@pytest.mark.parametrize("layout", ["contiguous", "token-major", "padded", "expanded"])
def test_results_are_laid_out_as_pytorchs_meta_kernels_say(family, draw, layout):
    def outline(results):
        leaves = pytree.tree_leaves(results)
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in leaves]

    lay_out = LAYOUTS.get(layout, lambda x: x[:, :1].expand_as(x))
    inputs = [lay_out(x) for x in draw.qkv(6, 6, batch=(3,), heads=(2, 2), features=16)]
    offsets, rest = draw.int32([0, 1, 2]), (6, 6, 0.0, False, False)
    functions = [
        lambda *x: aten._scaled_dot_product_flash_attention(*x)[0],
        lambda *x: aten._flash_attention_forward(*x, None, None, *rest)[0],
        lambda *x: aten._flash_attention_forward(*(y[0] for y in x), offsets, offsets, *rest)[0],
    ]
    if family.device == "cpu":
        functions.append(lambda *x: aten._scaled_dot_product_flash_attention_for_cpu(*x)[0])
    with _FlashCalls() as recorder:
        for function in functions:
            tensors = [x.detach().requires_grad_() for x in inputs]
            torch.autograd.grad(function(*tensors).sum(), tensors)
    assert len(recorder.calls) == 2 * len(functions)

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    for operator, args, kwargs, results in recorder.calls:
        args, kwargs = pytree.tree_map_only(torch.Tensor, on_meta, (args, kwargs or {}))
        assert outline(results) == outline(operator(*args, **kwargs)), operator
