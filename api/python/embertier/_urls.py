"""Snapshots and roots at fsspec URLs.

The library works in a temporary folder, and tells a `_Mirror` what it is about to read, and what it
has made. So all the rules are those of a local folder, and the store only puts, gets, lists and
removes whole files. See base/mirror.h.
"""

import contextlib
import errno
import functools
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from embertier import _config, _native
from embertier._errors import Error

# absl::StatusCode
_OK, _CANCELLED, _NOT_FOUND, _DENIED, _EXHAUSTED, _PRECONDITION, _UNAVAILABLE = 0, 1, 5, 7, 8, 9, 14


class Url:
    """As much of `pathlib.Path` as the package needs."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __truediv__(self, name: str) -> "Url":
        return Url(self._text + "/" * (not self._text.endswith("/")) + name)

    def __fspath__(self) -> str:
        return self._text

    def __str__(self) -> str:
        """Without a login or options, which may hold a password."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self._text)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def store(self) -> Any:
        return self._opened[0]

    @property
    def path(self) -> str:
        return self._opened[1].rstrip("/")

    def exists(self) -> bool:
        with self._fresh():
            return self.store.exists(self.path)

    def iterdir(self) -> list["Url"]:
        with self._fresh():
            return [self / name for name in _entries(self.store, self.path)]

    def read_bytes(self) -> bytes:
        with self._fresh():
            return self.store.cat_file(self.path)

    def write_bytes(self, data: bytes) -> None:
        with self._fresh():
            _put(self.store, self.path, data)

    def remove_tree(self) -> None:
        with self._fresh():
            self.store.rm(self.path, recursive=True)

    @contextlib.contextmanager
    def _fresh(self) -> Iterator[None]:
        """Forgets cached listings, and makes an OSError of whatever the store's client raises."""
        self.store.invalidate_cache()
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            raise OSError(f"cannot reach {self}: {error!r}") from error

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        try:
            import fsspec

            return fsspec.core.url_to_fs(self._text)
        except (ImportError, ValueError) as error:
            raise ValueError(
                f"{self} is a URL, which takes fsspec and its package for that store: {error}"
            ) from error


Location: TypeAlias = Path | Url


def place(path: str | os.PathLike[str]) -> Location:
    text = os.fspath(path)
    if isinstance(text, str) and re.match(r"[A-Za-z][\w+.:-]*://", text):
        url = Url(text)
        return Path(url.path) if text.startswith(("file://", "local://")) else url
    return Path(os.fsdecode(_config.encode_path(path)))


@contextlib.contextmanager
def for_library(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """A local path for one call of the library. It stands for `path`, if that is a URL."""
    url = place(path) if "://" in os.fsdecode(path) else path
    if not isinstance(url, Url):
        yield _config.encode_path(url)
        return
    with tempfile.TemporaryDirectory(prefix="embertier-url-") as folder:
        mirror = _Mirror(url, folder)
        _native.set_mirror(os.fsencode(folder), mirror)
        try:
            yield os.fsencode(folder)
        except (Error, ValueError) as error:
            error.args = (str(error).replace(folder, str(url).rstrip("/")),)
            raise
        finally:
            _native.set_mirror(os.fsencode(folder), None)
            if mirror.interruption is not None:
                raise mirror.interruption


class _Mirror:
    """Its methods take paths relative to both folders."""

    def __init__(self, url: Url, folder: str) -> None:
        self._store, self._remote, self._local = url.store, url.path, folder
        self._lock = threading.Lock()
        self._made: dict[str, None] = {}  # In order. The store lacks them.
        self._stored: set[str] = set()  # By this call.
        self._moved: list[str] = []
        self._fetched: set[str] = set()  # Parts, which never change.
        self._is_folder: dict[str, bool] = {}
        self._fatal: tuple[int, bytes] | None = None
        self.interruption: BaseException | None = None

    def __call__(self, event: str, path: bytes) -> tuple[int, bytes]:
        name = os.fsdecode(path)[len(self._local) :].strip("/")
        with self._lock:
            if self._fatal is not None and event in ("list", "read", "sync"):
                return self._fatal
            try:
                return _OK, os.fsencode(getattr(self, f"_on_{event}")(name) or "")
            except Exception as error:
                where = os.path.join(self._local, name)
                action = {"sync": "write to", "removed": "remove"}.get(event, event)
                failure = _code_of(error), os.fsencode(f"cannot {action} {where}: {error!r}")
                # The library takes a folder that it cannot list for one that holds no table.
                if event == "list" and failure[0] != _PRECONDITION:
                    self._fatal = failure
                return failure
            except BaseException as error:
                self.interruption, self._fatal = error, (_CANCELLED, b"interrupted")
                return self._fatal

    def _there(self, name: str) -> str:
        return f"{self._remote}/{name}" if name else self._remote

    def _on_list(self, name: str) -> str:
        if self._is_folder.get(name) is False:
            raise NotADirectoryError
        self._store.invalidate_cache()
        made = [posixpath.basename(each) for each in self._made if posixpath.dirname(each) == name]
        try:
            entries = _entries(self._store, self._there(name))
        except FileNotFoundError:  # A store may know a folder only by what is in it.
            entries = {}
        self._is_folder |= {posixpath.join(name, each): kind for each, kind in entries.items()}
        return "/".join(sorted({*entries, *made}))

    def _on_read(self, name: str) -> None:
        if name in self._made or name in self._fetched:
            return
        here = Path(self._local, name)
        here.parent.mkdir(parents=True, exist_ok=True)
        self._store.invalidate_cache()
        if name.endswith(".safetensors"):
            self._store.get_file(self._there(name), str(here))
            self._fetched.add(name)
        else:
            here.write_bytes(self._store.cat_file(self._there(name)))

    def _on_made(self, name: str) -> None:
        self._made.pop(name, None)
        self._made[name] = None

    def _on_moved(self, name: str) -> None:
        self._made.pop(name, None)
        if name in self._stored:
            self._moved.append(name)

    def _on_removed(self, name: str) -> None:
        self._made.pop(name, None)
        with contextlib.suppress(FileNotFoundError):
            if self._is_folder.get(name):
                # Most stores have no folders, and each says so in its own way.
                with contextlib.suppress(OSError, ValueError):
                    self._store.rmdir(self._there(name))
            else:
                self._store.rm_file(self._there(name))

    def _on_sync(self, _: str) -> None:
        for name in [each for each in self._made if not each.endswith(".tmp")]:
            here = Path(self._local, name)
            is_part = name.endswith(".safetensors")
            _put(self._store, self._there(name), here if is_part else here.read_bytes())
            del self._made[name]
            self._stored.add(name)
        while self._moved:
            self._on_removed(self._moved.pop())


def _entries(store: Any, folder: str) -> dict[str, bool]:
    """The names in it, each with whether it is a folder."""
    entries = {}
    for entry in store.ls(folder, detail=True):
        path, is_folder = entry["name"].rstrip("/"), entry["type"] == "directory"
        if path.lstrip("/") != folder.lstrip("/"):
            entries[posixpath.basename(path)] = is_folder
    return entries


def _put(store: Any, path: str, contents: Path | bytes) -> None:
    def put() -> None:
        if isinstance(contents, bytes):
            store.pipe_file(path, contents)
        else:
            store.put_file(str(contents), path)

    try:
        put()
    except FileNotFoundError:  # A store that has folders.
        store.makedirs(posixpath.dirname(path), exist_ok=True)
        put()


def _code_of(error: Exception) -> int:
    if isinstance(error, FileNotFoundError):
        return _NOT_FOUND
    if isinstance(error, NotADirectoryError):
        return _PRECONDITION
    if isinstance(error, PermissionError):
        return _DENIED
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return _EXHAUSTED if is_full else _UNAVAILABLE
