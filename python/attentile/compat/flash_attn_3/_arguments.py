"""The arguments that FlashAttention-3 has and flash-attn 2 lacks."""

import warnings
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_tensors, integer
from attentile._errors import ArgumentError
from attentile.compat._flash.arguments import is_batch_invariant
from attentile.compat._flash.sequences import Sequences

FP8 = torch.float8_e4m3fn


def widened(x: Any, dtype: torch.dtype = torch.bfloat16) -> Any:
    """bfloat16 holds every FP8 number, and is the type of FlashAttention-3's result for them."""
    return x.to(dtype) if x is not None and x.dtype == FP8 else x


def read_tuning(function: str, num_splits: int, sm_margin: int) -> dict[str, Any]:
    if integer(function, "sm_margin", sm_margin) and not torch.compiler.is_compiling():
        message = f"{function}: sm_margin has no effect, as attentile may use the whole card"
        warnings.warn(message, stacklevel=3)
    return {"batch_invariant": is_batch_invariant(function, num_splits)}


def read_chunk(function: str, attention_chunk: int) -> int:
    if (chunk := integer(function, "attention_chunk", attention_chunk)) < 0:
        raise ArgumentError(f"{function}: attention_chunk is {chunk}; expected 0 or more")
    return chunk


def chunk_bounds(position: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """The first key and the end of the chunk that each position lies in."""
    first = position - position % chunk
    return first, first + chunk


def check_qv(function: str, qv: Tensor | None, q: Tensor, v: Tensor) -> None:
    check_tensors(function, ["qv"], [qv], required=0)
    if qv is not None and list(qv.shape) != (expected := [*q.shape[:-1], v.shape[-1]]):
        raise ArgumentError(f"{function}: qv has shape {list(qv.shape)}; expected {expected}")


class Descales:
    """What the stored numbers of q, k and v are multiplied by, each `[B, Hkv]` or None.

    Attention is linear in the keys before the softmax and in the values after it, so the factors
    go to the queries and the result, and the keys and values stay as they are.
    """

    def __init__(self, function: str, batch: int, heads: int, *given: Tensor | None) -> None:
        names = [f"{each}_descale" for each in "qkv"]
        check_tensors(function, names, given, required=0)
        for name, each in zip(names, given, strict=True):
            if each is not None and each.shape != (batch, heads):
                raise ArgumentError(
                    f"{function}: {name} has shape {list(each.shape)}; expected [{batch}, {heads}]"
                )
        self.q, self.k, self.v = given

    def any(self) -> bool:
        return not (self.q is self.k is self.v is None)

    def take_for_cache(self) -> dict[str, Any]:
        """If the whole batch has the same ones, they become the options that the kernel applies."""
        given = (self.q, self.k, self.v)
        if any(x is not None and (not len(x) or (len(x) > 1 and x.stride(0))) for x in given):
            return {}
        q, k, v = (None if each is None else each[0].float() for each in given)
        self.q = self.k = self.v = None
        return {"k_scale": _product(q, k), "v_scale": v}

    def queries(self, q: Tensor, qv: Tensor | None, sequences: Sequences | None = None) -> Tensor:
        """With `qv` before them, which is to meet the values."""
        q = _times(q, _product(self.q, self.k), sequences)
        if qv is None:
            return q
        return torch.cat([_times(qv, _product(self.q, self.v), sequences), q], dim=-1)

    def result(self, out: Tensor, sequences: Sequences | None = None) -> Tensor:
        return _times(out, self.v, sequences)


def _product(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a * b


def _times(x: Tensor, factors: Tensor | None, sequences: Sequences | None) -> Tensor:
    if factors is None:
        return x
    factors = factors[:, None] if sequences is None else sequences.spread(factors)
    groups = torch.unflatten(x, -2, (factors.shape[-1], -1)) * factors[..., None, None]
    return groups.flatten(-3, -2).to(x.dtype)
