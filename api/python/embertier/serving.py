"""Builds the op library that a server without Python needs to load an exported model.

python -m embertier.serving FOLDER
"""

import argparse
import os
import shutil
from pathlib import Path

from embertier import _op_library, _paths

__all__ = ["build_op_library"]


def build_op_library(folder: str | os.PathLike[str]) -> Path:
    """Writes the ops for the installed TensorFlow to `folder`, and returns their file.

    The library that they call goes beside them. They fit only a server of the same TensorFlow.
    """
    try:
        import tensorflow as tf
    except ImportError as error:
        raise ImportError(f"install the TensorFlow that the server has ({error})") from error
    built = _op_library.library(_op_library.TensorFlow.of(tf))
    path = Path(folder).absolute() / "libembertier_ops.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    engine = _paths.library_path()
    for source, target in ((engine, path.with_name(engine.name)), (built, path)):
        # Writing into a library would crash a server that has it loaded.
        Path(shutil.copy(source, f"{target}.partial")).replace(target)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    print(build_op_library(parser.parse_args().folder))
