"""Runs one attention call, forward and backward, and holds all of its results to the oracle."""

import functools
import math

import torch

import attentile
from support.accuracy import Conditioning, assert_accurate, norm, rms
from support.oracle import formula
from support.poison import poisoned_allocations
from support.tensors import Source

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "alibi_slopes")
DROPOUT_SEED = 1234


def check(
    family,
    q,
    k,
    v,
    *,
    function=attentile.attention,
    wanted=DIFFERENTIABLE,
    through=("out", "lse", "weights"),
    gradient_layout=None,
    large_logits=False,
    allocates=True,
    **options,
):
    """Expects the right values, or a clear refusal by the family's kernels.

    Args:
        function: stands in for attention, and takes the same arguments.
        wanted: the inputs that need a gradient.
        through: the results that the loss depends on.
        gradient_layout: lays out the gradients of the results.
        allocates: False if `function` only replays a graph, whose results cannot be poisoned.

    Returns:
        The results by name, with "dq" and so on; None if the call was refused.
    """
    arguments = {"q": q, "k": k, "v": v, **options}
    wanted = [name for name in wanted if arguments.get(name) is not None]
    names = ["out", *(name for name in ("lse", "weights") if options.get(f"return_{name}"))]
    through = [name for name in names if name in through]
    given = {}

    def evaluate(compute, dtype=None):
        inputs = dict(arguments)
        for name in DIFFERENTIABLE:
            if inputs.get(name) is not None:
                tensor = inputs[name].detach()
                inputs[name] = tensor.to(dtype or tensor.dtype).requires_grad_(name in wanted)
        results = compute(**inputs)
        if wanted:
            if not given:
                source = Source(q.device, q.dtype, seed=1)
                lay_out = gradient_layout or (lambda tensor: tensor)
                given.update({name: lay_out(source.like(results[name])) for name in through})
            live = [name for name in given if results[name].requires_grad]
            gradients = torch.autograd.grad(
                [results[name] for name in live],
                [inputs[name] for name in wanted],
                [given[name].to(results[name].dtype) for name in live],
                materialize_grads=dtype is not None,
            )
            results |= {f"d{name}": each for name, each in zip(wanted, gradients, strict=True)}
        return results

    def fused(q, k, v, **options):
        torch.manual_seed(DROPOUT_SEED)
        results = function(q, k, v, **options)
        return dict(zip(names, results if len(names) > 1 else [results], strict=True))

    def run():
        try:
            with poisoned_allocations(expected=allocates):
                return evaluate(fused)
        except NotImplementedError as error:
            if family.declined(error):
                return None
            raise

    actual = run()
    if actual is None and "weights" in given:
        # The forward pass ran, so the family may lack only the gradient through the weights.
        through = [name for name in through if name != "weights"] or ["out"]
        given.clear()
        actual = run()
    if actual is None:
        return None
    plain = functools.partial(formula, dropout_gains=dropout_gains(q, k, v, options))
    expected = evaluate(plain, torch.float64)
    unfused = functools.cache(lambda: evaluate(plain, q.dtype))

    def conditioning(name):
        size = _input_sizes(arguments, expected, given)[name]
        # Averaging over many keys shrinks a result without any cancellation.
        averaging = norm(expected["weights"]) / math.sqrt(max(expected["lse"].numel(), 1))
        usual_size = size if name == "lse" else size * averaging
        return Conditioning(large_logits, size, usual_size, unfused()[name])

    for name, result in actual.items():
        gradient = name.startswith("d")
        wide = torch.promote_types(q.dtype, torch.float32)
        dtype = arguments[name[1:]].dtype if gradient else wide if name == "lse" else q.dtype
        assert (result.dtype, result.device) == (dtype, q.device), name
        assert_accurate(
            name,
            result,
            expected[name],
            max(q.dtype, dtype, key=lambda each: torch.finfo(each).eps),
            gradient=gradient,
            conditioning=functools.partial(conditioning, name),
        )
    unseen = expected["lse"] == -math.inf
    assert not actual["out"][unseen].any(), "a row that sees no key must be exactly zero"
    return actual


def dropout_gains(q, k, v, options):
    """Which weights the seed drops, found from a call in which every weight is otherwise equal."""
    chance = options.get("dropout_p")
    if not chance:
        return None
    torch.manual_seed(DROPOUT_SEED)
    zeros = (torch.zeros_like(each) for each in (q, k, v))
    _, weights = attentile.attention(*zeros, dropout_p=chance, return_weights=True)
    return (weights != 0).double() * (1 / (1 - chance) if chance < 1 else 0)


def _input_sizes(arguments, expected, given):
    """The inputs' size in each result's units: its norm if every row had one term of that size."""
    q, k, v = (arguments[name] for name in "qkv")
    features, value_features = q.shape[-1], v.shape[-1]
    scale = arguments.get("scale")
    scale = 1 / math.sqrt(max(features, 1)) if scale is None else abs(scale)
    rows = math.sqrt(expected["lse"].numel())
    of = {name: rms(given[name]) if name in given else 0 for name in ("out", "lse", "weights")}
    per_logit = math.hypot(math.sqrt(value_features) * of["out"] * rms(v), of["lse"], of["weights"])
    per_row = {
        "out": rms(v) * math.sqrt(value_features),
        "lse": max(1, scale * rms(q) * rms(k) * math.sqrt(features)),
        "weights": 1,
        "dq": per_logit * scale * rms(k) * math.sqrt(features),
        "dk": per_logit * scale * rms(q) * math.sqrt(features),
        "dv": of["out"] * math.sqrt(value_features),
        "dbias": per_logit,
        "dsinks": per_logit,
        "dalibi_slopes": per_logit * _usual_distance(arguments, expected["weights"]),
    }
    return {name: rows * size for name, size in per_row.items()}


def results_and_gradients(function, arguments, given, wide=False):
    """By name, for attention or the formula. `given` has the gradients of some results."""
    leaves = {
        name: (each.double() if wide else each).detach().requires_grad_()
        for name, each in arguments.items()
        if name in DIFFERENTIABLE and each is not None
    }
    torch.manual_seed(DROPOUT_SEED)
    results = function(**arguments | leaves)
    if not isinstance(results, dict):
        names = ["out", *(name for name in ("lse", "weights") if arguments.get(f"return_{name}"))]
        results = dict(zip(names, results if len(names) > 1 else [results], strict=True))
    gradients = torch.autograd.grad(
        [results[name] for name in given],
        list(leaves.values()),
        [each.to(results[name].dtype) for name, each in given.items()],
    )
    named = {f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: each.detach() for name, each in results.items()} | named


def _usual_distance(arguments, weights):
    """From a query to a key, each counted as the square of its weight is."""
    queries, keys = weights.shape[-2:]
    offset = arguments.get("query_offset")
    offset = torch.as_tensor(keys - queries if offset is None else offset, device=weights.device)
    index = functools.partial(torch.arange, device=weights.device)
    distances = offset[..., None, None, None] + index(queries)[:, None] - index(keys)
    return norm(weights * distances) / (norm(weights) or 1)


def with_gradients(function, inputs, grad_out):
    """The result, then the gradient of each input."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad_out)]


def assert_follows_formula(results, inputs, grad_out, **options):
    """Holds what `with_gradients` gave, on normal inputs, to the oracle."""
    wide = [each.double() for each in inputs]
    expected = with_gradients(lambda *qkv: formula(*qkv, **options)["out"], wide, grad_out.double())
    for name, result, truth in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        assert_accurate(name, result, truth, gradient=name != "out")


def assert_same_bits(actual, expected):
    for index, (left, right) in enumerate(zip(actual, expected, strict=True)):
        assert torch.equal(left, right), f"result {index} differs"
