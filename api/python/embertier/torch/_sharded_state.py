"""Objects of a checkpoint that no one rank has whole, such as a model with TorchRec's own tables.

Their tensors go through torch.distributed.checkpoint, to a folder beside the dense file. The dense
file has each rank's outline of them, since an optimizer has entries only for its rank's shards.
"""

import copy
import json
import shutil
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

from embertier._errors import Error

Place: TypeAlias = tuple[str | int, ...]  # An object's name, and the keys down to an entry.
Outline: TypeAlias = dict[Place, Any]  # Each entry's value, or None for a tensor.


def entries(states: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(states, Mapping):
        for key, value in states.items():
            yield from entries(value, (*place, key))
    else:
        yield place, states


def names_with_shards(states: Mapping[str, Any]) -> set[str]:
    return {str(place[0]) for place, value in entries(states) if _is_sharded(value)}


def outline(states: Mapping[str, Any]) -> Outline:
    return {at: None if isinstance(value, Tensor) else value for at, value in entries(states)}


def with_values(states: Any, saved: Outline, place: Place = ()) -> Any:
    """The same tensors, among the plain values that were saved."""
    if not isinstance(states, MutableMapping):
        return states if isinstance(states, Tensor) else saved.get(place, states)
    result = copy.copy(states)
    result.update({key: with_values(each, saved, (*place, key)) for key, each in states.items()})
    return result


def folder_of(dense_file: Path) -> Path:
    return dense_file.with_suffix(".sharded")


def remove(dense_file: Path) -> None:
    if folder_of(dense_file).exists():
        shutil.rmtree(folder_of(dense_file))


def transfer(
    verb: str, chosen: Mapping[Place, Any], dense_file: Path, group: dist.ProcessGroup | None
) -> None:
    """Does a "save" of the tensors among the entries, or a "load" in place. A collective."""
    from torch.distributed import checkpoint  # Slow to import, and seldom needed.

    tensors = {json.dumps(at): each for at, each in chosen.items() if isinstance(each, Tensor)}
    folder = folder_of(dense_file)
    try:
        getattr(checkpoint, verb)(tensors, checkpoint_id=folder, process_group=group)
    except checkpoint.CheckpointException as error:  # All ranks get it.
        rank, (cause, _) = min(error.failures.items())
        raise Error(f"cannot {verb} {folder} on rank {rank}: {cause!r}", "ABORTED") from error


def _is_sharded(value: Any) -> bool:
    """Whether it is a ShardedTensor or a DTensor, whose modules are slow to import."""
    kind = type(value)
    return issubclass(kind, Tensor) and (hasattr(kind, "local_shards") or hasattr(kind, "to_local"))
