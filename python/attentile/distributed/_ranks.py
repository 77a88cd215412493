"""A process group, and the check that all its ranks are making the same call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from attentile._errors import CALL_ERRORS, ArgumentError

Prepared = TypeVar("Prepared")

_DESCRIPTION_BYTES = 1024
_REFUSED = "refused: "


class Ranks(NamedTuple):
    group: Any
    own: int
    size: int

    @staticmethod
    def of(operation: str, group: Any) -> "Ranks":
        if not dist.is_available() or not dist.is_initialized():
            raise ArgumentError(
                f"{operation}: there is no process group; "
                "call torch.distributed.init_process_group first"
            )
        own = dist.get_rank(group)
        if own < 0:
            raise ArgumentError(f"{operation}: this process is not a member of the group")
        return Ranks(group, own, dist.get_world_size(group))

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(gathered), tensor.contiguous(), self.group)
        return gathered


def agree(
    operation: str,
    ranks: Ranks,
    arguments: Mapping[str, object],
    prepare: Callable[[], Prepared],
    compare: bool,
) -> Prepared:
    """Returns what `prepare` does, or raises on every rank, so that none waits for another.

    `prepare` checks this rank's arguments, and must not communicate.
    """
    if not compare or ranks.size == 1:
        return prepare()
    try:
        prepared = prepare()
    except CALL_ERRORS as error:
        _exchange(ranks, f"{_REFUSED}{error}", arguments["q"])
        raise
    lines = [f"the call is {operation}"]
    lines += [f"{name} is {_describe(value)}" for name, value in arguments.items()]
    descriptions = _exchange(ranks, "\n".join(lines), arguments["q"])
    for rank, description in enumerate(descriptions):
        if description.startswith(_REFUSED):
            raise ArgumentError(f"{operation}: rank {rank} {description}")
    first = descriptions[0].splitlines()
    for rank, description in enumerate(descriptions):
        for expected, found in zip(first, description.splitlines(), strict=False):
            if found != expected:
                raise ArgumentError(
                    f"{operation}: on rank 0 {expected}, and on rank {rank} {found}; "
                    "the ranks must agree"
                )
    return prepared


def _describe(value: object) -> str:
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_describe, value))})"
    if not isinstance(value, Tensor):
        return repr(value)
    # A rank that needed no gradient would stay out of the others' backward pass.
    needs = " and needs a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{dtype} {list(value.shape)} on {value.device.type}{needs}"


def _exchange(ranks: Ranks, text: str, q: object) -> list[str]:
    padded = bytearray(text.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES))
    message = torch.frombuffer(padded, dtype=torch.uint8)
    # Through the host if the group can, so that nothing waits for a GPU.
    if "cpu:" not in dist.get_backend_config(ranks.group):
        # The current device may be GPU 0 on every rank. Only a bad q leaves no better choice.
        message = message.to(q.device if isinstance(q, Tensor) and not q.is_cpu else "cuda")
    return [bytes(row).decode(errors="replace").rstrip() for row in ranks.gather(message).tolist()]
