"""What an operation tells the benchmark."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attentile._bench.timing import Clock, Setting, Timed

# The backward pass is timed alone. Training is the forward pass together with it.
FORWARD, BACKWARD, TRAINING = PASSES = ("forward", "backward", "training")
OURS = "attentile"

# Takes a contender's results, and gives samples of them, each with its value in float64.
Reference = Callable[[Sequence[Any]], Iterable[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class Contender:
    """One way to compute a case.

    Attributes:
        function: takes the case's inputs and returns its differentiable result.
        setting: is entered around the calls, so that choosing a back end is not timed.
        mode: it is another mode of attentile, and must meet the accuracy rule as the default does.
        computes: False for a yardstick, such as reading the inputs, which has no result to check.
    """

    name: str
    function: Callable[..., Any]
    setting: Setting = contextlib.nullcontext
    mode: bool = False
    computes: bool = True


@dataclass(frozen=True)
class Case(ABC):
    """One row of a suite."""

    dtype: torch.dtype
    clock: ClassVar[Clock | None] = None  # by default, that of the device
    effort: ClassVar[float] = 1  # multiplies the clock's turns
    weighed: ClassVar[bool] = False  # the peak memory is reported too
    fills_result: ClassVar[bool] = True  # so that every element must be finite

    @property
    def type_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def passes(self) -> Sequence[str]:
        return (FORWARD,)

    @property
    def groups(self) -> Sequence[str]:
        """The sets of rows, each with a geometric mean, to which this one belongs."""
        return ("all",)

    @property
    def noise(self) -> float:
        """The relative distance from the reference that a random result is expected to have."""
        return 0

    @property
    def leniency(self) -> float:
        """How many times the usual bounds on the error this operation's are."""
        return 1

    @property
    @abstractmethod
    def label(self) -> str: ...

    @property
    @abstractmethod
    def operations(self) -> float:
        """Those of the forward pass, or of training."""

    @abstractmethod
    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        """Random inputs. The differentiable require grad."""

    def gradient(self, inputs: Sequence[Tensor]) -> Tensor:
        """A random gradient of the result, which by default is like the first input."""
        return torch.randn_like(inputs[0])

    @abstractmethod
    def contenders(self, pass_name: str) -> Iterable[Contender]:
        """Ours first."""

    @abstractmethod
    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """For the result or, if given its gradient, for the gradients of the inputs."""

    def normal(self, device: torch.device, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=device)

    def prepare(
        self, contender: Contender, pass_name: str, inputs: Sequence[Tensor], grad_out: Any
    ) -> Timed:
        """The call that is checked and then timed. It returns a sequence of results."""
        function, setting, grad = contender.function, contender.setting, torch.autograd.grad
        if pass_name == FORWARD or grad_out is None or not contender.computes:
            constants = [each.detach() for each in inputs]
            return Timed(lambda: [function(*constants)], setting)
        leaves = [each for each in inputs if each.requires_grad]
        if pass_name == TRAINING:
            return Timed(lambda: grad(function(*inputs), leaves, grad_out), setting)
        with setting():
            out = function(*inputs)
        return Timed(lambda: grad(out, leaves, grad_out, retain_graph=True), setting)


@dataclass(frozen=True)
class HeadsCase(Case):
    """An operation on `[batch, heads, length, features]`."""

    batch: int
    heads: int
    length: int
    features: int
    name: ClassVar[str]

    @property
    def label(self) -> str:
        sizes = f"B{self.batch} H{self.heads} L{self.length} D{self.features}"
        return f"{self.name} {self.type_name} {sizes}"

    @property
    def groups(self) -> Sequence[str]:
        return (f"{self.name} in {self.type_name}",)


def words(*parts: object) -> str:
    """A label made of those parts that are true."""
    return " ".join(str(part) for part in parts if part)
