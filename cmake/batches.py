"""Joins sources into batches, for the build and the linter, so that headers are read once.

Usage: batches.py OUTPUT SOURCE... writes the batches there, and prints what to compile, for CMake.
"""

import functools
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST = 8  # Sources in a batch. An edit compiles all of them again.
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
PRIVATE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
# These rely on clang-format, which indents all but what a namespace declares.
TYPE = re.compile(r"^(?:class|struct|union|enum(?: class)?|using|concept) (\w+)", re.MULTILINE)
OBJECT = re.compile(r"^\w(?:<.*?>|[^(={;\n])*?(?<![:\w])(\w+) ?[(=\[{;]", re.MULTILINE)
NAMESPACE = re.compile(r"^(?:namespace|using|static_assert|template|[A-Z_]+\().*", re.MULTILINE)
LASTING = re.compile(r"^(#\s*(define|pragma)|using namespace)\b", re.MULTILINE)


@functools.cache
def includes(file: Path) -> list[Path]:
    names = INCLUDE.findall(file.read_text())
    folders = (file.parent, ROOT, ROOT / "include")
    candidates = (folder / name for name in names for folder in folders)
    return [path.resolve() for path in candidates if path.is_file()]


@functools.cache
def inputs(source: Path) -> set[Path]:
    """The source, and the project's headers that it includes, directly or not."""
    found, pending = set(), [source]
    while pending:
        file = pending.pop()
        if file not in found:
            found.add(file)
            pending += includes(file)
    return found


def names_in(text: str) -> set[str]:
    return {*TYPE.findall(text), *OBJECT.findall(NAMESPACE.sub("", text))}


@functools.cache
def is_enclosed(source: Path) -> bool:
    """Whether all of it is in one unnamed namespace, as a test is."""
    text = source.read_text()
    outside = PRIVATE.sub("", text).splitlines()
    return all(line.startswith(("#", "//", "namespace", "}")) for line in outside if line) and (
        len(PRIVATE.findall(text)) == 1
    )


@functools.cache
def declared(file: Path) -> set[str]:
    """What the others in a batch would see of a file."""
    return set() if is_enclosed(file) else names_in(file.read_text())


@functools.cache
def private(source: Path) -> set[str]:
    return declared(source) & names_in("\n".join(PRIVATE.findall(source.read_text())))


def clash(a: Path, b: Path) -> bool:
    """Whether a name could mean something else, or be defined twice, with both in one batch."""
    return bool(declared(a) & declared(b)) or any(
        private(one) & declared(header)
        for one, other in ((a, b), (b, a))
        for header in inputs(other) - inputs(one)
    )


def batches_of(
    sources: Iterable[Path],
    kind: Callable[[Path], Hashable] = lambda source: source.parent,
    withheld: Callable[[Path], set[str]] = lambda source: set(),
) -> list[list[Path]]:
    """A batch is of one `kind`. A source follows another only if it has all its `withheld` too."""
    groups: dict[Hashable, list[Path]] = {}
    for source in sorted(sources, key=lambda source: (len(withheld(source)), source)):
        stays_alone = source.suffix != ".cc" or LASTING.search(source.read_text())
        groups.setdefault(source if stays_alone else kind(source), []).append(source)
    result = []
    for members in groups.values():
        batches: list[list[Path]] = []
        size = math.ceil(len(members) / math.ceil(len(members) / MOST))
        for source in members:
            for batch in reversed(batches):
                has_room = len(batch) < size and withheld(batch[-1]) <= withheld(source)
                if has_room and not any(clash(source, other) for other in batch):
                    batch.append(source)
                    break
            else:
                batches.append([source])
        result += batches
    return result


def text_of(batch: list[Path]) -> str:
    """Messages still point into the sources, and an enclosed one gets a namespace of its own."""
    parts = []
    for number, source in enumerate(batch):
        text = source.read_text()
        if is_enclosed(source):
            text = PRIVATE.sub(rf"namespace source_{number} {{ namespace {{\1}} }}", text)
        parts.append(f'#line 1 "{source.relative_to(ROOT)}"\n{text}')
    return "".join(parts)


def sources_in(file: Path) -> list[Path]:
    """Those of a batch, or just the file."""
    if not file.name.endswith(".batch.cc"):
        return [file]
    return [ROOT / name for name in re.findall(r'^#line 1 "(.*)"$', file.read_text(), re.MULTILINE)]


def main(output: Path, sources: list[Path]) -> None:
    compiled = []
    for batch in batches_of(sources):
        file = batch[0]
        if len(batch) > 1:
            file, text = output / file.relative_to(ROOT).with_suffix(".batch.cc"), text_of(batch)
            if not file.exists() or file.read_text() != text:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
        compiled.append(str(file))
    print(";".join(compiled), end="")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]])
