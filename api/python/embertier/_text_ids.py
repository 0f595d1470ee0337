"""Keys for ids that are text."""

import reprlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embertier import _native
from embertier._arrays import ArrayLike, Shape

# NumPy's strings become Python objects, this many at a time.
_SLICE = 1 << 14
# The Arrow types that are hashed where they lie, and the type of their offsets.
_PACKED = {"string": "i4", "binary": "i4", "large_string": "i8", "large_binary": "i8"}


def hash_ids(strings: ArrayLike) -> NDArray[np.int64]:
    """The key of each string, in the same shape: XXH3-64 of its UTF-8, with seed 0.

    Takes `str` or `bytes`: one, nested lists, or an array of NumPy, pandas or Arrow. A missing
    value is a ValueError that gives its position. Keys are the same in every release.
    """
    if (chunks := _arrow_chunks(strings)) is not None:
        return _hash_arrow(chunks)
    # Left to choose a type, NumPy would turn a NaN among strings into "nan".
    array = strings if isinstance(strings, np.ndarray) else np.asarray(strings, dtype=object)
    keys = np.empty(array.size, np.int64)
    flat = np.ravel(array)
    for start in range(0, array.size, _SLICE):
        texts = flat[start : start + _SLICE].tolist()
        done = _native.hash_objects(texts, keys[start:])
        if done < len(texts):
            raise _refusal(texts[done], start + done, array.shape)
    return keys.reshape(array.shape)


def _arrow_chunks(strings: Any) -> list[Any] | None:
    """None unless Arrow holds them as text or bytes."""
    # Whoever has an array of either package has imported it.
    arrow, pandas = sys.modules.get("pyarrow"), sys.modules.get("pandas")
    if arrow is None:
        return None
    if pandas is not None:
        held = strings.array if isinstance(strings, pandas.Series | pandas.Index) else strings
        if isinstance(held, pandas.arrays.ArrowExtensionArray):
            strings = arrow.array(held)
    if not isinstance(strings, arrow.Array | arrow.ChunkedArray):
        return None
    chunks = strings.chunks if isinstance(strings, arrow.ChunkedArray) else [strings]
    if str(strings.type) in _PACKED:
        return chunks
    values = strings.type.value_type if arrow.types.is_dictionary(strings.type) else strings.type
    if str(values).startswith((*_PACKED, "fixed_size_binary")):
        return [chunk.cast(arrow.large_binary()) for chunk in chunks]
    return None


def _hash_arrow(chunks: list[Any]) -> NDArray[np.int64]:
    keys = np.empty(sum(map(len, chunks)), np.int64)
    start = 0
    for chunk in filter(len, chunks):
        if chunk.null_count:
            raise _refusal(None, start + chunk.is_null().index(True).as_py(), keys.shape)
        _, offsets, data = chunk.buffers()
        kind = np.dtype(_PACKED[str(chunk.type)])
        own = np.frombuffer(offsets, kind, len(chunk) + 1, chunk.offset * kind.itemsize)
        _native.hash_packed(
            np.frombuffer(data or b"", np.uint8),
            np.require(own, np.int64, "A"),
            keys[start : start + len(chunk)],
        )
        start += len(chunk)
    return keys


def _refusal(entry: object, place: int, shape: Shape) -> Exception:
    where = f"strings{[int(i) for i in np.unravel_index(place, shape)] if shape else ''}"
    if isinstance(entry, str):
        return ValueError(f"{where} has a lone surrogate, and so no UTF-8; pass its bytes")
    is_nan = isinstance(entry, float | np.floating) and np.isnan(entry)
    if is_nan or entry is None or entry is getattr(sys.modules.get("pandas"), "NA", None):
        return ValueError(f"{where} is missing ({entry}); leave it out, or fill in a placeholder")
    advice = (
        "hash lists of unequal lengths as one flat list"
        if isinstance(entry, list | tuple | np.ndarray)
        else "give str or bytes. An integer is a key already"
    )
    return TypeError(f"{where} is {reprlib.repr(entry)} ({type(entry).__name__}); {advice}")
