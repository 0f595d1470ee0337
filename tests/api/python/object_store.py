"""An fsspec file system as poor as an object store: whole files by name, and no rename."""

import functools
import os
import urllib.parse
import uuid
from pathlib import Path

import fsspec


class ObjectStore(fsspec.AbstractFileSystem):
    """`objects://FOLDER/KEY`. Objects are files in `FOLDER`, so that processes can share them."""

    protocol = "objects"
    calls = None  # A test may set a list, which gets each (operation, key).
    fails = None  # A test may set a function of those two.

    @staticmethod
    def url(folder):
        """Of an empty store."""
        folder.mkdir()
        return f"objects://{_flat(str(folder))}"

    def ls(self, path, detail=True, **_):
        folder, key = self._note("list", path)
        entries = {}
        for name in map(urllib.parse.unquote, os.listdir(folder)):
            if name == key:
                return [{"name": path, "type": "file"}]
            if name.startswith(prefix := f"{key}/".lstrip("/")) and not name.startswith("~"):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                entries[first] = {
                    "name": f"{path}/{first}",
                    "type": "directory" if slash else "file",
                }
        if not entries:
            raise FileNotFoundError(path)
        return [entry | {"size": 0} for entry in entries.values()]

    def cat_file(self, path, **_):
        folder, key = self._note("get", path)
        return (folder / _flat(key)).read_bytes()

    def pipe_file(self, path, value, **_):
        folder, key = self._note("put", path)
        (upload := folder / f"~{uuid.uuid4()}").write_bytes(value)
        upload.replace(folder / _flat(key))

    def get_file(self, rpath, lpath, **_):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def rm_file(self, path):
        folder, key = self._note("remove", path)
        (folder / _flat(key)).unlink(missing_ok=True)

    def mv(self, *_, **__):
        raise AssertionError("there is no rename")

    cp_file = mv

    def _note(self, operation, path):
        folder, _, key = self._strip_protocol(path).partition("/")
        if ObjectStore.calls is not None:
            ObjectStore.calls.append((operation, key))
        if ObjectStore.fails is not None and ObjectStore.fails(operation, key):
            raise ConnectionError("the store is away")
        return Path(urllib.parse.unquote(folder)), key


_flat = functools.partial(urllib.parse.quote, safe="")
fsspec.register_implementation("objects", ObjectStore)
