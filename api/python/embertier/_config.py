"""A config as a path, a dict or TOML text. The library does all the checking."""

import numbers
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from embertier import _native

Config: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def source(config: Config) -> tuple[bytes, bool]:
    """What the library reads: a path or TOML text, and whether it is a path."""
    if isinstance(config, Mapping):
        return _dump(config).encode(), False
    if isinstance(config, str) and _is_text(config):
        return config.encode(), False
    if isinstance(config, str | os.PathLike):
        return encode_path(config), True
    raise TypeError(f"a config is a path, a dict or TOML text, not {type(config).__name__}")


def to_toml(config: Config, **overrides: Any) -> str:
    """The config as checked TOML with absolute paths, and with any password in it.

    An override replaces a key, or is merged into a section; None removes either:
    `to_toml(config, shard={"rank": 1, "count": 4}, gpu=None)`.
    """
    if overrides:
        config = _merge(to_dict(config), overrides)  # Which spells each key in one way.
    return _native.format_config(*source(config)).decode()


def to_dict(config: Config, **overrides: Any) -> dict[str, Any]:
    """`to_toml`, as a dict."""
    return tomllib.loads(to_toml(config, **overrides))


def encode_path(path: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(path)
    if not encoded or b"\0" in encoded:
        raise ValueError(f"{os.fspath(path)!r} is not a path")
    return encoded


def _is_text(config: str) -> bool:
    looks_like_toml = "\n" in config or re.match(r"\s*[\w.]+\s*=", config) is not None
    return looks_like_toml and not config.endswith(".toml") and not os.path.exists(config)


def _merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both_sections else value
    return {key: value for key, value in merged.items() if value is not None}


def _dump(config: Mapping[str, Any]) -> str:
    tables = config.get("tables")
    if not isinstance(tables, Mapping):
        return "\n".join(_pairs(config)) + "\n"
    # A line for each table, since the library limits the dots in a line. YAML reads a table with
    # no settings as None.
    own: dict[str, Any] = {name: {} if each is None else each for name, each in tables.items()}
    return "\n".join([*_pairs({**config, "tables": None}), "[tables]", *_pairs(own)]) + "\n"


def _pairs(section: Mapping[str, Any]) -> list[str]:
    return [
        f"{_quote(str(key))} = {_value(key, value)}"
        for key, value in section.items()
        if value is not None
    ]


def _value(key: str, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, numbers.Integral):
        # TOML's integers are signed, and a seed need not be.
        return str(int(value)) if int(value) < 2**63 else f'"{value}"'
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str | os.PathLike):
        return _quote(os.fsdecode(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(_pairs(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_value(key, each) for each in value) + "]"
    raise TypeError(f"config key {key!r} cannot be a {type(value).__name__}")


def _quote(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f\x7f]', lambda m: f"\\u{ord(m[0]):04x}", text) + '"'
