"""Fixtures that several files share."""

import os
import socket
import subprocess
import uuid

import pytest
from support import eventually, running


@pytest.fixture(scope="session")
def s3_settings(tmp_path_factory):
    """For s3fs, to reach a private server."""
    if not (program := os.environ.get("EMBERTIER_RCLONE")):
        pytest.skip("an S3 server needs EMBERTIER_RCLONE, as scripts/test --all sets it")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key, secret, folder = uuid.uuid4().hex, uuid.uuid4().hex, tmp_path_factory.mktemp("s3")
    (folder / "bucket").mkdir()

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", f"{key},{secret}", "--config", ""]
    with running(program, "serve", "s3", folder, *options, stderr=subprocess.DEVNULL) as server:
        eventually(is_up)
        yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": key, "secret": secret}


@pytest.fixture(params=["objects", "s3"])
def url(request, tmp_path, monkeypatch):
    """Of a place in an object store that has nothing yet."""
    # Not every environment that runs tests has fsspec.
    import fsspec
    from object_store import ObjectStore

    if request.param == "objects":
        return ObjectStore.url(tmp_path / "store") + "/place"
    monkeypatch.setitem(fsspec.config.conf, "s3", request.getfixturevalue("s3_settings"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return f"s3://bucket/{uuid.uuid4().hex}"
