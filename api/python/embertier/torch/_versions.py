"""Finds a root's version for a model, whose dense weights must go with its tables."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from embertier._errors import Error
from embertier._urls import Location
from embertier.torch._tables import Tables

DENSE = "dense.bin"
_RECORD = "version.json"


class Record(NamedTuple):
    """The library checks it, as it loads the tables."""

    number: int
    text: bytes
    tables: set[str] | None  # None for the version of one table, which has any name.


def is_root(folder: Location) -> bool:
    return _highest_with(folder, ".version") != 0


def wanted(root: Location, model: Iterable[Tables]) -> int:
    """The version that the model's Redis homes have, or else the newest."""
    if held := [tables.source.version or 0 for tables in model if is_filled_elsewhere(tables)]:
        number = min(held)
    else:
        number = _highest_with(root, _RECORD)
    if number == 0:
        where = "the home of the model's tables" if held else root
        raise Error(f"{where} has no version yet", "NOT_FOUND")
    return number


def is_filled_elsewhere(tables: Tables) -> bool:
    return tables.read_only and not {"redis", "ssd"}.isdisjoint(tables.source.config)


def read_record(root: Location, number: int) -> Record:
    file = root / str(number) / _RECORD
    try:
        record = json.loads(text := file.read_bytes())
        return Record(number, text, set(record["tables"]) if record["folder_each"] else None)
    except FileNotFoundError:
        raise Error(f"{root} has no version {number}", "NOT_FOUND") from None
    except (ValueError, KeyError, TypeError) as error:
        raise Error(f"{file} is damaged: {error!r}", "DATA_LOSS") from error


def _highest_with(root: Location, file: str) -> int:
    """Or 0. It lists again, since all that a listing names may be pruned in the meantime."""
    before: list[int] = []
    while (numbers := _numbers(root)) != before:
        if found := next((each for each in numbers if (root / str(each) / file).exists()), 0):
            return found
        before = numbers
    return 0


def _numbers(root: Location) -> list[int]:
    """The newest first."""
    try:
        names = [each.name for each in root.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((int(name) for name in names if name.isascii() and name.isdigit()), reverse=True)
