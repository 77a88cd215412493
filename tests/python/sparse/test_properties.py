"""Random calls of sparse attention. ATTENTILE_TEST_SEEDS sets how many there are."""

import os
import random

import pytest

from support.key_lists import OPTIONS, check_sparse, draw_lists
from support.options import example
from support.tensors import Source

SEEDS = int(os.environ.get("ATTENTILE_TEST_SEEDS", "40"))


@pytest.mark.also_unforced
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls(family, seed):
    choose = random.Random(seed)
    draw = Source(family.device, choose.choice(family.dtypes), seed)
    block_size = choose.choice([(1, 1), (1, 1), (1, 8), (1, 64), (7, 5), (64, 64), (128, 128)])
    key_heads, group = choose.choice([1, 2]), choose.choice([1, 3, 8])
    q, k, v = draw.qkv(
        choose.randint(1, 12 if block_size[0] == 1 else 200),
        choose.randint(1, 400),
        batch=(choose.randint(1, 2),),
        heads=(key_heads * group, key_heads),
        features=choose.choice([16, 40, 64, 128, (192, 128)]),
    )
    indices = draw_lists(
        draw,
        q,
        k,
        choose.randint(1, max(200 // block_size[1], 4)),
        heads=choose.choice([1, key_heads, key_heads * group]),
        block_size=block_size,
        void=choose.choice([0, 0.1, 0.7]),
    )
    options = {}
    for name in choose.sample(OPTIONS, choose.randint(0, 3)):
        options |= example(name, draw, q, k)
    check_sparse(family, q, k, v, indices, block_size=block_size, **options)
