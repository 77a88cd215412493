"""Has the library compare tensors with those of an earlier call, which it does through DLPack."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import addressof
from typing import Any

import torch
from torch import Tensor

from attentile._native.library import path, torch_function


class _Slot(ctypes.Structure):
    _fields_ = (("offset", ctypes.c_int32), ("growing_axis", ctypes.c_int32))


class _Pattern(ctypes.Structure):
    _fields_ = (
        ("tuple_item", ctypes.c_void_p),
        ("export_tensor", ctypes.c_void_p),
        ("storage_bytes", ctypes.c_void_p),
        ("storage_offset", ctypes.c_void_p),
        ("handle_offset", ctypes.c_int64),
        ("none", ctypes.py_object),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("count", ctypes.c_int64),
        ("fixed_strides", ctypes.c_int64),
        ("slots", ctypes.POINTER(_Slot)),
    )


class _ExchangeApi(ctypes.Structure):
    """The start of DLPackExchangeAPI."""

    _fields_ = (
        ("major_version", ctypes.c_uint32),
        ("minor_version", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


def _find_exporter() -> int | None:
    """PyTorch's function that describes a tensor. Without it nothing matches."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    try:
        api = _ExchangeApi.from_address(open_capsule(capsule, b"dlpack_exchange_api"))
    except ValueError:
        return None
    return api.dltensor_from_py_object_no_sync if api.major_version == 1 else None


def _find_handle() -> int | None:
    """Where a tensor's Python object keeps the at::Tensor that PyTorch's C functions take."""
    probe = torch.empty(0, device="cpu")
    for offset in range(object.__basicsize__, torch._C.TensorBase.__basicsize__, _POINTER_BYTES):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == probe._cdata:
            return offset
    return None


_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_EXPORTER, _HANDLE_OFFSET = _find_exporter(), _find_handle()
CAN_MATCH = _EXPORTER is not None and _HANDLE_OFFSET is not None
# DLPack does not say how large a storage is.
_STORAGE_READERS = [torch_function(f"aoti_torch_get_storage_{each}") for each in ("size", "offset")]
_TUPLE_ITEM = ctypes.cast(ctypes.pythonapi.PyTuple_GetItem, ctypes.c_void_p).value
_fill_block = ctypes.PyDLL(str(path)).attentile_torch_fill_block
_fill_block.argtypes = [ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p]


class Pattern:
    """The types, devices, sizes and strides of a call's inputs, as its block describes them.

    Args:
        offsets: where each input's attentile_tensor lies in the block.
        growing_axes: for some of the inputs, by index, an axis from the end whose size may change.
            Given these, only the first input must keep its strides.
    """

    __slots__ = ("_address", "_fields")

    def __init__(
        self,
        inputs: Sequence[Any],
        offsets: Sequence[int],
        growing_axes: Mapping[int, int] | None = None,
    ) -> None:
        slots = (_Slot * len(inputs))()
        for index, x in enumerate(inputs):
            axis = growing_axes.get(index) if growing_axes else None
            slots[index] = (
                _Slot(-1, -1)
                if x is None
                else _Slot(offsets[index], -1 if axis is None else x.dim() + axis)
            )
        first = next(x for x in inputs if x is not None)
        device = (2, first.device.index) if first.is_cuda else (1, -1)  # as DLPack numbers them
        fixed = len(inputs) if growing_axes is None else 1
        access = (_TUPLE_ITEM, _EXPORTER, *_STORAGE_READERS, _HANDLE_OFFSET or 0)
        self._fields = _Pattern(*access, None, *device, len(inputs), fixed, slots)
        self._address = addressof(self._fields)

    def fill(self, inputs: tuple[Any, ...], block: Any) -> bool:
        """Whether the inputs match and lie in their storage. If so, `block` now holds them."""
        try:
            return CAN_MATCH and _fill_block(inputs, self._address, addressof(block)) > 0
        except (TypeError, RuntimeError, BufferError):  # a tensor that DLPack cannot describe
            return False
