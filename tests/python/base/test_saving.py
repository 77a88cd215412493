"""Saved objects load with torch.load's defaults, whichever release saved them."""

import io
from pathlib import Path

import pytest
import torch

import attentile
from attentile.sparse import VNM, BatchedCSR, bmm

# It holds each object beside its plain tensors. Never write it anew.
_STORED = Path(__file__).parents[1] / "stored" / "34c0132.pt"


def _assert_whole(loaded):
    kinds = {"csr": BatchedCSR, "vnm": VNM, "vnm_transposed": VNM, "state": attentile.LinearState}
    assert loaded.keys() == {*kinds, "csr_dense", "vnm_dense", "state_kv", "state_k_sum"}
    assert {name: type(loaded[name]) for name in kinds} == kinds
    for matrix, dense in (
        (loaded["csr"], loaded["csr_dense"]),
        (loaded["csr"].mT, loaded["csr_dense"].mT),
        (loaded["vnm"], loaded["vnm_dense"]),
        (loaded["vnm_transposed"], loaded["vnm_dense"].mT),
    ):
        assert torch.equal(matrix.to_dense(), dense)
        assert torch.equal(bmm(matrix, torch.eye(dense.shape[-1], dtype=dense.dtype)), dense)
    assert torch.equal(loaded["state"].kv, loaded["state_kv"])
    assert torch.equal(loaded["state"].k_sum, loaded["state_k_sum"])


@pytest.mark.parametrize("settings", [{}, {"weights_only": False}], ids=str)
def test_the_earliest_file_loads(settings):
    _assert_whole(torch.load(_STORED, **settings))


def test_new_files_name_only_public_classes():
    file = io.BytesIO()
    torch.save(torch.load(_STORED), file)
    assert b"attentile.sparse\nVNM" in file.getvalue()
    assert b"attentile._" not in file.getvalue()
    assert b"attentile.sparse._" not in file.getvalue()
    file.seek(0)
    _assert_whole(torch.load(file))
