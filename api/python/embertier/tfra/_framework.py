"""Imports TensorFlow and TFRA, and loads the ops."""

import traceback
from typing import Any, TypeAlias

from embertier import _op_library

__all__ = ["Tensor", "de", "exporting", "ops", "tf"]

Tensor: TypeAlias = Any

_WORKS = (
    "embertier.tfra needs tensorflow-recommenders-addons 0.8.1 on TensorFlow 2.16, with tf-keras "
    '2.16 and TF_USE_LEGACY_KERAS=1 (pip install "embertier[tfra]")'
)

try:
    import tensorflow as tf
except ImportError as error:
    raise ImportError(f"{_WORKS}: {error}") from error
# TFRA's own ops may crash the process in another TensorFlow, so this comes first.
if not tf.__version__.startswith("2.16."):
    raise ImportError(f"{_WORKS}, and TensorFlow is {tf.__version__}")
try:
    import tensorflow_recommenders_addons as tfra
except ImportError as error:
    raise ImportError(f"{_WORKS}: {error}") from error
if tfra.__version__ != "0.8.1":
    raise ImportError(f"{_WORKS}, and TFRA is {tfra.__version__}")

de: Any = tfra.dynamic_embedding
ops, _ = _op_library.load(tf)

for _name in ("Member", "Find", "Export"):
    tf.no_gradient(f"Embertier{_name}")


def exporting() -> bool:
    """Whether a SavedModel is being made. Its save context ends before it writes the variables."""
    stack = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "save_and_return_nodes" for frame, _ in stack)
