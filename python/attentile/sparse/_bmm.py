"""attentile.sparse.bmm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import MATRICES, autocast, autocast_type, check_axes, check_devices
from attentile._errors import ArgumentTypeError
from attentile._products.function import batched_matmul
from attentile._storage import check_storage
from attentile.sparse._csr import BatchedCSR, as_operand, from_result
from attentile.sparse._csr_calls import to_dense, to_sparse
from attentile.sparse._csr_matrix import Matrix
from attentile.sparse._vnm import VNM, as_vnm_operand
from attentile.sparse._vnm_calls import multiply
from attentile.sparse._vnm_csr import kept_product

_NAME = "sparse.bmm"


def bmm(a: Any, b: Any) -> Any:
    """`a @ b` for each batch item, where each operand is a BatchedCSR, a VNM or a dense tensor.

    Args:
        a: `[..., M, K]`. Batch axes of size 1 broadcast.
        b: `[..., K, N]`.

    Returns:
        `[..., M, N]`. CSR x CSR gives a BatchedCSR with sorted, unique columns, and on a GPU waits
        once, for its size. The other pairs give a dense tensor. Gradients reach the stored values.
    """
    for name, given in (("a", a), ("b", b)):
        if isinstance(given, Tensor):
            check_axes(_NAME, MATRICES, **{name: given})
        elif not isinstance(given, (BatchedCSR, VNM)):
            raise ArgumentTypeError(
                f"{_NAME}: {name} is of type {type(given).__name__}; "
                "expected a BatchedCSR, a VNM or a dense tensor"
            )
    has_csr = isinstance(a, BatchedCSR) or isinstance(b, BatchedCSR)
    if isinstance(a, VNM) or isinstance(b, VNM):
        return _vnm_with_csr(a, b) if has_csr else _vnm_product(a, b)
    check_devices(_NAME, ("a", "b"), (a, b))
    if not has_csr:
        rank = max(a.dim(), b.dim())
        return batched_matmul(a[(None,) * (rank - a.dim())], b[(None,) * (rank - b.dim())])
    left, right = _autocast(
        *[Matrix(x) if isinstance(x, Tensor) else as_operand(x) for x in (a, b)]
    )
    if left.is_dense or right.is_dense:
        return to_dense(left, right)
    return from_result(to_sparse(left, right))


def _autocast(*operands: Any) -> Sequence[Any]:
    """Of either kind of Matrix."""
    if (dtype := autocast_type(operands[0].values)) is None:
        return operands
    check_storage(_NAME, ("a", "b"), [each.values for each in operands])
    return [type(each)(autocast(each.values, dtype), *each[1:]) for each in operands]


def _vnm_product(a: VNM | Tensor, b: VNM | Tensor) -> Tensor:
    left, right = _autocast(as_vnm_operand(a), as_vnm_operand(b))
    if isinstance(a, Tensor) and a.dim() > 2 and right.values.dim() == 2 and a.is_contiguous():
        # As a linear layer does: one long product, whose gradient needs no sum over the batch.
        out = multiply(as_vnm_operand(left.values.flatten(0, -2)), right)
        return out.view(*a.shape[:-1], out.shape[-1])
    return multiply(left, right)


def _vnm_with_csr(a: Any, b: Any) -> Tensor:
    vnm_first = isinstance(a, VNM)
    vnm, csr = (a, b) if vnm_first else (b, a)

    def product(dense: Tensor, values: Tensor) -> Tensor:
        sparse = csr.with_values(values)
        out: Tensor = bmm(dense, sparse) if vnm_first else bmm(sparse, dense)
        return out

    expanded, values = vnm.to_dense(), csr.values
    kept = vnm.with_values(torch.ones_like(vnm.values)).to_dense()
    dtype = autocast_type(values)
    if dtype is None:
        return kept_product(product, expanded, kept, values)
    with torch.autocast(values.device.type, enabled=False):
        return kept_product(product, autocast(expanded, dtype), kept, autocast(values, dtype))
