"""The arguments that all of fla's functions share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_axes, check_tensors, real
from attentile._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from attentile._layout import wide_type


class Call:
    """Checks them under fla's names, and holds them in attentile's layout.

    `keywords` are those that the function's signature does not name.
    """

    def __init__(
        self,
        function: str,
        inputs: tuple[Tensor, Tensor, Tensor],
        scale: float | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
        state_v_first: bool = False,
        keywords: dict[str, Any] | None = None,
    ) -> None:
        q, k, v = inputs
        check_axes(function, ("batch", "tokens", "heads", "features"), q=q, k=k, v=v)
        keywords = dict(keywords or {})
        keywords.pop("chunk_size", None)  # it tunes fla's kernels, and changes no result
        self.function, self.output_final_state = function, bool(output_final_state)
        self.state_v_first = keywords.pop("transpose_state_layout", False) or state_v_first
        self.refuse(head_first=keywords.pop("head_first", None))
        for name in keywords:
            raise ArgumentTypeError(f"{function}: there is no argument {name}")

        self.q, self.k, self.v = (each.transpose(1, 2) for each in inputs)
        self.wide, self.cu_seqlens, self.sequences = wide_type(q.dtype), cu_seqlens, len(q)
        if cu_seqlens is not None:
            check_axes(function, ["sequences + 1"], cu_seqlens=cu_seqlens)
            if len(q) != 1:
                raise ArgumentError(
                    f"{function}: q has shape {list(q.shape)}; with cu_seqlens its batch is 1"
                )
            self.sequences = len(cu_seqlens) - 1
        self.scale = (
            max(k.shape[-1], 1) ** -0.5 if scale is None else real(function, "scale", scale)
        )

    def refuse(self, **arguments: object) -> None:
        for name, value in arguments.items():
            if value is not None and value is not False:
                raise UnsupportedError(f"{self.function}: {name} is not supported")

    def check_shape(self, name: str, tensor: Any, shape: Sequence[int]) -> None:
        check_tensors(self.function, [name], [tensor], required=1)
        if list(tensor.shape) != list(shape):
            raise ArgumentError(
                f"{self.function}: {name} has shape {list(tensor.shape)}; expected {list(shape)}"
            )

    def gate(self, name: str, gate: Tensor | None, per_feature: bool = False) -> Any:
        """A number for each token and value head, or for each of its key's features too."""
        if gate is None:
            return None
        batch, heads, tokens = self.v.shape[:3]
        self.check_shape(name, gate, (batch, tokens, heads, self.k.shape[-1])[: 3 + per_feature])
        return (gate if gate.dtype == self.q.dtype else gate.to(self.wide)).transpose(1, 2)

    def initial(self, state: Any) -> Any:
        if state is None:
            return None
        features = (self.k.shape[-1], self.v.shape[-1])[:: -1 if self.state_v_first else 1]
        self.check_shape("initial_state", state, (self.sequences, self.v.shape[1], *features))
        return (state.mT if self.state_v_first else state).to(self.wide)

    def final(self, state: Tensor) -> Tensor:
        return state.mT.contiguous() if self.state_v_first else state

    def result(self, out: Tensor, buffer: Tensor | None = None) -> Tensor:
        out = out.transpose(1, 2)
        if buffer is None:
            return out.contiguous()
        self.check_shape("out", buffer, out.shape)
        if torch.is_grad_enabled() and out.requires_grad:
            raise ArgumentError(f"{self.function}: out is given, so no input may need a gradient")
        return buffer.copy_(out)
