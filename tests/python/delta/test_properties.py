"""Random calls of the delta rule: shapes, layouts, types and options vary at once.

A test's number is its seed. ATTENTILE_TEST_SEEDS sets how many there are.
"""

import math
import os
import random

import pytest

from support.delta import DECAYS, TYPES, check, draw_inputs, offsets_of
from support.tensors import LAYOUTS, Source

SEEDS = int(os.environ.get("ATTENTILE_TEST_SEEDS", "8"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_call(family, seed):
    choose = random.Random(seed)
    draw = Source(family.device, choose.choice(TYPES if family.gpu else family.dtypes), seed)
    longest, sizes = (200, [64, 128]) if family.gpu else (90, [16, 48])
    lengths = [choose.randint(12, longest), *choose.choices([0, 1, 7, 64], k=choose.randint(0, 2))]
    choose.shuffle(lengths)
    options = {"l2_norm": choose.random() < 0.5}
    if choose.random() < 0.4:
        options["cu_seqlens"] = offsets_of(draw, lengths)
    packed, key_heads = "cu_seqlens" in options, choose.randint(1, 2)
    decay = choose.choice(list(DECAYS))
    inputs = draw_inputs(
        draw,
        sum(lengths) if packed else max(lengths),
        decay,
        batch=(1 if packed else len(lengths),),
        heads=(key_heads, key_heads * choose.randint(1, 2)),
        features=tuple(choose.choice([*sizes, choose.randint(8, longest * 3 // 4)]) for _ in "kv"),
        states=choose.choice([None, (len(lengths),)]),
        strength=choose.choice([0.01, 0.3, 3]),
    )
    for name in DECAYS[decay]:
        if choose.random() < 0.3:
            inputs[name][:, :, choose.randrange(2, 12)] = choose.choice([-math.inf, -500])
    if choose.random() < 0.3:
        options["scale"] = choose.uniform(0.1, 2)
    layouts = [*LAYOUTS, *["contiguous", "token-major"] * 3]
    with family.skip_if_declined():
        check({name: LAYOUTS[choose.choice(layouts)](x) for name, x in inputs.items()}, **options)
