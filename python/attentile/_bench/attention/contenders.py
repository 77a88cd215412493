"""attentile and its peers, each as a function of a case's inputs."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attentile import attention
from attentile._bench.calls import BACKENDS, built_once, imported, with_tokens_first
from attentile._bench.case import BACKWARD, OURS, Contender

if TYPE_CHECKING:
    from attentile._bench.attention.case import AttentionCase, Mask

_PACKAGES = {"flash-attn-2": "flash_attn", "flash-attn-3": "flash_attn_interface"}

DENSE_GPU_PEERS = ("deterministic", *BACKENDS, *_PACKAGES)


def of(case: "AttentionCase", pass_name: str) -> Iterator[Contender]:
    """Ours, then those of the case's peers that are installed and have this pass."""
    forced = functools.partial(forced_kernel, case.kernel)
    pytorch = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        is_causal=case.causal,
        enable_gqa=case.heads != case.key_heads,
    )
    yield Contender(OURS, _ours(case, deterministic=False), forced)
    for name in case.peers:
        if name == "deterministic":
            if pass_name == BACKWARD:
                yield Contender(name, _ours(case, deterministic=True), forced, mode=True)
        elif name == "pytorch":
            yield Contender(name, pytorch)
        elif name in BACKENDS:
            yield Contender(name, pytorch, BACKENDS[name])
        elif name == "flex" and case.mask:
            yield Contender(name, built_once(functools.partial(_flex, case, case.mask)))
        elif peer := imported(_PACKAGES[name], "flash_attn_func"):
            yield Contender(name, with_tokens_first(peer, causal=case.causal))


def _ours(case: "AttentionCase", deterministic: bool) -> Callable[..., Tensor]:
    attend = functools.partial(attention, causal=case.causal, deterministic=deterministic)
    if case.mask:
        return lambda q, k, v, mask: attend(q, k, v, mask=mask)
    if case.bias:
        return lambda q, k, v, bias: attend(q, k, v, bias=bias)
    return attend


@contextlib.contextmanager
def forced_kernel(family: str | None) -> Iterator[None]:
    name = "ATTENTILE_KERNEL"
    before = os.environ.get(name)
    if family:
        os.environ[name] = family
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def _flex(case: "AttentionCase", mask: "Mask", q: Tensor, *_: Tensor) -> Callable[..., Any]:
    """Compiled, with its block mask built beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # or the cases together would pass the limit on recompiling
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    blocks = create_block_mask(mask.keeps, case.batch, None, case.queries, case.keys, q.device)
    grouped = case.heads != case.key_heads
    return lambda q, k, v, _: compiled(q, k, v, block_mask=blocks, enable_gqa=grouped)
