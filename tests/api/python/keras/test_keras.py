"""Runs the checks_*.py files beside this one, in processes of their own.

TensorFlow reads its Keras, its XLA flags, its devices and its cluster once for each process. To
run one file by hand: PYTHONPATH=examples/python scripts/python -m pytest FILE.
"""

import sys
from pathlib import Path

import pytest
from clusters import EXAMPLES, run, run_cluster, task

HERE = Path(__file__).resolve().parent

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
    run_cluster(stages, tmp_path, KERAS_3)
