"""Starts Horovod's ranks and the parameter servers, in a network with only loopback.

It needs `scripts/python --env horovod`.
"""

import sys
from pathlib import Path

from clusters import run_cluster, task
from tfra_support import movielens

HERE = Path(__file__).resolve().parent
SETTINGS = {"TF_USE_LEGACY_KERAS": "1"}
SERVER = """
import tensorflow as tf

import embertier.tfra

tf.config.threading.set_intra_op_parallelism_threads(1)
task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(task.cluster_spec(), task.task_type, task.task_id, "grpc").join()
"""


def checks(name, *options):
    quiet = ["-x", "-q", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", *quiet, str(HERE / f"on_{name}.py"), *options]


def test_two_horovod_ranks_train_as_on_the_cuckoo_table_and_three_go_on(tmp_path):
    movielens()

    def ranks(count, test):
        place = ["-np", str(count), "-H", f"127.0.0.1:{count}", "--network-interface", "lo"]
        command = ["horovodrun", "--gloo", *place, "--start-timeout", "600"]
        command += checks("ranks", "-k", test)
        return {"tasks": [{"command": command, "environment": {}}], "wait": True}

    run_cluster([ranks(2, "test_two"), ranks(3, "test_three")], tmp_path, SETTINGS)


def test_two_parameter_servers(tmp_path):
    movielens()
    sizes = {"chief": 1, "ps": 2, "worker": 1}
    serve = [sys.executable, "-c", SERVER]
    servers = [
        task(serve, sizes, kind, index) for kind, index in [("ps", 0), ("ps", 1), ("worker", 0)]
    ]
    chief = task(checks("servers"), sizes, "chief")
    stages = [{"tasks": servers, "wait": False}, {"tasks": [chief], "wait": True}]
    run_cluster(stages, tmp_path, SETTINGS)
