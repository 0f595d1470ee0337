"""Reads and generates click logs in Criteo's format.

A line has a label (0 or 1), 13 counts and 26 hexadecimal ids, between tabs or commas. Any count or
id may be empty. A header is optional; one that has label, I1 to I13 and C1 to C26 may have them in
any order, among other columns.
"""

import array
import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

COUNTS = [f"I{n}" for n in range(1, 14)]
FEATURES = [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *COUNTS, *FEATURES]
# The distinct ids of each feature in the Kaggle data.
SIZES = [
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
]


class BadFile(Exception):
    pass


class Line(NamedTuple):
    place: str  # FILE:LINE
    fields: list[str]  # In the order of COLUMNS.
    progress: float  # The share of the file that has been read.


class Batch(NamedTuple):
    """One rank's part of a step."""

    labels: torch.Tensor  # (B,)
    counts: torch.Tensor  # (B, 13)
    ids: torch.Tensor  # Those of C1, then those of C2, and so on.
    offsets: torch.Tensor  # (26 B + 1,). An empty field is an empty bag.
    rows: int  # Of all ranks.
    progress: float


def batches(path: Path, size: int, skip: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
    """Streams the rows after the first `skip`. The ranks share each `size` of them."""
    rest = itertools.islice(lines(path), skip, None)
    while step := list(itertools.islice(rest, size)):
        mine = step[rank::ranks]
        numbers, ids = array.array("f"), array.array("Q")
        for line in mine:
            parse(line, numbers, ids)
        dense = torch.tensor(np.asarray(numbers)).view(len(mine), 1 + len(COUNTS))
        given = np.array(
            [[field != "" for field in line.fields[-len(FEATURES) :]] for line in mine]
        )
        given = given.astype(bool).reshape(len(mine), len(FEATURES))
        by_row = np.zeros(given.shape, np.uint64)
        by_row[given] = ids
        yield Batch(
            labels=dense[:, 0],
            counts=dense[:, 1:].clamp(min=0).log1p(),
            ids=torch.from_numpy(by_row.T[given.T].view(np.int64)),
            offsets=torch.from_numpy(np.append(0, given.T.cumsum())),
            rows=len(step),
            progress=step[-1].progress,
        )


def parse(line: Line, numbers: array.array, ids: array.array) -> None:
    for column, field in zip(COLUMNS, line.fields, strict=True):
        try:
            if column == "label":
                wanted = "0 or 1"
                numbers.append((0, 1).index(float(field)))
            elif column[0] == "I":
                wanted = "a whole number"
                numbers.append(float(field or 0))
                if not numbers[-1].is_integer():
                    raise ValueError
            elif field:
                wanted = "an id of up to 16 hexadecimal digits"
                ids.append(int(field, 16))
        except (ValueError, OverflowError):
            raise BadFile(f"{line.place}: {column} is {field[:40]!r}, not {wanted}") from None


def lines(path: Path) -> Iterator[Line]:
    """The rows, without the header and the blank ones."""
    number, header, picks, empty = 0, None, None, True
    try:
        with path.open("rb") as raw:
            size = path.stat().st_size
            unpacked = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
            text = io.TextIOWrapper(unpacked, "utf-8-sig", errors="replace")
            for number, row in enumerate(text, 1):
                place = f"{path}:{number}"
                if picks is None:
                    separator = max("\t,;", key=row.count)
                fields = [field.strip() for field in next(csv.reader([row], delimiter=separator))]
                if not any(fields) or fields == header:
                    continue
                if picks is None:
                    width = len(fields) - (len(fields) > len(COLUMNS) and not fields[-1])
                    picks = columns_of(fields[:width], place)
                    if all(fields[pick][:1].isalpha() for pick in picks):
                        header = fields
                        continue
                if len(fields) < width or any(fields[width:]):
                    raise BadFile(f"{place}: {len(fields)} fields, and the first row has {width}")
                empty = False
                yield Line(
                    place, [fields[pick] for pick in picks], raw.tell() / size if size else 0
                )
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise BadFile(f"{path}: {error}, after {number:,} lines") from None
    if empty:
        raise BadFile(f"{path}: the file has no rows")


def columns_of(first_row: list[str], place: str) -> list[int]:
    names = [field.lower() for field in first_row]
    if all(column.lower() in names for column in COLUMNS):
        return [names.index(column.lower()) for column in COLUMNS]
    if len(names) != len(COLUMNS):
        raise BadFile(
            f"{place}: {len(names)} field(s); expected UTF-8 text with a label, 13 counts and 26 "
            "ids, or a header that names label, I1 to I13 and C1 to C26"
        )
    return list(range(len(COLUMNS)))


def generate(path: Path, rows: int) -> None:
    """Writes a log in which each id, and the first count, makes a click more or less likely."""
    random = np.random.default_rng(0)
    partial = path.with_suffix(".partial")
    with partial.open("w") as file:
        for done in range(0, rows, 10_000):
            count = min(10_000, rows - done)
            counts = random.geometric(0.1, (count, len(COUNTS))) - 1
            popularity = (np.array(SIZES) + 1) ** random.random((count, len(FEATURES)))
            ids = (popularity.astype(np.int64) * 2654435761 + np.arange(len(FEATURES))) % 2**32
            fields = np.hstack([counts.astype(str), np.char.mod("%08x", ids)])
            fields[random.random(fields.shape) < 0.05] = ""
            odds = 0.6 * np.sin(ids).sum(axis=1) + 0.5 * np.log1p(counts[:, 0]) - 2
            clicks = random.logistic(size=count) < odds
            for click, row in zip(clicks, fields.tolist(), strict=True):
                print(int(click), "\t".join(row), sep="\t", file=file)
    partial.replace(path)
