"""The compiled operators: who sees them, their errors, and what they leave behind."""

import ast
import functools
import gc
import graphlib
import re
import subprocess
import sys
import weakref
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import attentile
from support.accuracy import assert_accurate
from support.operations import OPERATIONS, WITHOUT_BACKWARD, arguments_of
from support.watchers import Recorder

pytestmark = pytest.mark.per_device

PACKAGE = Path(attentile.__file__).parent
# Attention without options has shorter overloads of its own.
each_overload = pytest.mark.parametrize("options", [{}, {"softcap": 30.0}], ids=["plain", "full"])


@each_overload
@pytest.mark.parametrize("trains", [False, True])
def test_a_mode_sees_the_documented_operators(draw, options, trains):
    q, k, v = draw.qkv(5, 20)
    expected = attentile.attention(q.requires_grad_(trains), k, v, **options)
    with Recorder() as recorder:
        out = attentile.attention(q, k, v, **options)
        gradient = torch.autograd.grad(out, q, expected) if trains else None
    names = ["attentile.attention.default", "attentile.attention_backward.default"]
    assert [name for name, _ in recorder.calls] == names[: 1 + trains]
    assert torch.equal(out, expected)
    if trains:
        assert_accurate("dq", *gradient, *torch.autograd.grad(expected, q, expected), gradient=True)


@each_overload
def test_the_profiler_sees_one_operator_in_each_pass(draw, options):
    q, k, v = draw.qkv(5, 20)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attentile.attention(q.requires_grad_(), k, v, **options).sum().backward()
    names = [event.name for event in profile.events() if event.name.startswith("attentile::")]
    assert names == ["attentile::attention", "attentile::attention_backward"]


@each_overload
@pytest.mark.parametrize("mapped_needs_it", [False, True])
def test_gradients_pass_through_vmap(draw, options, mapped_needs_it):
    q, k, v = draw.qkv(5, 20, dtype=torch.float32)
    leaf = (q if mapped_needs_it else k).requires_grad_()
    outs = [
        attentile.attention(q, k[0], v[0], **options),
        torch.vmap(lambda x: attentile.attention(x, k[0], v[0], **options))(q),
    ]
    direct, mapped = (torch.autograd.grad(out.square().sum(), leaf)[0] for out in outs)
    assert_accurate("gradient", mapped, direct, gradient=True)


@each_overload
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
def test_the_tracer_records_the_operator(draw, options):
    q, k, v = draw.qkv(5, 20)
    traced = torch.jit.trace(
        lambda *inputs: attentile.attention(*inputs, **options), (q.requires_grad_(), k, v)
    )
    assert "attentile::attention" in str(traced.graph)
    assert torch.equal(traced(-q, k, v), attentile.attention(-q, k, v, **options))


@each_overload
def test_a_negated_view_is_resolved(draw, options):
    q, k, v = draw.qkv(5, 20)
    out = attentile.attention(q, k._neg_view(), v, **options)
    assert torch.equal(out, attentile.attention(q, -k, v, **options))


def test_a_negated_view_can_be_written(draw):
    q, k, v = draw.qkv(1, 20)
    expected = attentile.attention_scores(q, k)
    out = torch.zeros_like(expected)
    attentile.attention_scores(q, k, out=out._neg_view())
    assert torch.equal(out, -expected)

    lengths = torch.full((len(q),), 19, dtype=torch.int32, device=draw.device)
    k_cache, v_cache, new = k.clone(), -v, {"k": k[:, :, :1], "v": v[:, :, :1]}
    expected = attentile.attention_with_cache(q, k.clone(), v.clone(), lengths, **new)
    out = attentile.attention_with_cache(q, k_cache, v_cache._neg_view(), lengths, **new)
    assert torch.equal(out, expected)
    assert torch.equal(v_cache[:, :, 19], -v[:, :, 0])


@pytest.mark.parametrize("name", ["cache", "sparse"])
def test_a_hidden_need_for_a_gradient_is_refused(draw, name):
    """A transform's tensors do not say that what they wrap needs one."""
    q, k, v = draw.qkv(1, 20)
    lengths = torch.full((len(q),), 20, dtype=torch.int32, device=draw.device)
    function = {
        "cache": lambda x: attentile.attention_with_cache(x, k, v, lengths),
        "sparse": lambda x: attentile.sparse.BatchedCSR.from_dense(x).values,
    }[name]
    out = torch.func.functionalize(function)(q.requires_grad_())
    with pytest.raises(NotImplementedError, match="is no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("trained", ["q", "k"])
def test_an_exported_append_refuses_a_backward_pass(draw, trained):
    class Step(torch.nn.Module):
        def forward(self, q, k, v, k_cache, v_cache, lengths):
            return attentile.attention_with_cache(q, k_cache, v_cache, lengths, k=k, v=v)

    q, k_cache, v_cache = draw.qkv(1, 20)
    new = {"q": q, "k": k_cache[:, :, :1].clone(), "v": v_cache[:, :, :1].clone()}
    lengths = torch.full((len(q),), 19, dtype=torch.int32, device=draw.device)
    inputs = (*new.values(), k_cache, v_cache, lengths)
    expected = Step()(*inputs)
    exported = torch.export.export(Step(), inputs).module()
    new[trained].requires_grad_()
    out = exported(*inputs)
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="is no backward pass"):
        out.sum().backward()


def test_none_for_a_tensor_prints_nothing(draw, capfd):
    q, _, v = draw.qkv(1, 20)
    with pytest.raises(TypeError, match="k is of type NoneType"):
        attentile.attention(q, None, v)
    assert capfd.readouterr().err == ""


def test_the_shortest_way_keeps_its_errors(draw):
    q, k, v = draw.qkv(1, 20, heads=(4, 4))
    for inputs, kind, words in [
        ((q, k, v[:, :, :5]), ValueError, "key has 20 tokens and value has 5"),
        ((q, k[:, :2], v[:, :2]), ValueError, "unless enable_gqa"),
        ((q, k, None), TypeError, "value is of type NoneType"),
        ((q, k, v.to_sparse()), TypeError, "value is a torch.sparse_coo tensor"),
        ((q, k, v.to(torch.int8)), TypeError, "value has type torch.int8"),
        ((q, k, v.int()), TypeError, "value has type int32"),
        ((q, k, v.to("meta")), ValueError, "value is on meta"),
        ((q, k, v, [True]), TypeError, "attn_mask is of type list"),
    ]:
        with pytest.raises(kind, match=words):
            attentile.scaled_dot_product_attention(*inputs)


@pytest.mark.slow
def test_errors_keep_their_types_in_a_compiled_graph(draw):
    q, k, v = draw.qkv(1, 20)
    compiled = torch.compile(attentile.attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="k has 20 tokens and v has 5"):
        compiled(q, k, v[:, :, :5])
    with pytest.raises(TypeError, match="v has type int32"):
        compiled(q, k, v.int())


@pytest.mark.parametrize("keys", [20, 5], ids=["runs", "fails"])
def test_a_call_keeps_no_tensor_alive(draw, keys):
    q, k, v = draw.qkv(1, 20)
    mask = draw.flags(1, 20)
    storages = [weakref.ref(each.untyped_storage()) for each in (q, k, v, mask)]
    try:
        attentile.attention(q, k, v[:, :, :keys], mask=mask)
    except ValueError:
        assert keys == 5
    del q, k, v, mask
    gc.collect()
    assert [each() for each in storages] == [None] * 4


@pytest.mark.card
def test_running_out_of_memory_is_pytorchs_error(family, draw):
    q = draw.normal(1, 8).expand(1 << 22, 8)
    kind = torch.OutOfMemoryError if family.gpu else RuntimeError
    with pytest.raises(kind, match="CUDA out of memory" if family.gpu else "can't allocate memory"):
        attentile.attention_scores(q.expand(64, -1, -1), q)


def _modules():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), path.read_text()


def test_no_module_imports_itself_through_others():
    sources = dict(_modules())
    imports = {name: set() for name in sources}
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module in sources:
                named = [f"{node.module}.{each.name}" for each in node.names]
                imports[name] |= {each if each in sources else node.module for each in named}
    assert imports["attentile"]
    graphlib.TopologicalSorter(imports).prepare()  # raises for a cycle


def test_few_private_names_of_pytorch_are_used():
    found = set()
    for name, source in _modules():
        if not name.startswith("attentile._bench"):  # its peers have no public names
            found |= set(re.findall(r"(?:torch|forward_ad)(?:\.\w+)*\.(_[a-zA-Z]\w*)", source))
            found |= set(
                re.findall(r'getattr\((?:torch[\w.]*|forward_ad|tensor), "(_\w+)"', source)
            )
    assert found - {"_C"} == {"_current_level", "_set_storage_access_error_msg", "_version"}


@pytest.mark.slow
def test_it_works_without_them():
    program = (
        "import torch; del torch._C._set_storage_access_error_msg\n"
        "import attentile._native.operation as operation; operation.forward_ad = object()\n"
        "import attentile; q = torch.ones(2, 4)\n"
        "assert torch.equal(attentile.attention(q, q, q), q)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_library_and_the_fake_kernels_agree_on_layouts(draw, operation):
    def outline(results):
        tensors = [x for x in pytree.tree_leaves(results) if x is not None]
        return [(x.shape, x.stride(), x.dtype) for x in tensors]

    # The first and the last axis change places in memory.
    tensors = {
        name: x.transpose(0, -1).contiguous().transpose(0, -1).requires_grad_()
        for name, x in arguments_of(operation, draw).items()
    }
    with Recorder() as recorder:
        out = OPERATIONS[operation][0](**tensors)
        if out.is_floating_point() and operation not in WITHOUT_BACKWARD:
            out.sum().backward()
    assert recorder.calls or operation == "csr-to"
    for name, arguments in recorder.calls:
        if re.search("_count|_sparse|sparse_scores", name):  # their sizes depend on the data
            continue
        operator = attrgetter(name)(torch.ops)
        with torch.no_grad():
            real = operator(*arguments)
            with FakeTensorMode() as mode:
                fake = operator(*pytree.tree_map_only(torch.Tensor, mode.from_tensor, arguments))
        assert outline(fake) == outline(real), name


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"causal": False}], ids=str)
def test_the_short_overload_over_a_cache_does_what_the_full_one_does(draw, options):
    q, k, v = draw.qkv(2, 2)
    caches = draw.normal(2, *k.shape[:2], 9, k.shape[-1])
    copies = [caches.clone(), caches.clone()]
    step = functools.partial(attentile.attention_with_cache, k=k, v=v, **options)
    lengths = draw.int32([3, 7])
    short = step(q, *copies[0], lengths)
    assert copies[0]._version > 0
    full, _ = step(q, *copies[1], lengths, return_lse=True)
    assert torch.equal(short, full)
    assert torch.equal(*copies)
    assert not torch.equal(copies[0], caches)
