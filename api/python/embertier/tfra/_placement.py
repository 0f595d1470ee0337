"""Which process a table lives in, and so which shard of the tiers it uses."""

import sys
from typing import NamedTuple

from embertier.tfra._framework import tf


class Place(NamedTuple):
    device: str
    rank: int
    count_of_shards: int

    @property
    def remote(self) -> bool:
        return tf.DeviceSpec.from_string(self.device).job not in (None, "localhost")


def place(device: str | None, rank: int, count: int) -> Place:
    """For a table that TFRA wants on `device`. The other two are the config's [shard]."""
    # The ops take host memory. The GPU is a tier of the config.
    spec = tf.DeviceSpec.from_string(device or "").replace(device_type="CPU", device_index=0)
    chosen = Place(spec.to_string(), rank, count)
    if chosen.remote:
        task = spec.task or 0
        return Place(chosen.device, task, count if count > 1 else _tasks(spec.job))
    horovod = sys.modules.get("horovod.tensorflow")
    if count == 1 and horovod is not None and horovod.is_initialized():
        return Place(chosen.device, horovod.rank(), horovod.size())
    return chosen


def _tasks(job: str) -> int:
    if tf.compat.v1.executing_eagerly_outside_functions():
        specs = (tf.DeviceSpec.from_string(each.name) for each in tf.config.list_logical_devices())
        tasks = {spec.task for spec in specs if spec.job == job}
    else:
        cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
        tasks = set(cluster.task_indices(job)) if job in cluster.jobs else set()
    if not tasks:
        raise ValueError(
            f"the number of tasks of job {job!r} is not known; connect to the cluster first, set "
            "TF_CONFIG, or give it as [shard] count"
        )
    return len(tasks)
