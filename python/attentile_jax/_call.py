"""One pass of one operation, whose C structs are filled in while JAX traces it.

Arrays go by their names in the args struct. "grad_q" is the member `q` of the gradients struct.
"""

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from attentile_jax import _library
from attentile_jax._structs import MAX_RANK, STRUCTS, Tensor

GRAD = "grad_"

# By attentile_dtype.
_TYPES = dict(enumerate(["float32", "float16", "bfloat16", "float64", "bool", "int32", "int64"], 1))
_CODES = {name: code for code, name in _TYPES.items()}
_CUDA = 1  # an attentile_device_type

Arrays = dict[str, jax.Array]


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    inner_axes: Mapping[str, int]  # how many follow the batch axes, in arrays that have those
    per_token: Sequence[str]  # the arrays whose heads and tokens `tokens_first` swaps


@dataclass(frozen=True)
class Call:
    """All of a call but its arrays. It is a backward pass if its results are gradients."""

    operation: Operation
    options: tuple[tuple[str, float], ...]
    results: tuple[str, ...]
    tokens_first: bool
    saved: tuple[str, ...] = ()  # the results that a backward pass reads

    @property
    def is_backward(self) -> bool:
        return self.results[0].startswith(GRAD)

    @property
    def function(self) -> str:
        return self.operation.name + ("_backward" if self.is_backward else "")

    def swapped(self, name: str, values: Iterable[int], missing: int) -> list[int]:
        """An array's sizes or strides in the library's order of axes, or the other way round."""
        name, listed = name.removeprefix(GRAD), list(values)
        if self.tokens_first and name in self.operation.per_token:
            first = -self.operation.inner_axes[name]
            listed = [missing] * (-first - len(listed)) + listed
            listed[first], listed[first + 1] = listed[first + 1], listed[first]
        return listed


class Description:
    """A call's structs, which the library has checked, and the shapes of its results."""

    def __init__(self, call: Call, arrays: Mapping[str, Any]) -> None:
        self.call = call
        self.shapes: dict[str, Sequence[int]] = {}  # of the arrays and the results
        self._args, self._gradients = (
            struct(size=ctypes.sizeof(struct)) for struct in STRUCTS[call.operation.name]
        )
        self._structs = [self._args, self._gradients] if call.is_backward else [self._args]
        for name, value in call.options:
            setattr(self._args, name, value)
            if hasattr(self._args, f"has_{name}"):
                setattr(self._args, f"has_{name}", 1)
        for name, array in arrays.items():
            self._describe(name, array.shape, array.dtype.name)
        self.results = {name: self._result(name, arrays) for name in call.results}
        for name, (shape, dtype) in self.results.items():
            self._describe(name, shape, dtype)
        # Planning for the CPU makes the checks, which are the same for every device.
        self._workspace(self._structs)

    def workspace_on_gpu(self, index: int) -> int:
        structs = [type(struct).from_buffer_copy(struct) for struct in self._structs]
        for struct in structs:
            for tensor in (
                getattr(struct, name) for name, kind in struct._fields_ if kind is Tensor
            ):
                tensor.device_type, tensor.device_index = _CUDA, index
        return self._workspace(structs)

    def _workspace(self, structs: Sequence[Any]) -> int:
        size = ctypes.c_size_t()
        _library.call(f"{self.call.function}_workspace", *structs, None, size)
        return size.value

    def _tensor(self, name: str) -> Any:
        struct = self._gradients if name.startswith(GRAD) else self._args
        return getattr(struct, name.removeprefix(GRAD))

    def _describe(self, name: str, shape: Sequence[int], dtype: str) -> None:
        self.shapes[name] = shape
        if name == "dropout_seed":  # two uint32, since JAX has no int64 by default
            shape, dtype = (1,), "int64"
        if dtype not in _CODES:
            operation = self.call.operation.name
            raise TypeError(f"{operation}: {name} has type {dtype}, which attentile does not take")
        strides = (math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))
        sizes, steps = self.call.swapped(name, shape, 1), self.call.swapped(name, strides, 0)
        # The library refuses a rank that does not fit.
        tensor = Tensor(dtype=_CODES[dtype], rank=len(sizes))
        for axis, (size, step) in enumerate(zip(sizes[:MAX_RANK], steps, strict=False)):
            tensor.shape[axis], tensor.strides[axis] = size, step
        ctypes.pointer(self._tensor(name))[0] = tensor

    def _result(self, name: str, arrays: Mapping[str, Any]) -> tuple[Sequence[int], str]:
        if name.startswith(GRAD):
            array = arrays[name.removeprefix(GRAD)]
            return array.shape, array.dtype.name
        tensor = self._tensor(name)
        _library.call(f"{self.call.function}_result", self._args, tensor)
        return self.call.swapped(name, tensor.shape[: tensor.rank], 1), _TYPES[tensor.dtype]

    def attributes(self, names: Iterable[str]) -> dict[str, Any]:
        """What the handler reads, for buffers with these names."""
        places = [
            ctypes.sizeof(self._args) + getattr(type(self._gradients), name[len(GRAD) :]).offset
            if name.startswith(GRAD)
            else getattr(type(self._args), name).offset
            for name in names
        ]
        return {
            "function": self.call.function,
            "places": np.array(places, np.int64),
            "structs": np.frombuffer(b"".join(map(bytes, self._structs)), np.int64),
        }
