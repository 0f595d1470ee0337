"""The collections that one config stands for: one in each process that holds tables."""

import atexit
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorflow.python.eager import context

from embertier import _config, _op_library, _saved_configs
from embertier.tfra import _placement
from embertier.tfra._framework import Tensor, exporting, ops, tf
from embertier.tfra._placement import Place

# TFRA decides what is in a row.
_NOT_TIERS = {"dim", "dtype", "seed", "initializer", "optimizer", "admission", "expiry", "tables"}


class Settings:
    """A config with only tiers."""

    def __init__(self, config: _config.Config) -> None:
        # With ${NAME} left in, for the process that opens it.
        self.written = _saved_configs.as_written(config)
        if wrong := sorted(key for key in self.written if key.lower() in _NOT_TIERS):
            raise ValueError(
                f"a TableCreator's config gives the tiers, and TFRA the rest; remove {wrong[0]}"
            )
        self.read_only = self.written.get("read_only", False)
        if not isinstance(self.read_only, bool):
            raise ValueError("read_only must be true or false here, without quotes")
        self.lasting = any(key.lower() in ("redis", "ssd") for key in self.written)

    def text(self, place: Place, table: str, dim: int) -> str:
        tiers = {key: value for key, value in self.written.items() if key.lower() != "shard"}
        shard = {"rank": place.rank, "count": place.count_of_shards, "by": "caller"}
        return _saved_configs.to_text({**tiers, "shard": shard, "tables": {table: {"dim": dim}}})


class Member(NamedTuple):
    place: Place
    name: str
    dim: int


class _Opened:
    """The handles of one graph, or of eager execution."""

    def __init__(self) -> None:
        self.collections: dict[Place, Tensor] = {}
        self.tables: dict[tuple[Place, str], Tensor] = {}


class Tiers:
    """Stays open until it is closed, as TFRA's own tables last as long as the process."""

    def __init__(self, settings: Settings, key: str) -> None:
        self.settings = settings
        self.serving: Settings | None = None
        self._key = key
        checked = _config.to_dict({**settings.written, "dim": 1})
        self._shard = checked["shard"]["rank"], checked["shard"]["count"]
        self._eager = _Opened()

    @staticmethod
    def of(config: _config.Config) -> "Tiers":
        """Equal configs share one, since a directory or a Redis namespace has one writer."""
        settings = Settings(config)
        # Workers that each build the graph must agree on it.
        text = json.dumps(settings.written, sort_keys=True, default=str)
        key = hashlib.sha256(text.encode()).hexdigest()[:16]
        if key not in _all:
            _all[key] = Tiers(settings, key)
        return _all[key]

    def enrol(self, device: str | None, name: str, dim: int) -> Member:
        """Names a new table."""
        place = _placement.place(device, *self._shard)
        # As `embertier import` names a variable.
        stored = name = name.removesuffix("_mht_1of1")
        taken = self._opened().tables
        if (place, name) in taken and self.settings.lasting:
            raise ValueError(
                f"these tiers already have a table {name!r}, and they store its rows by that name; "
                "give each variable a name of its own, or close() the creator first"
            )
        copies = 1
        while (place, stored) in taken:
            stored = f"{name}_{(copies := copies + 1)}"
        return Member(place, stored, dim)

    def open(self, member: Member, op_name: str) -> Tensor:
        """The table's handle."""
        with tf.init_scope(), tf.device(member.place.device):
            collection, table = self._member(self.settings, "live", member, op_name)
            opened = self._opened()
        opened.collections.setdefault(member.place, collection)
        opened.tables[member.place, member.name] = table
        return table

    def open_served(self, member: Member, op_name: str) -> Tensor:
        """The handle of the same table in a SavedModel."""
        if not member.place.remote:
            # A server has no other ranks to ask for their keys.
            member = member._replace(place=Place(member.place.device, 0, 1))
        return self._member(self._for_export(), "served", member, op_name)[1]

    def keeps_rows_out(self) -> bool:
        """Whether what is being saved only refers to the rows."""
        chosen = self.serving if self.serving and exporting() else self.settings
        return chosen.read_only

    def places(self) -> list[Place]:
        return list(self._opened().collections)

    def each(self, op: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
        """Runs an op on each collection."""
        results = []
        for place, handle in sorted(self._opened().collections.items(), key=lambda item: item[0]):
            with tf.device(place.device):
                results.append(op(handle, *arguments))
        return results

    def stats(self) -> list[dict[str, Any]]:
        with context.eager_mode():
            return [json.loads(text.numpy()) for text in self.each(ops.embertier_stats)]

    def forget(self) -> None:
        """After an eager close, lets the same config open anew."""
        opened, self._eager = self._eager, _Opened()
        for handle in (*opened.tables.values(), *opened.collections.values()):
            with tf.device(handle.device):
                tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)
        self.serving = None

    def _opened(self) -> _Opened:
        with tf.init_scope():
            if tf.executing_eagerly():
                return self._eager
            # A graph's collection is left out of its files unless its key is a string.
            kept: list[_Opened] = tf.compat.v1.get_collection_ref((__name__, self._key))
        if not kept:
            kept.append(_Opened())
        return kept[0]

    def _member(self, settings: Settings, role: str, member: Member, op_name: str) -> Tensor:
        place, name, dim = member
        return ops.embertier_member(
            shared_name=f"embertier_{self._key}_{role}_{place.rank}",
            config=settings.text(place, name, dim),
            version=_op_library.FORMAT_VERSION,
            member_name=name,
            dim=dim,
            name=op_name,
        )

    def _for_export(self) -> Settings:
        chosen = self.serving or (self.settings if self.settings.read_only else None)
        if chosen is None:
            # Training may go on until the rows are written, and each Horovod rank brings its own.
            most = max((stats["rows"] for stats in self.stats()), default=0)
            shards = max(
                (each.count_of_shards for each in self.places() if not each.remote), default=1
            )
            return Settings({"host": {"rows": max(2 * most * shards, 1 << 20)}})
        if chosen.read_only:
            with context.eager_mode():
                wait(self.each(ops.embertier_flush))
        name = {key: value for key, value in self.settings.written.items() if key == "name"}
        return Settings(_saved_configs.without_password(name | chosen.written))

    def _close_at_exit(self) -> None:
        for place, handle in self._eager.collections.items():
            # A server may be gone already.
            if not place.remote:
                ops.embertier_close(handle, False)


def wait(results: list[Tensor]) -> Any:
    """One op for all of them; or eagerly, None once the servers have answered."""
    if not tf.executing_eagerly():
        return tf.group(results)
    for result in results:
        result.numpy()
    return None


_all: dict[str, Tiers] = {}


@atexit.register
def _close_all() -> None:
    """TensorFlow never frees its resources, and Redis would lack the last writes."""
    with context.eager_mode():
        for tiers in _all.values():
            tiers._close_at_exit()
