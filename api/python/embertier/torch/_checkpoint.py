"""Checkpoints in which the dense weights and every table are from the same step."""

import contextlib
import os
import pickle
import re
import shutil
import urllib.parse
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from embertier._errors import Error, check_version
from embertier.torch import _notices
from embertier.torch._layers import bridges_of
from embertier.torch._shards import position, reaching_peers
from embertier.torch._state_dict import dense_only

_T = TypeVar("_T")

_FORMAT, _VERSION = "embertier-checkpoint", 1
_DENSE = "dense.pt"
# A commit's tag, which is also the name of its dense file, starts with one of these.
_START, _LATER = "torch-start-", "torch-step-"


class Checkpointer:
    """Saves and restores a model with its tables. All ranks make the same calls, between steps.

    `save` and `load` use snapshots, which any number of ranks and any tiers can load. `commit` and
    `resume` use the tables' SSD tiers, and cost only what has changed. Every rank must be able to
    read the folders. Dense state is taken from rank 0, and read-only tables are left out.

    Args:
        model: The model, wrapped in DistributedDataParallel or compiled, or not.
        process_group: The ranks that train it; all of them by default.
        objects: Anything else with `state_dict` and `load_state_dict`, under names of your choice:
            optimizers, schedulers, a GradScaler.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        process_group: dist.ProcessGroup | None = None,
        **objects: Any,
    ) -> None:
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise TypeError(f"{name} has no state_dict; pass plain values as `extra`")
        model = _unwrap(model)
        self._objects = {"model": model, **objects}
        self._group = process_group
        self._rank, self._ranks = position(process_group)
        self._bridges = {name: s for name, s in bridges_of(model).items() if not s.read_only}
        self._tables = {name: bridge.table for name, bridge in self._bridges.items()}
        self._has_parent = True
        for bridge in self._bridges.values():
            shards = 1 if bridge.shards is None else bridge.shards.count
            if shards != self._ranks:
                raise ValueError(
                    f"table {bridge.table.name!r} has {shards} shard(s), and the process group has "
                    f"{self._ranks} rank(s); shard it over this group, or make it read_only"
                )

    def save(
        self, folder: str | os.PathLike[str], *, extra: Any = None, delta: bool = False
    ) -> None:
        """Writes a new checkpoint. It is complete once its `dense.pt` exists.

        Args:
            folder: Where; not an existing checkpoint.
            extra: Plain values and tensors for `load` to return, such as the place in the data.
            delta: Writes only the rows changed since the last `save` or `load`.
        """
        path = _local(folder)
        if delta and not self._has_parent:
            raise Error("the last save failed, so the next must be full", "FAILED_PRECONDITION")

        def prepare() -> Path:
            if (path / _DENSE).exists():
                raise Error(f"{path} already holds a checkpoint", "ALREADY_EXISTS")
            for name in self._tables:
                if _snapshot(path, name).exists():  # Left by a save that did not finish.
                    shutil.rmtree(_snapshot(path, name))
            return self._write_dense(path / f"{_DENSE}.partial", extra)

        def save_tables() -> None:
            for name, table in self._tables.items():
                table.save(_snapshot(path, name), delta)

        partial = self._on_first(prepare)
        self._has_parent = False
        self._on_all(save_tables)
        self._on_first(lambda: _publish(partial, path / _DENSE))
        self._has_parent = True

    def load(self, folder: str | os.PathLike[str]) -> Any:
        """Restores a checkpoint and returns its `extra`. Load deltas in order, after their base."""
        path = _local(folder)

        def load_tables() -> None:
            for name, table in self._tables.items():
                table.load(_snapshot(path, name))

        return self._restore(path / _DENSE, load_tables)

    def commit(self, folder: str | os.PathLike[str], *, extra: Any = None) -> None:
        """Commits every table under one tag, and keeps the matching dense state in `folder`."""
        self._commit(_local(folder), _LATER, extra)

    def resume(self, folder: str | os.PathLike[str]) -> Any:
        """Returns to the newest commit that all tables on all ranks have, and returns its `extra`.

        A new job has none: it commits its starting point, and gets None.
        """
        path = _local(folder)
        held = [tags for of_rank in self._on_all(self._tags) for tags in of_rank]
        files = self._on_first(lambda: _dense_files(path))
        common = [tag for tag in held[0] if tag in files and all(tag in tags for tags in held)]
        if common:
            self._on_all(lambda: self._warn_of_later_commits(common[-1], files))
            return self._restore(path / f"{common[-1]}.pt", lambda: self._roll_back(common[-1]))
        if any(tag.startswith(_LATER) for tags in [files, *held] for tag in tags):
            raise Error(
                f"{path} and the tables have no commit in common; check the folder and each [ssd] "
                "path, or load a checkpoint that save() wrote",
                "FAILED_PRECONDITION",
            )
        # Without this, a crash inside the first real commit would leave nothing to return to.
        self._commit(path, _START, None)
        return None

    def _commit(self, folder: Path, prefix: str, extra: Any) -> None:
        self._on_all(self._tags)  # Fails before anything is written if a table cannot commit.

        def write_dense() -> str:
            step = max(table.step for table in self._tables.values())
            tag = f"{prefix}{step}-{uuid.uuid4().hex[:12]}"
            _publish(self._write_dense(folder / "commit.partial", extra), folder / f"{tag}.pt")
            return tag

        def prune() -> None:
            for old in set(_dense_files(folder)).difference(*self._tags()):
                (folder / f"{old}.pt").unlink()

        tag = self._on_first(write_dense)
        self._on_all(lambda: [table.commit(tag) for table in self._tables.values()])
        self._on_first(prune)

    def _tags(self) -> list[list[str]]:
        if not self._tables:
            raise ValueError("the model has no table to commit; use save() and load()")
        return [[c.tag for c in table.commits() if c.tag] for table in self._tables.values()]

    def _warn_of_later_commits(self, tag: str, ours: list[str]) -> None:
        """Comes before any rollback, so that a warning made an error keeps those commits."""
        for table in self._tables.values():
            commits = table.commits()
            resumed = max(commit.id for commit in commits if commit.tag == tag)
            if later := [c for c in commits if c.id > resumed and c.tag not in ours]:
                _notices.warn(
                    table.name,
                    f"goes back past {', '.join(map(str, later))}, made by close() or by another "
                    "program, and loses those changes; to keep changes to a table, make them "
                    "after resume(), and then call Checkpointer.commit()",
                )

    def _roll_back(self, tag: str) -> None:
        for table in self._tables.values():
            table.rollback(max(commit.id for commit in table.commits() if commit.tag == tag))

    def _write_dense(self, path: Path, extra: Any) -> Path:
        with dense_only():
            objects = {name: each.state_dict() for name, each in self._objects.items()}
        dims = {name: table.dim for name, table in self._tables.items()}
        header = {"format": _FORMAT, "version": _VERSION}
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            torch.save({**header, "objects": objects, "dims": dims, "extra": extra}, file)
            file.flush()
            os.fsync(file.fileno())
        try:
            torch.load(path, map_location="meta", weights_only=True)
        except pickle.UnpicklingError as error:
            path.unlink()
            raise TypeError(
                "this checkpoint could not be loaded again: `extra` and the state dicts may hold "
                "only plain values and tensors"
            ) from error
        return path

    def _restore(self, dense_file: Path, restore_tables: Callable[[], object]) -> Any:
        saved: dict[str, Any] = {}

        def restore_dense() -> None:
            with dense_only():
                for name, each in self._objects.items():
                    each.load_state_dict(saved["objects"][name])
            for bridge in self._bridges.values():
                bridge.collector.reset()

        self._on_all(lambda: saved.update(self._read_dense(dense_file)))
        self._on_all(restore_tables)
        self._on_all(restore_dense)
        self._has_parent = True
        return saved["extra"]

    def _read_dense(self, path: Path) -> dict[str, Any]:
        if not path.exists():
            raise Error(f"{path} is missing, so this is no finished checkpoint", "NOT_FOUND")
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise Error(f"cannot read {path}: {error}", "DATA_LOSS") from error
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise Error(f"{path} was not written by a Checkpointer", "FAILED_PRECONDITION")
        check_version(str(path), saved["version"], _VERSION)
        absent = [name for name in self._objects if name not in saved["objects"]]
        absent += [
            f"a table of dim {table.dim} for layer {name!r}"
            for name, table in self._tables.items()
            if saved["dims"].get(name) != table.dim
        ]
        if absent:
            raise Error(f"{path} lacks {', '.join(absent)}", "NOT_FOUND")
        return saved

    def _on_first(self, work: Callable[[], _T]) -> _T:
        """Runs `work` on rank 0, and gives every rank its result."""
        result: Any = self._on_all(lambda: work() if self._rank == 0 else None)[0]
        return result

    def _on_all(self, work: Callable[[], _T]) -> list[_T]:
        """Each rank's result. If one rank fails, all raise, so that none is left waiting."""
        result = None
        failure: Exception | None = None
        try:
            result = work()
        except OSError as error:
            failure = Error(f"checkpoint: {error}")
        except Exception as error:
            failure = error
        outcomes: list[Any] = [(result, None if failure is None else repr(failure))] * self._ranks
        if self._ranks > 1:
            with reaching_peers("checkpoint"):
                dist.all_gather_object(outcomes, outcomes[0], self._group)
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(outcomes):
            if message is not None:
                raise Error(f"the checkpoint failed on rank {rank}: {message}", "ABORTED")
        return [result for result, _ in outcomes]


def _unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """Wrappers change the names in a state dict."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    return _unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model


def _local(folder: str | os.PathLike[str]) -> Path:
    # One slash is enough, since Path has already dropped the other.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(folder)):
        scheme = os.fspath(folder).partition(":")[0]
        raise ValueError(
            f"the folder is a URL ({scheme}://...), and a Checkpointer takes only paths; use a "
            "local or mounted folder, and copy it from there"
        )
    return Path(folder)


def _snapshot(folder: Path, layer: str) -> Path:
    return folder / (f"table.{urllib.parse.quote(layer, safe='')}" if layer else "table")


def _dense_files(folder: Path) -> list[str]:
    return [file.stem for file in folder.glob("*.pt") if file.name.startswith((_START, _LATER))]


def _publish(partial: Path, final: Path) -> None:
    partial.replace(final)
    _sync(final.parent)
    # The folder may be new. One that was handed out inside a private parent is not.
    with contextlib.suppress(PermissionError):
        _sync(final.absolute().parent.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
