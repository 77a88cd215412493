"""The lengths of a jagged tensor's shortest and longest sequences, where it knows them.

Importing this loads torch.compile, as making a jagged tensor has done already.
"""

from typing import Any

import torch

_NAMES = ("min_seqlen", "max_seqlen")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _parts(x: Any) -> list[Any]:
    """Each bound is the size of an empty part of `x`. Dynamo itself cannot list the parts."""
    names = x.__tensor_flatten__()[0]
    return [next((getattr(x, name) for name in names if each in name), None) for each in _NAMES]


def known_bounds(x: Any) -> list[Any]:
    return [None if part is None else part.shape[0] for part in _parts(x)]
