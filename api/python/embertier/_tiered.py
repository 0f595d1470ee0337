"""What a table and a collection share: a config, stats, commits and snapshots."""

import copy
import functools
import json
import os
import tomllib
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeVar

from embertier import _config, _log, _native, _registry, _urls
from embertier._arrays import integer, optional_text

Native = TypeVar("Native")


class CommitInfo(NamedTuple):
    """A durable point of a table or a collection."""

    id: int
    step: int
    tag: str | None


class Tiered:
    """Rows in one set of tiers."""

    _native: "_native.Tiered"
    _kind: ClassVar[str]  # For messages.

    @property
    def name(self) -> str:
        """The config's name."""
        return self._native.name()

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config as opened, with its defaults and any Redis password."""
        return copy.deepcopy(self._as_opened)

    def stats(self) -> dict[str, Any]:
        """Counters since opening, such as `["tiers"]["host"]["hits"]`.

        A collection also has `["tables"][name]`.
        """
        stats: dict[str, Any] = json.loads(self._native.stats().json())
        return stats

    def flush(self) -> None:
        """Returns when the last tier has every earlier write."""
        self._native.flush()

    def commit(self, tag: str | None = None) -> int:
        """Makes the point that the SSD tier returns to after a crash, and returns its id."""
        return self._native.commit(optional_text(tag, "tag"))

    def commits(self) -> list[CommitInfo]:
        """The commits that are kept, oldest first."""
        return [
            CommitInfo(number, step, tag.decode(errors="backslashreplace") or None)
            for number, step, tag in self._native.commits()
        ]

    def rollback(self, commit_id: int) -> None:
        """Returns to a commit, and forgets the later ones."""
        self._native.rollback(integer(commit_id, "commit_id", range(2**64)))

    def save(
        self, folder: str | os.PathLike[str], delta: bool = False, *, run_id: str | None = None
    ) -> None:
        """Writes a snapshot, or this shard's share of one.

        Args:
            folder: A path or an fsspec URL; the same for every shard. A collection puts an ordinary
                snapshot of each table in it, under the table's name.
            delta: Writes only what changed since the last save or load.
            run_id: The same on every shard, and new after each restart. Then what a killed run
                left in the folder can never become part of this snapshot.
        """
        with _urls.for_library(folder) as path:
            self._native.save(path, bool(delta), optional_text(run_id, "run_id"))

    def load(
        self, folder: str | os.PathLike[str], state: bool = True, *, version: int | None = None
    ) -> None:
        """Replaces the contents with a snapshot, applies a delta, or goes to a root's version.

        Args:
            folder: What `save` or `publish` wrote; a path or an fsspec URL.
            state: With False, takes the weights alone, so the optimizer may differ.
            version: Of a root; by default its newest.
        """
        number = 0 if version is None else integer(version, "version", range(1, 2**63))
        with _urls.for_library(folder) as path:
            self._native.load(path, bool(state), number)

    def publish(
        self,
        root: str | os.PathLike[str],
        dtype: str | None = None,
        keep: int = 2,
        *,
        full: bool = False,
        run_id: str | None = None,
    ) -> int:
        """Adds the weights to `root` as its next version, for replicas to `load`, and returns that.

        Args:
            root: A path or an fsspec URL. The version appears once every shard has published it.
            dtype: "float32", "float16", "bfloat16" or "int8"; by default each table's own.
            keep: How many full versions stay, each with its deltas.
            full: Writes all rows, even if a delta would do.
            run_id: As for `save`.
        """
        return self._publish(root, dtype, keep, full, run_id)

    @property
    def version(self) -> int | None:
        """The last version that was loaded whole, here or by the writer of a Redis home."""
        return self._native.loaded_version() or None

    def close(self, commit: bool = True) -> None:
        """Closes it. After a failure it stays open. Closing twice does nothing."""
        self._native.close(bool(commit))
        _registry.note(self, is_open=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None and "ssd" in self._as_opened and not self._as_opened.get("read_only"):
            _log.logger.warning(
                "%s %r closes without a commit because of %s; it will reopen at its last commit",
                self._kind,
                self.name,
                kind.__name__,
            )
        self.close(commit=kind is None)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self._kind} {self.name!r} cannot be pickled or copied; move its rows with save() "
            "and load()"
        )

    @staticmethod
    def _open(opener: Callable[[bytes, bool], Native], config: _config.Config) -> Native:
        source = _config.source(config)
        _log.listener.start()
        return opener(*source)

    def _publish(
        self,
        root: str | os.PathLike[str],
        dtype: str | None,
        keep: int,
        full: bool,
        run_id: str | None,
        dense: bytes = b"",
        model_tables: Sequence[str] = (),
    ) -> int:
        name = None if dtype is None else optional_text(dtype, "dtype").decode()
        keep, run = integer(keep, "keep", range(1, 2**31)), optional_text(run_id, "run_id")
        with _urls.for_library(root) as path:
            return self._native.publish(path, name, keep, bool(full), run, dense, [*model_tables])

    def _c_handle(self) -> int:
        """The address of its `embertier_table` or `embertier_collection`, which it owns."""
        return self._native.address()

    def _prometheus_pages(self) -> list[bytes]:
        return [self._native.stats().prometheus()]

    def _tiers(self) -> str:
        return " > ".join(t for t in ("gpu", "host", "redis", "ssd") if t in self._as_opened)

    @functools.cached_property
    def _as_opened(self) -> dict[str, Any]:
        return tomllib.loads(self._native.config().decode())
