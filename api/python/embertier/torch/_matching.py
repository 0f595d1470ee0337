"""Fits a checkpoint to a model whose tables have come, gone, or moved into a collection."""

import functools
import json
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from embertier._collection import Collection
from embertier._errors import Error
from embertier._urls import Location
from embertier.torch._anchor import Anchor
from embertier.torch._optimizer import Optimizer, places_by_name
from embertier.torch._tables import Tables


def describe(model: Mapping[str, Tables]) -> dict[str, Any]:
    """What a checkpoint records of a model's tables, by the names of their first layers."""
    dims, collections = {}, {}
    for layer, tables in model.items():
        if isinstance(tables.source, Collection):
            collections[layer] = dict(zip(tables.names, tables.dims.tolist(), strict=True))
        else:
            dims[layer] = tables.source.dim
    return {"dims": dims} | ({"collections": collections} if collections else {})


def snapshot_of(folder: Location, layer: str, is_collection: bool) -> Location:
    kind = "collection" if is_collection else "table"
    return folder / (f"{kind}.{urllib.parse.quote(layer, safe='')}" if layer else kind)


class _Saved(NamedTuple):
    layer: str
    name: str
    dim: int
    in_collection: bool


class Match:
    """Which saved table each table of a model continues.

    A plain table goes by its layer. A table that is or was in a collection goes by its name.
    """

    def __init__(
        self, saved: Mapping[str, Any], model: Mapping[str, Tables], snapshots: Location | None
    ) -> None:
        """`snapshots` is the checkpoint's folder, or None for a commit."""
        self._saved, self._model, self._snapshots = saved, model, snapshots
        self.layers: set[str] = set()  # Those that have a table in the checkpoint.
        self.missing: list[str] = []
        self.misshapen: list[str] = []
        self._whole: set[str] = set()  # Layers with a snapshot of their own.
        self._moved: list[tuple[Tables, int, _Saved]] = []
        self._folders: dict[str, dict[str, Location]] = {}
        found = {each for layer in model for each in self._find(layer)}
        has_collection = any(isinstance(each.source, Collection) for each in model.values())
        self.unexpected = [
            each.name
            for each in [*self._in_collections, *(self._plain if has_collection else [])]
            if each not in found
        ]

    def load(self) -> None:
        assert self._snapshots is not None
        moved = [(tables.each[index], self._folder_of(each)) for tables, index, each in self._moved]
        for layer, tables in self._model.items():
            if layer in self._whole:
                is_collection = isinstance(tables.source, Collection)
                tables.source.load(snapshot_of(self._snapshots, layer, is_collection))
        for table, folder in moved:
            table.load(folder)

    def fit(self, name: str, objects: Mapping[str, Any]) -> dict[str, Any] | None:
        """The saved state of an object, for today's tables. None if an optimizer's cannot fit."""
        target, states = objects[name], self._saved["objects"]
        state = states[name]
        if isinstance(target, Optimizer):
            ours, saved = target.state_dict()["param_groups"], state["param_groups"]
            if (places := self._places(saved, ours)) is None:
                return state if len(saved) == len(ours) else None
            return {**state, "param_groups": _rearranged(saved, ours, places)}
        if isinstance(target, torch.optim.Optimizer):
            return _with_our_anchors(state, target)
        if isinstance(target, LRScheduler) and isinstance(target.optimizer, Optimizer):
            owners = [key for key in states if objects.get(key) is target.optimizer]
            saved = states[owners[0]]["param_groups"] if owners else []
            if saved and (places := self._places(saved, target.optimizer.param_groups)):
                return _schedule(state, target.state_dict(), len(saved), places)
        return state

    def _find(self, layer: str) -> list[_Saved]:
        tables, found = self._model[layer], []
        is_collection = isinstance(tables.source, Collection)
        if layer in self._saved.get("collections" if is_collection else "dims", {}):
            self._whole.add(layer)
        for index, (name, dim) in enumerate(zip(tables.names, tables.dims.tolist(), strict=True)):
            if layer in self._whole and not is_collection:
                options = [self._plain_at(layer)]
            else:
                # A commit is in the directory of its table, which no collection can take over.
                options = self._by_name.get(name, []) if is_collection or self._snapshots else []
                options = [each for each in options if is_collection or each.in_collection]
                options = [each for each in options if each.layer == layer] or options
            what = f"table {name!r}" if is_collection else "a table"
            what += f" of dim {dim} for layer {layer!r}"
            if len(options) != 1:
                self.missing.append(what + f" ({len(options)} have that name)" * bool(options))
                continue
            found += options
            self.layers.add(layer)
            if options[0].dim != dim:
                self.misshapen.append(what)
            elif (options[0].layer, options[0].in_collection) != (layer, is_collection):
                self._moved.append((tables, index, options[0]))
        return found

    @functools.cached_property
    def _in_collections(self) -> list[_Saved]:
        collections = self._saved.get("collections", {})
        return [
            _Saved(layer, name, dim, True)
            for layer, dims in collections.items()
            for name, dim in dims.items()
        ]

    @functools.cached_property
    def _plain(self) -> list[_Saved]:
        return [self._plain_at(layer) for layer in self._saved["dims"]]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[_Saved]]:
        by_name: dict[str, list[_Saved]] = {}
        for each in [*self._in_collections, *(self._plain if self._snapshots else [])]:
            by_name.setdefault(each.name, []).append(each)
        return by_name

    def _plain_at(self, layer: str) -> _Saved:
        """Only its snapshot has a plain table's name. One with no name takes its layer's."""
        name, tables = "", self._model.get(layer)
        if tables is not None and not isinstance(tables.source, Collection):
            name = tables.names[0]
        elif self._snapshots is not None:
            name = _name_in(snapshot_of(self._snapshots, layer, False))
        return _Saved(layer, name or layer.rpartition(".")[2], self._saved["dims"][layer], False)

    def _folder_of(self, saved: _Saved) -> Location:
        assert self._snapshots is not None
        folder = snapshot_of(self._snapshots, saved.layer, saved.in_collection)
        if not saved.in_collection:
            return folder
        if saved.layer not in self._folders:
            inside = folder.iterdir() if folder.exists() else []
            snapshots = [each for each in inside if (each / "manifest.json").exists()]
            self._folders[saved.layer] = {_name_in(each): each for each in snapshots}
        if saved.name not in self._folders[saved.layer]:
            raise Error(f"{folder} lacks the snapshot of table {saved.name!r}", "DATA_LOSS")
        return self._folders[saved.layer][saved.name]

    def _places(self, saved: list[dict[str, Any]], ours: list[dict[str, Any]]) -> list[Any] | None:
        """Where each parameter group is among the saved ones; None to go by their order."""
        if not (self._moved or self.missing or self.unexpected or self._in_collections):
            return None
        names = [group.get("table") for group in saved]
        # Groups had no names at first, and an unnamed table's has none. They follow the layers.
        if not all(names) and len(saved) == len(self._plain) and not self._in_collections:
            names = [each.name for each in self._plain]
        places = places_by_name(names, ours)
        return places if places and (None not in places or self.missing) else None


def _name_in(snapshot: Location) -> str:
    try:
        return json.loads((snapshot / "manifest.json").read_bytes())["name"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Error(f"cannot read the manifest of {snapshot}: {error}", "DATA_LOSS") from error


def _rearranged(saved: list[Any], ours: list[Any], places: list[int | None]) -> list[Any]:
    """An entry for each of our tables. A new table keeps its own."""
    return [mine if at is None else saved[at] for mine, at in zip(ours, places, strict=True)]


def _schedule(
    state: dict[str, Any], ours: dict[str, Any], groups: int, places: list[int | None]
) -> dict[str, Any]:
    """A scheduler's state, whose lists have an entry for each parameter group."""
    fitted = dict(state)
    for key, saved in state.items():
        mine = ours.get(key)
        if key == "_milestones" or not (isinstance(saved, list) and isinstance(mine, list)):
            continue
        if key == "_schedulers":
            fitted[key] = [
                _schedule(*pair, groups, places) for pair in zip(saved, mine, strict=True)
            ]
        elif (len(saved), len(mine)) == (groups, len(places)):
            fitted[key] = _rearranged(saved, mine, places)
    return fitted


def _with_our_anchors(
    state: dict[str, Any], optimizer: torch.optim.Optimizer
) -> dict[str, Any] | None:
    """The state of a dense optimizer, which may have held another number of anchors."""
    saved, groups = state.get("param_groups", []), optimizer.param_groups
    if [len(each["params"]) for each in saved] == [len(each["params"]) for each in groups]:
        return state
    if len(saved) != len(groups):
        return None if saved else state
    fitted = optimizer.state_dict()
    for old, group, new in zip(saved, groups, fitted["param_groups"], strict=True):
        numbers = new["params"]
        pairs = zip(numbers, group["params"], strict=True)
        dense = [number for number, parameter in pairs if not isinstance(parameter, Anchor)]
        states = [state["state"].get(number, {}) for number in old["params"]]
        if len(states) > len(dense):
            states = [each for each in states if not _is_idle(each)] or [{}] * len(dense)
        if len(states) != len(dense):
            return None
        for number, each in zip(dense, states, strict=True):
            fitted["state"].pop(number, None)
            fitted["state"].update({number: each} if each else {})
        new.update({key: old[key] for key in old if key not in ("params", "param_names")})
    return fitted


def _is_idle(state: dict[str, Any]) -> bool:
    """Whether it can be an anchor's, whose one element has never had a gradient."""
    tensors = [v for key, v in state.items() if key != "step" and isinstance(v, torch.Tensor)]
    return all(each.shape == (1,) and not each.any() for each in tensors)
