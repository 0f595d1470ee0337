"""Runs TensorFlow programs in processes of their own, alone or as a cluster."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[2] / "examples" / "python"
DEADLINE_SECONDS = 1800


def run(command, folder, settings):
    environment = {
        **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
        **settings,
        "PYTHONPATH": os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", ".")]),
        "KERAS_BACKEND": "tensorflow",
        "KERAS_HOME": str(folder),
        "NO_GCE_CHECK": "true",
        "SHARED_FOLDER": str(folder),
    }
    with (folder / "output").open("w+") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            process.wait(DEADLINE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            output.seek(0)
            print(text := output.read())
    assert process.returncode == 0
    if "EMBERTIER_TEST_DATA is not set" in text:
        pytest.skip("the checks on MovieLens need EMBERTIER_TEST_DATA; the others passed")


@functools.cache
def private_network():
    """TensorFlow's servers listen on every interface, so clusters get only a loopback one."""
    for unshare in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        command = [*unshare, sys.executable, str(HERE / "run_cluster.py")]
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run([*command, "[]"], capture_output=True).returncode == 0:
                return command
    return None


def run_cluster(stages, folder, settings):
    if private_network() is None:
        pytest.skip("a network namespace cannot be made here")
    run([*private_network(), json.dumps(stages)], folder, settings)


def task(command, sizes, kind, index=0, **more):
    ports = iter(range(2222, 2300))
    cluster = {job: [f"127.0.0.1:{next(ports)}" for _ in range(n)] for job, n in sizes.items()}
    config = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
    return {"command": command, "environment": {"TF_CONFIG": config, **more}}
