"""What no operation may do: drop a gradient, read freed memory, or depend on an earlier call."""

import contextlib
import decimal
import re

import pytest
import torch
from torch.autograd import forward_ad

import attentile
from support.operations import OPERATIONS, WITH_FLOATING_RESULTS, WITHOUT_BACKWARD, arguments_of
from support.tensors import Source

pytestmark = pytest.mark.per_device

each_operation = pytest.mark.parametrize("operation", OPERATIONS)
# The second is PyTorch's refusal to make a view.
_NO_STORAGE = "storage has not been freed or shrunk|out of bounds for storage"


@pytest.mark.parametrize("operation", WITH_FLOATING_RESULTS)
def test_each_tensor_alone_gets_its_gradient_or_a_refusal(draw, operation):
    function, tensors = OPERATIONS[operation][0], arguments_of(operation, draw)
    given = draw.like(function(**tensors))
    for name, tensor in tensors.items():
        leaf = tensor.detach().requires_grad_()
        result = function(**tensors | {name: leaf})
        if operation in WITHOUT_BACKWARD:
            with pytest.raises(NotImplementedError, match="no backward pass"):
                result.backward(given)
        else:
            assert torch.autograd.grad(result, leaf, given)[0].any(), name


def test_a_number_that_needs_a_derivative_is_refused(draw):
    inputs, scale = draw.qkv(2, 5), torch.tensor(0.5)
    with pytest.raises(TypeError, match="scale is of type Tensor"):
        attentile.attention(*inputs, scale=scale.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        attentile.attention(*inputs, scale=forward_ad.make_dual(scale, scale))


@contextlib.contextmanager
def _shrunk(tensor, how):
    storage = tensor.untyped_storage()
    kept = storage.clone()
    storage.resize_(0 if how == "freed" else kept.nbytes() - 1)
    try:
        yield
    finally:
        storage.resize_(kept.nbytes()).copy_(kept)


_ROUTES = {
    "direct": lambda device: contextlib.nullcontext(),
    "autocast": lambda device: torch.autocast(device, torch.float16),
    "operator": lambda device: torch.autograd.profiler.profile(),
}


@each_operation
@pytest.mark.parametrize(
    ("how", "route"), [("short", "direct"), *(("freed", route) for route in _ROUTES)]
)
def test_an_input_without_its_storage_is_refused(family, operation, how, route):
    draw = Source(family.device, torch.float32)  # which autocast must read to cast it
    function, tensors = OPERATIONS[operation][0], arguments_of(operation, draw)
    with _ROUTES[route](family.device):
        for name, tensor in tensors.items():
            # Each of the first three calls in a row takes a shorter way than the one before.
            for _ in range(3):
                with _shrunk(tensor, how), pytest.raises(RuntimeError, match=_NO_STORAGE):
                    function(**tensors)
                assert function(**tensors).isfinite().all(), name


def test_the_error_names_the_tensor_without_storage(draw):
    q, k, v = draw.qkv(2, 5)
    mask = draw.flags(3, 5)[1:]
    attentile.attention(q, k, v, mask=mask)
    with (
        _shrunk(mask, "short"),
        pytest.raises(ValueError, match="mask spans 10 bytes and its storage holds 9"),
    ):
        attentile.attention(q, k, v, mask=mask)


@pytest.mark.parametrize(
    "operation",
    [
        each
        for each in WITH_FLOATING_RESULTS
        if each not in WITHOUT_BACKWARD and not each.endswith("-to")
    ],
)
def test_storage_freed_before_the_backward_pass_is_never_read(draw, operation):
    function, tensors = OPERATIONS[operation][0], arguments_of(operation, draw)
    inputs = [each.requires_grad_() for each in tensors.values()]
    result = function(**tensors)
    given = draw.normal(2, *result.shape, dtype=result.dtype)[1]

    def gradients():
        return torch.autograd.grad(result, inputs, given, retain_graph=True)

    # That module's result is a view, whose gradient PyTorch reads first.
    for tensor in [*inputs, result] + [given] * (operation != "recurrent"):
        expected, found = gradients(), None
        with _shrunk(tensor, "freed"):
            try:
                found = gradients()
            except RuntimeError as error:
                found = error
        if isinstance(found, RuntimeError):
            assert re.search(_NO_STORAGE, str(found))
        else:  # this pass does not need the tensor
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"window": (8, 0)}, {"window": (8.0, 0.0)}),
        ({"query_offset": 1}, {"query_offset": 1.0}),
        ({"query_offset": True}, {"query_offset": 1.0}),
        ({"scale": 0.5}, {"scale": decimal.Decimal("0.5")}),
        ({"softcap": 2}, {"softcap": 2 + 0j}),
    ],
    ids=str,
)
@pytest.mark.parametrize("operation", ["attention", "cache"])
def test_an_option_that_only_equals_an_earlier_one_is_refused(draw, operation, good, bad):
    function, tensors = OPERATIONS[operation][0], arguments_of(operation, draw)
    for _ in range(3):
        function(**tensors, **good)
        with pytest.raises(TypeError, match=next(iter(bad))):
            function(**tensors, **bad)


def test_an_axis_that_only_equals_an_earlier_one_is_refused(draw):
    x, y = draw.normal(2, 3, 4, 4, dtype=torch.float32)
    for _ in range(3):
        attentile.batched_matmul(x, y, contracting_dims=(-1, -2))
        with pytest.raises(TypeError, match="contracting_dims is of type float"):
            attentile.batched_matmul(x, y, contracting_dims=(-1.0, -2))


@pytest.mark.parametrize("route", ["direct", "operator"])
@pytest.mark.parametrize("into", [False, True])
def test_the_sign_of_a_zero_fill_is_kept(family, draw, route, into):
    q, k = draw.normal(2, 4, 16)
    with _ROUTES[route](family.device):
        for fill in (0.0, 0.0, 0.0, -0.0, -0.0, -0.0, 0.0):
            out = q.new_empty(4, 4) if into else None
            scores = attentile.attention_scores(q, k, causal=True, fill=fill, out=out)
            assert str(scores[0, 3].item()) == str(fill)


def test_the_sign_of_a_zero_scale_does_not_depend_on_an_earlier_call(draw):
    def signs(tokens, scales):
        ones = draw.normal(tokens, 16).fill_(1)
        return {
            each: attentile.attention_scores(ones, ones, scale=float(each))[0, 0].signbit().item()
            for each in scales
        }

    assert signs(11, ["0", "-0"]) == signs(13, ["-0", "0"])
