"""What an operation declares of its derivatives. `passes.py` composes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attentile._native.operator import Options, Tensors


class Term(NamedTuple):
    """One term of the product rule: the same operation, with tangents in place of some tensors."""

    replaced: Mapping[int, Tensor | None]
    options: Options
    results: Sequence[int] = (0,)  # those whose tangents it adds to


Terms = Callable[[Tensors, Options, Tensors], Sequence[Term]]


class Derivative(NamedTuple):
    """Below, `needed` says which tensor arguments need a gradient, `given` has the gradient of each
    result that a caller sees, and `moved` has the tangent of each tensor argument. An entry that is
    None counts as zeros, but not all are None. Lists of gradients may stop after the last one.

    The functions after `save` see plain or fake tensors, and nothing differentiates them.

    Attributes:
        save: from the tensors, the options and the results, picks what the others get as `saved`.
            It must not look at the tensors.
        gradients: `(saved, options, needed, given)` gives the arguments' gradients.
        tangents: `(saved, options, moved)` gives the tangents of the visible results.
        second: `(saved, options, needed, given, moved)` gives the arguments' gradients of the sum
            of `given` times those tangents; and the tangents too, or None. No gradient flows
            through a saved result, so it must account for them.
        terms: `(tensors, options, moved)` takes the place of both for an operation that is linear
            in each operand, which then has derivatives of every order.
    """

    save: Callable[[Any, Any, Any], Tensors]
    gradients: Callable[[Any, Any, Sequence[bool], Any], Sequence[Any]]
    tangents: Callable[[Any, Any, Any], Sequence[Any]] | None = None
    second: Callable[[Any, Any, Sequence[bool], Any, Any], tuple[Any, Any]] | None = None
    terms: Terms | None = None


def product_rule(_: Tensors, options: Options, moved: Tensors) -> list[Term]:
    """The `terms` of an operation whose first result is linear in each floating-point tensor."""
    return [Term({place: x}, options) for place, x in enumerate(moved) if x is not None]


def no_curvature(*_: Any) -> tuple[Any, Any]:
    """The `second` of an operation that only picks elements."""
    return (), None
