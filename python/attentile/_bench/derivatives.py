"""The benchmark's cases of attention's tangents and second derivatives."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attentile import attention
from attentile._bench.case import OURS, Contender, HeadsCase, Reference, words

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class JvpCase(HeadsCase):
    """The forward pass with its tangent. The inputs are q, k and v, and then their tangents."""

    causal: bool = False
    name: ClassVar[str] = "jvp"
    weighed: ClassVar[bool] = True
    products: ClassVar[int] = 6  # that the formula needs
    inputs: ClassVar[int] = 6

    @property
    def label(self) -> str:
        return words(super().label, self.causal and "causal")

    @property
    def leniency(self) -> float:
        return 2  # as for a gradient

    @property
    def operations(self) -> float:
        scores = self.batch * self.heads * self.length**2 / (2 if self.causal else 1)
        return 2 * self.products * scores * self.features

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        shape = self.batch, self.heads, self.length, self.features
        return [self.normal(device, *shape) for _ in range(self.inputs)]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        """PyTorch's fused back ends have neither derivative."""
        ours = functools.partial(attention, causal=self.causal)
        yield Contender(OURS, functools.partial(self.derivative, ours))
        unfused = functools.partial(sdpa_kernel, SDPBackend.MATH)
        yield Contender("unfused", functools.partial(self.derivative, self._pytorch), unfused)

    def derivative(self, attend: Attend, *inputs: Tensor) -> Any:
        return torch.func.jvp(attend, inputs[:3], inputs[3:])[1]

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        with sdpa_kernel(SDPBackend.MATH):
            expected = self.derivative(self._pytorch, *(x[-1:, -1:].double() for x in inputs))
        return lambda results: [(results[0][-1:, -1:], expected)]

    def _pytorch(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)


@dataclass(frozen=True)
class SecondCase(JvpCase):
    """The forward pass, the backward pass and the backward pass of that, as a gradient penalty
    takes them. The last input is the gradient of the result. The part for k is checked."""

    name: ClassVar[str] = "second derivative"
    products: ClassVar[int] = 14
    inputs: ClassVar[int] = 7

    def derivative(self, attend: Attend, *inputs: Tensor) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        with torch.enable_grad():
            gradients = torch.autograd.grad(attend(*leaves), leaves, inputs[6], create_graph=True)
        return torch.autograd.grad(gradients, leaves, inputs[3:6])[1]
