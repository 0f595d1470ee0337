"""Turns arguments into the contiguous arrays that the extension takes, copying only if it must."""

import math
import operator
import sys
from typing import Any, TypeAlias

import numpy as np

# A NumPy array, or a torch tensor for a batch in CUDA memory.
Array: TypeAlias = Any
# Also a list, or any object that supports DLPack or the buffer protocol.
ArrayLike: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

_INT64 = range(-(2**63), 2**63)
_KEY_TYPE = np.dtype(np.int64)


def integer(value: Any, name: str, allowed: range = _INT64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number not in allowed:
        raise ValueError(f"{name} is {number}; it must be from {allowed[0]} to {allowed[-1]}")
    return number


def real(value: Any, name: str) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def optional_text(value: str | None, name: str) -> bytes:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return (value or "").encode()


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _check_shape(array: Array, name: str, shapes: tuple[Shape, ...]) -> None:
    if tuple(array.shape) not in shapes:
        wanted = " or ".join(str(shape) for shape in dict.fromkeys(shapes))
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it must be {wanted}")


class Host:
    """A call whose arrays are in host memory."""

    stream: int | None = None

    def ints(self, value: ArrayLike, name: str, *shapes: Shape) -> Array:
        array = self._ints(value, name)
        if shapes:
            _check_shape(array, name, shapes)
        return array

    def floats(self, value: ArrayLike, name: str, *shapes: Shape) -> Array:
        array = self._floats(value, name)
        if tuple(array.shape) == (0,) and math.prod(shapes[0]) == 0:
            return array.reshape(shapes[0])  # [] stands for no rows of any width.
        _check_shape(array, name, shapes)
        return array

    def mask(self, value: ArrayLike, name: str, shape: Shape) -> Array:
        array = self._view(value, name)
        if array.size and array.dtype != np.bool_:
            raise TypeError(f"{name} must hold booleans, not {array.dtype}")
        _check_shape(array, name, (shape,))
        return array.astype(np.uint8, order="C")

    def output(self, value: ArrayLike, shape: Shape) -> Array:
        """A view of the caller's `out`."""
        if not isinstance(value, np.ndarray | memoryview) and not hasattr(value, "__dlpack__"):
            raise TypeError(f"out must be an array, not {type(value).__name__}")
        array = self._view(value, "out")
        if array.dtype != np.float32:
            raise TypeError(f"out must hold float32, not {array.dtype}")
        _check_shape(array, "out", (shape,))
        if not array.flags.carray:
            raise ValueError("out must be contiguous, aligned and writable")
        return array

    def empty(self, shape: Shape, dtype: str = "float32") -> Array:
        return np.empty(shape, dtype)

    def as_bool(self, flags: Array) -> Array:
        return flags.view(np.bool_)

    def joined(self, arrays: list[Array], dtype: str) -> Array:
        """The elements of all arrays in one vector. A lone array is not copied."""
        if len(arrays) > 1:
            return self._concatenate(arrays)
        return arrays[0].reshape(-1) if arrays else self.empty((0,), dtype)

    def raw(self, array: Array | None) -> Any:
        """What the extension takes for an array from the methods above."""
        return array

    def _concatenate(self, arrays: list[Array]) -> Array:
        return np.concatenate(arrays, axis=None)

    @staticmethod
    def _view(value: ArrayLike, name: str) -> Array:
        if isinstance(value, np.ndarray):
            return np.asarray(value)
        if _is_tensor(value):
            if value.device.type != "cpu":
                raise ValueError(f"{name} is on {value.device}; this call needs it in host memory")
            return value.detach().numpy()
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)

    def _ints(self, value: ArrayLike, name: str) -> Array:
        array = self._view(value, name)
        if array.dtype.kind not in "iu":
            if array.dtype.kind == "b" or not isinstance(value, list | tuple | range | int):
                raise TypeError(f"{name} must hold integers, not {array.dtype}")
            # NumPy finds no integer type for [] or for [-1, 2**63].
            each = np.array(value, dtype=object)
            allowed = range(-(2**63), 2**64)
            bits = [integer(one, f"an entry of {name}", allowed) % 2**64 for one in each.flat]
            array = np.array(bits, np.uint64).reshape(each.shape)
        if array.dtype == np.uint64:
            array = array.view(np.int64)
        return self._contiguous(array, np.int64)

    def _floats(self, value: ArrayLike, name: str) -> Array:
        if _is_tensor(value) and value.is_floating_point():
            value = value.float()  # NumPy has no bfloat16.
        array = self._view(value, name)
        if not np.can_cast(array.dtype, np.float32, "same_kind"):
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
        return self._contiguous(array, np.float32)

    @staticmethod
    def _contiguous(array: Array, dtype: type) -> Array:
        if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
            return array
        return array.astype(dtype, order="C")


class Cuda(Host):
    """A call whose keys are a torch tensor in CUDA memory. It runs on the current stream."""

    def __init__(self, device: Any) -> None:
        self._torch = sys.modules["torch"]
        self._device = device
        self.stream = self._torch.cuda.current_stream(device).cuda_stream

    def output(self, value: ArrayLike, shape: Shape) -> Array:
        if not _is_tensor(value) or value.dtype != self._torch.float32:
            raise TypeError("out must be a float32 tensor")
        _check_shape(value, "out", (shape,))
        if value.device != self._device or not value.is_contiguous():
            raise ValueError(f"out must be contiguous and on {self._device}, like the keys")
        return value.detach()

    def empty(self, shape: Shape, dtype: str = "float32") -> Array:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def as_bool(self, flags: Array) -> Array:
        return flags.view(self._torch.bool)

    def raw(self, array: Array | None) -> Any:
        # Unlike __dlpack__, this does not synchronise streams.
        return None if array is None else self._torch.utils.dlpack.to_dlpack(array)

    def _concatenate(self, arrays: list[Array]) -> Array:
        return self._torch.cat([array.reshape(-1) for array in arrays])

    def _ints(self, value: ArrayLike, name: str) -> Array:
        if not _is_tensor(value):
            value = self._torch.tensor(super()._ints(value, name))
        if value.is_floating_point() or value.is_complex() or value.dtype == self._torch.bool:
            raise TypeError(f"{name} must hold integers, not {value.dtype}")
        return value.to(self._device, self._torch.int64).contiguous()

    def _floats(self, value: ArrayLike, name: str) -> Array:
        if not _is_tensor(value):
            value = self._torch.tensor(super()._floats(value, name))
        if value.is_complex():
            raise TypeError(f"{name} must hold real numbers, not {value.dtype}")
        return value.detach().to(self._device, self._torch.float32).contiguous()


HOST = Host()


def memory_of(keys: ArrayLike) -> Host:
    """Where a call with these keys runs."""
    return Cuda(keys.device) if _is_tensor(keys) and keys.is_cuda else HOST


def place_keys(keys: ArrayLike) -> tuple[Host, Array]:
    """Where a call with these keys runs, and the keys as it needs them."""
    # After a large batch the interpreter's own code is out of the CPU's caches, so each step shows.
    if type(keys) is np.ndarray and keys.dtype is _KEY_TYPE and keys.flags.carray:
        return HOST, keys
    memory = memory_of(keys)
    return memory, memory.ints(keys, "keys")
