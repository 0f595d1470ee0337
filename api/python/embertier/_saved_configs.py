"""The configs that saved models hold: with `${NAME}` left for the reader, and with no password."""

import copy
import itertools
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embertier import _config

# What decides the rows that a table reads.
_IDENTITY = ("name", "dim", "dtype", "seed", "initializer")
_PATHS = (("ssd", "path"), ("redis", "tls_ca"), ("redis", "tls_cert"), ("redis", "tls_key"))
_READ_HERE = (*_IDENTITY, *itertools.chain(*_PATHS), "read_only", "url", "tables")
_PASSWORD = re.compile(r"://(?:[^:@/]*:)?(.*)@|[?&]\w*password=([^&]*)", re.DOTALL)


def as_written(config: _config.Config) -> dict[str, Any]:
    """The config as plain values, unchecked. A file's relative paths are made absolute."""
    source, is_path = _config.source(config)
    if not is_path:
        return _parse(source)
    path = Path(os.fsdecode(source)).absolute()
    written = _parse(path.read_bytes())
    for section, key in _PATHS:
        value = written.get(section, {}).get(key)
        if (
            isinstance(value, str)
            and value
            and not (value.startswith(("${", "~")) or is_url(value))
        ):
            written[section][key] = os.path.join(str(path.parent).replace("${", "$${"), value)
    return written


def is_url(path: str) -> bool:
    """Also in the form that pathlib leaves, with one slash."""
    return "://" in path or re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", path) is not None


def _parse(text: bytes) -> dict[str, Any]:
    return _respelled(tomllib.loads(text.decode("utf-8-sig")))


def _respelled(section: dict[str, Any]) -> dict[str, Any]:
    """The library takes keys in any case. Those that are read here get their usual spelling."""

    def folded(key: str) -> str:
        return re.sub(r"[-_ ]", "", key.lower())

    usual = {folded(key): key for key in _READ_HERE}
    respelled = {}
    for given, value in section.items():
        key = usual.get(folded(given), given)
        if key in respelled:
            raise ValueError(f"the config has {key} twice")
        if key == "tables" and isinstance(value, dict):  # Its keys are the user's names.
            value = {
                name: _respelled(own) if isinstance(own, dict) else own
                for name, own in value.items()
            }
        elif isinstance(value, dict):
            value = _respelled(value)
        respelled[key] = value
    return respelled


def of_each_table(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, each table's own settings over the collection's. A plain table is a list of one."""
    if "tables" not in config:
        return {config.get("name", ""): dict(config)}
    shared = {key: value for key, value in config.items() if key not in ("tables", "seed")}
    return {name: {**shared, **own, "name": name} for name, own in config["tables"].items()}


def has_password(config: Mapping[str, Any]) -> bool:
    matches = _PASSWORD.finditer(config.get("redis", {}).get("url", ""))
    return any(not re.fullmatch(r"(\$\{\w+\})?", match[1] or match[2] or "") for match in matches)


def without_password(config: Mapping[str, Any]) -> dict[str, Any]:
    """A URL that spells out a password gives way to a variable, which the reader must set."""
    safe = copy.deepcopy(dict(config))
    if has_password(safe):
        safe["redis"]["url"] = "${EMBERTIER_REDIS_URL}"
    return safe


def for_serving(config: Mapping[str, Any], tiers: Mapping[str, Any]) -> dict[str, Any]:
    """A config that reads the same rows as `config`, from other tiers."""
    # It decides whether the export carries the rows, so it cannot be left to the reader.
    if not isinstance(tiers.get("read_only", False), bool):
        raise ValueError("read_only in a serving config must be true or false, without quotes")
    if "tables" in config:
        # The graph names a table by its place, so these keep their order.
        given = dict(tiers.get("tables", {}))
        tables = {
            name: _reading(own, given.pop(name, {}), _IDENTITY[1:])
            for name, own in of_each_table(config).items()
        }
        serving = {"name": config.get("name"), **tiers, "tables": {**tables, **given}}
    elif "tables" in tiers:
        raise ValueError("the serving config is a collection's, and this table is in none")
    else:
        serving = _reading(config, tiers, _IDENTITY)
    # Through JSON, so that no list or dict is one that Keras tracks.
    return without_password(json.loads(json.dumps(serving)))


def _reading(
    table: Mapping[str, Any], given: Mapping[str, Any], inherited: Sequence[str]
) -> dict[str, Any]:
    if str(given.get("dim", table["dim"])) != str(table["dim"]):
        raise ValueError(
            f"the serving config has dim {given['dim']}, and table {table.get('name', '')!r} "
            f"has {table['dim']}"
        )
    return {**{key: table[key] for key in inherited if key in table}, **given}


def to_text(config: Mapping[str, Any]) -> str:
    return _config.source(config)[0].decode()
