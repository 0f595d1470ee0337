"""Runs the checks_*.py files beside this one, in processes of their own.

TensorFlow reads its Keras, its XLA flags, its devices and its cluster once for each process. To
run one file by hand: PYTHONPATH=examples/python scripts/python -m pytest FILE.
"""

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
EXAMPLES = HERE.parents[3] / "examples" / "python"
DEADLINE_SECONDS = 1800

KERAS_3 = {"TF_USE_LEGACY_KERAS": "0", "TF_XLA_FLAGS": ""}
TF_KERAS = {**KERAS_3, "TF_USE_LEGACY_KERAS": "1"}
XLA = {**KERAS_3, "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"}
SETTINGS = {"keras_3": KERAS_3, "tf_keras": TF_KERAS, "xla": XLA}


def slow(setting):
    """For checks that have run under another setting already."""
    unwanted = "'EMBERTIER_SLOW_TESTS' not in os.environ"
    mark = pytest.mark.skipif(unwanted, reason="a slow repeat; set EMBERTIER_SLOW_TESTS")
    return pytest.param(setting, marks=mark)


def checks(*names):
    files = [str(HERE / f"checks_{name}.py") for name in names]
    # So every check also shows that what Keras and the strategies do to an anchor stays quiet.
    quiet = ["-o", "filterwarnings=error:.*Embertier table"]
    return [sys.executable, "-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", *quiet, *files]


def run(command, folder, settings=KERAS_3):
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


def run_cluster(stages, folder, settings=KERAS_3):
    if private_network() is None:
        pytest.skip("a network namespace cannot be made here")
    run([*private_network(), json.dumps(stages)], folder, settings)


def task(command, sizes, kind, index=0, **more):
    ports = iter(range(2222, 2300))
    cluster = {job: [f"127.0.0.1:{next(ports)}" for _ in range(n)] for job, n in sizes.items()}
    config = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
    return {"command": command, "environment": {"TF_CONFIG": config, **more}}


@pytest.mark.parametrize("keras", ["keras_3", "tf_keras", slow("tf_keras/rest")])
def test_one_process_and_mirrored_replicas(keras, tmp_path):
    first, middle = ["agreement", "layers"], ["optimizer", "everyday", "gradients"]
    last = ["collection", "streams", "mirrored"]
    names = {
        "keras_3": [*first, *middle, "saving", *last, "api", "install"],
        "tf_keras": [*first, "saving"],
        "tf_keras/rest": [*middle, *last],
    }
    run(checks(*names[keras]), tmp_path, SETTINGS[keras.partition("/")[0]])


def test_one_process_with_xla_auto_clustering(tmp_path):
    run(checks("agreement"), tmp_path, XLA)


@pytest.mark.parametrize("setting", ["keras_3", slow("tf_keras"), slow("xla")])
def test_two_synchronous_workers(setting, tmp_path):
    workers = [task(checks("workers"), {"worker": 2}, "worker", index) for index in range(2)]
    run_cluster([{"tasks": workers, "wait": True}], tmp_path, SETTINGS[setting])


def test_two_parameter_servers_and_two_workers(tmp_path):
    sizes = {"chief": 1, "ps": 2, "worker": 2}
    serve = [sys.executable, str(EXAMPLES / "keras_parameter_server.py"), "unused", "unused"]
    servers = [task(serve, sizes, kind, index) for kind in ("ps", "worker") for index in range(2)]
    stages = [{"tasks": servers, "wait": False}]
    for settings in (KERAS_3, TF_KERAS):
        chief = task(checks("servers"), sizes, "chief", **settings)
        stages.append({"tasks": [chief], "wait": True})
    run_cluster(stages, tmp_path)
