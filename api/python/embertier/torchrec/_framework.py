"""Checks that a TorchRec is installed that these sharders were tested with."""

import importlib

_WORKS = (
    'TorchRec 1.9 works, with FBGEMM 1.9 and torch 2.14; run: pip install "embertier[torchrec]"'
)

try:
    importlib.import_module("torchrec")
    _version = importlib.import_module("torchrec.version").__version__
except (ImportError, OSError) as error:  # OSError is from an FBGEMM built for another torch.
    raise ImportError(f"embertier.torchrec cannot load TorchRec ({error}). {_WORKS}") from error

if _version.split(".")[:2] != ["1", "9"]:
    raise ImportError(f"embertier.torchrec was not tested with TorchRec {_version}. {_WORKS}")
