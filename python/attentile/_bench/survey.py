"""Random calls of softmax attention, which find the slow paths that no list of cases would."""

import dataclasses
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

from attentile._bench.attention import AttentionCase, Mask
from attentile._bench.case import Case
from attentile._bench.timing import BRIEF_CLOCK
from attentile._bench.varlen import VarlenCase

CALLS = 120  # about 100 of them take the peers long enough to count
SHORTEST, LONGEST = 8, 16384
_MODELS_FEATURES = (16, 32, 40, 48, 64, 64, 64, 72, 80, 96, 112, 128, 128, 128, 160, 192, 256, 512)

# The batch is sized so that the forward pass should take between these times, in seconds. The
# estimate uses round rates of a Hopper card, and knows nothing of any library's kernels.
_QUICKEST, _SLOWEST = 20e-6, 1e-3
_OPERATIONS_A_SECOND = {bfloat16: 400e12, float16: 400e12, float32: 40e12}
_BYTES_A_SECOND = 2e12
_SCORES_A_SECOND = 1.5e12
_MOST_HEADS = 1 << 15  # in all sequences; with far more, some peers overflow their indices
_MOST_HELD_SCORES = 1 << 28  # in a bias, or by a peer that is not fused


class _Dense(AttentionCase):
    clock = BRIEF_CLOCK

    @property
    def label(self) -> str:
        return f"{super().label} {self.layout}"


class _Packed(VarlenCase):
    clock = BRIEF_CLOCK


def draw(seed: int, calls: int = CALLS) -> list[Case]:
    """More calls with the same seed begin with the same ones."""
    cases = _cases(random.Random(seed))
    return [next(cases) for _ in range(calls)]


def _cases(chance: random.Random) -> Iterator[Case]:
    while True:
        seconds = _spread(chance, _QUICKEST, _SLOWEST)
        if chance.random() < 0.1:
            yield _packed(chance, seconds)
        elif case := _dense(chance, seconds):
            yield case


def _spread(chance: random.Random, low: float, high: float) -> float:
    """Every doubling is as likely as any other."""
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def _one_of(chance: random.Random, weights: dict[Any, float]) -> Any:
    return chance.choices(list(weights), list(weights.values()))[0]


def _length(chance: random.Random) -> int:
    length = _spread(chance, SHORTEST, LONGEST)
    return int(2 ** round(math.log2(length))) if chance.random() < 0.3 else round(length)


def _features(chance: random.Random) -> int:
    step = _one_of(chance, {None: 6, 8: 3, 1: 1})
    return (
        round(_spread(chance, 16, 512) / step) * step if step else chance.choice(_MODELS_FEATURES)
    )


def _estimate(case: AttentionCase) -> float:
    features = case.features + (case.value_features or case.features)
    scores = case.batch * case.heads * case.queries * case.keys
    rows = case.batch * (case.heads * case.queries + case.key_heads * case.keys)
    return max(
        2 * scores * features / _OPERATIONS_A_SECOND[case.dtype],
        rows * features * case.dtype.itemsize / _BYTES_A_SECOND,
        scores / _SCORES_A_SECOND,
    )


def _dense(chance: random.Random, seconds: float) -> Case | None:
    """None if even one sequence with one key head is too much work."""
    dtype = _one_of(chance, {bfloat16: 5, float16: 3, float32: 2})
    keys, features = _length(chance), _features(chance)
    kind = _one_of(chance, {"self": 6, "cross": 3, "decode": 1})
    queries = {"self": keys, "cross": _length(chance), "decode": chance.choice((1, 1, 2, 4))}[kind]
    value_features = _features(chance) if chance.random() < 0.1 else features
    group = chance.choice((2, 3, 4, 4, 7, 8, 16)) if chance.random() < 0.4 else 1
    layout = _one_of(chance, {"BHLD": 7, "BLHD": 7, "fused": 3, "LBHD": 2, "BHDL": 1})
    if layout == "fused" and (queries, value_features) != (keys, features):
        layout = "BLHD"
    one = _Dense(dtype, 1, group, 1, queries, keys, features, layout=layout)
    if value_features != features:
        one = dataclasses.replace(one, value_features=value_features)
    if _estimate(one) > 2 * _SLOWEST:
        return None

    count = min(max(round(seconds / _estimate(one)), 1), _MOST_HEADS // group)
    key_heads = min(chance.choice((1, 2, 4, 5, 8, 12, 16, 24, 32)), max(64 // group, 1), count)
    batch, heads = count // key_heads, key_heads * group
    options = _options(chance, queries, keys)
    if "bias" in options and heads * queries * keys > _MOST_HELD_SCORES:
        return None
    peers = [] if "softcap" in options else ["cudnn", "flash", "efficient"]
    if batch * heads * queries * keys <= _MOST_HELD_SCORES:
        peers.append("unfused" if "softcap" in options else "math")
    sizes: dict[str, Any] = {"batch": batch, "heads": heads, "key_heads": key_heads}
    return dataclasses.replace(one, **sizes, **options, peers=peers) if peers else None


def _options(chance: random.Random, queries: int, keys: int) -> dict[str, Any]:
    def padded(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key < keys - (item * 3 + 1) % 8 * keys // 16

    def padded_causal(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return padded(item, head, query, key) & (key <= query + max(keys - queries, 0))

    def scattered(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key == 0) | (torch.sin((query * keys + key + item).double() * 1e3) > 0)

    masks = [Mask("padding mask", padded), Mask("causal padding mask", padded_causal)]
    masks.append(Mask("scattered mask", scattered))
    choices: list[tuple[dict[str, Any], int]] = [
        ({}, 8),
        ({"mask": chance.choice(masks)}, 3),
        ({"bias": chance.choice(("fixed", "learned"))}, 2),
    ]
    if 1 < queries <= keys:  # or the first queries would see no key
        window = round(_spread(chance, SHORTEST / 2, keys))
        choices += ({"causal": True}, 8), ({"causal": True, "window": window}, 1)
    options = chance.choices(*zip(*choices, strict=True))[0]
    extras: list[dict[str, Any]] = [{}, {"dropout": 0.1}, {"softcap": 30.0}]
    return {**options, **chance.choices(extras, (16, 3, 1))[0]}


def _packed(chance: random.Random, seconds: float) -> Case:
    """Only of the types and sizes that PyTorch has a packed kernel for."""
    dtype = chance.choice((bfloat16, float16))
    features = chance.choice([each for each in _MODELS_FEATURES if each <= 256])
    heads, longest = chance.choice((2, 4, 8, 12, 16)), _length(chance)
    lengths: list[int] = []
    while seconds > 0 and len(lengths) < _MOST_HEADS // heads:
        lengths.append(length := chance.randint(1, longest))
        seconds -= _estimate(AttentionCase(dtype, 1, heads, heads, length, length, features))
    dropout = _one_of(chance, {0.0: 4, 0.1: 1})
    return _Packed(dtype, lengths, heads, features, chance.random() < 0.5, dropout, ("flash",))
