"""The tables and collections that are open in this process, for programs that name their tables."""

import os
import weakref
from typing import Any

sources: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # By their id.
# What was found among them, by whatever asked. It is replaced whenever they change.
found: dict[str, Any] = {}


def note(source: object, is_open: bool) -> None:
    global found
    if is_open:
        sources[id(source)] = source
    else:
        sources.pop(id(source), None)
    found = {}


def _forget_the_parents() -> None:
    sources.clear()
    found.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
