import copy
import ctypes
import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import contents, run_code, tiny

import embertier
from embertier import Collection, Table, _paths

DEFAULTS = {"dim": 4, "initializer": {"kind": "normal"}, "optimizer": {"kind": "adagrad"}}
TABLES = {
    "user": {},
    "item": {"dim": 9, "optimizer": {"kind": "adam", "lr": 0.1}},
    "a.b/é": {"dim": 2, "dtype": "bfloat16", "seed": 5, "optimizer": {"kind": "sgd", "lr": 0.5}},
    "User": {},
}
ONES = np.ones((1, 4), np.float32)


def config(folder, tables=TABLES):
    return tiny(folder, name="shop", host={"rows": 48}, tables=tables) | DEFAULTS


@pytest.fixture
def group(tmp_path):
    with Collection(config(tmp_path / "group")) as opened:
        yield opened


@pytest.fixture
def alone():
    return {name: Table(DEFAULTS | own | {"name": name}) for name, own in TABLES.items()}


def everything(tables):
    return {name: (contents(tables[name]), tables[name].step) for name in tables}


def train(group, seed=0):
    random = np.random.default_rng(seed)
    keys = random.integers(-60, 60, 50)
    group.apply_gradients({n: (keys, random.normal(size=(50, group[n].dim))) for n in group})


def test_it_lists_its_tables_in_the_configs_order(group):
    assert list(group) == list(TABLES) and len(group) == 4
    assert "User" in group and "USER" not in group
    item = group["item"]
    assert isinstance(item, Table) and item is group["item"]
    assert (item.name, item.dim, item.slots) == ("item", 9, {"m": 9, "v": 9})
    assert repr(group) == "<embertier.Collection 'shop': 4 tables, host > ssd>"
    with Collection(group.config | {"ssd": None}) as twin:
        assert twin.config["tables"] == group.config["tables"]
    with pytest.raises(KeyError, match="did you mean 'item'"):
        group["items"]


def test_a_path_and_text_open_it_and_a_tables_config_does_not(tmp_path):
    (tmp_path / "shop.toml").write_text("[tables.a]\ndim = 3")
    for source in (tmp_path / "shop.toml", "tables.a.dim = 3"):
        assert Collection(source)["a"].dim == 3
        with pytest.raises(ValueError, match="Collection"):
            Table(source)
    with pytest.raises(ValueError, match="tables"):
        Collection({"dim": 3})


def test_each_table_equals_the_same_table_alone(group, alone):
    random = np.random.default_rng(0)
    for turn in range(30):
        names = [str(name) for name in random.permutation(list(group))[: turn % 5]]
        keys = {name: random.integers(-60, 60, (random.integers(8), 3)) for name in names}
        group.prefetch(keys).wait()
        rows = group.lookup(keys)
        assert list(rows) == names
        rates = dict.fromkeys(names[:1], 0.25)
        steps = {name: group[name].step + 3 for name in names[:2]} if turn % 2 else {}
        group.apply_gradients({name: (keys[name], rows[name]) for name in names}, rates, steps)
        for name in names:
            assert_array_equal(rows[name], alone[name].lookup(keys[name]), strict=True)
            alone[name].apply_gradients(keys[name], rows[name], rates.get(name), steps.get(name))
    assert everything(group) == everything(alone)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("form", ["default", "names", "name array", "index array"])
def test_pooled_features_equal_those_of_the_tables_alone(group, alone, combiner, form):
    names = list(group) if form == "default" else ["item", "user", "a.b/é", "item"]
    forms = {"names": names, "name array": np.array(names), "index array": np.array([1, 0, 2, 1])}
    random, samples = np.random.default_rng(1), 5
    for _ in range(4):
        lengths = random.integers(0, 4, len(names) * samples)
        offsets = np.concatenate([[0], lengths.cumsum()])
        keys, weights = random.integers(0, 40, offsets[-1]), random.random(offsets[-1])
        pooled = group.lookup_pooled(keys, offsets, combiner, weights, tables=forms.get(form))
        group.apply_pooled_gradients(
            keys, offsets, pooled, combiner, weights, lr=0.3, tables=forms.get(form)
        )
        parts = np.split(pooled, np.cumsum([alone[name].dim for name in names])[:-1], axis=1)
        for name in dict.fromkeys(names):
            is_own = np.repeat(np.array(names) == name, samples)
            own = np.repeat(is_own, lengths)
            bags = keys[own], np.concatenate([[0], lengths[is_own].cumsum()])
            rows = np.concatenate([parts[i] for i, each in enumerate(names) if each == name])
            assert_array_equal(rows, alone[name].lookup_pooled(*bags, combiner, weights[own]))
            alone[name].apply_pooled_gradients(*bags, rows, combiner, weights[own], lr=0.3)
    assert everything(group) == everything(alone)


def test_features_of_one_table_are_one_batch_in_the_flat_forms(group, alone):
    batch = np.array([1, 2, 3, 1]), np.array([0, 1, 3, 0]), np.array([2, 1, 0, 1])
    group._prefetch_flat(*batch).wait()
    rows = group._lookup_flat(*batch)
    user, item = alone["user"].lookup([1, 2, 1]), alone["item"].lookup([3])
    assert_array_equal(rows, np.concatenate([user[:2], item, user[2]], axis=None))
    group._apply_flat(*batch, rows, 0.5, None)
    for name, keys, grads in [("user", [1, 2, 1], user), ("item", [3], item), ("User", [], [])]:
        alone[name].apply_gradients(keys, grads, 0.5)
    assert everything(group) == everything(alone)


def test_every_call_takes_no_keys(group):
    assert group.lookup({}) == {}
    assert group.lookup({"item": []})["item"].shape == (0, 9)
    assert group.lookup_pooled([], [0]).shape == (0, 19)
    assert_array_equal(group.lookup_pooled([], [0] * 5), np.zeros((1, 19)))
    group.prefetch({}).wait()
    group.apply_gradients({})
    group.apply_gradients({"item": ([], [])})
    group.apply_pooled_gradients([], [0], [], tables=["user", "item"])
    assert [group[name].step for name in group] == [1, 2, 0, 0]


def test_out_is_filled_in_place(group):
    keys = {"user": [1, 2], "item": 3}
    out = {"item": np.empty(9, np.float32), "user": np.empty((2, 4), np.float32)}
    for name, rows in group.lookup(keys, out=out).items():
        assert rows is out[name]
        assert_array_equal(rows, group[name].lookup(keys[name]))
    pooled = np.empty((2, 4), np.float32)
    assert group.lookup_pooled([1, 2], [0, 1, 2], tables=["user"], out=pooled) is pooled
    assert_array_equal(pooled, out["user"])


def then_item(keys, grads):
    return lambda group: group.apply_gradients({"user": ([1], ONES), "item": (keys, grads)})


def user_step(**options):
    return lambda group: group.apply_gradients({"user": ([1], ONES)}, **options)


BAD_CALLS = [
    (TypeError, "dict by table name", lambda g: g.lookup([1])),
    (TypeError, "dict by table name", lambda g: g.apply_gradients([1])),
    (ValueError, "no table 'x'; it has 'user', 'item'", lambda g: g.prefetch({"x": [1]})),
    (TypeError, "table 'item': .*keys", then_item([1.5], np.ones((1, 9)))),
    (ValueError, "table 'item': grads has shape", then_item([1], ONES)),
    (TypeError, "table 'user': .* pair", lambda g: g.apply_gradients({"user": np.ones((2, 4))})),
    (ValueError, "no table 'users'", user_step(lr={"users": 1})),
    (TypeError, "table 'user': lr", user_step(lr={"user": "1"})),
    (TypeError, "table 'user': step", user_step(step={"user": 1.5})),
    (ValueError, "user.*lr", user_step(lr={"user": float("nan")})),
    (ValueError, "user.*step", user_step(step={"user": -1})),
    (ValueError, "skip", user_step(skip=[True, False])),
    (ValueError, "table 'user' must be in both", lambda g: g.lookup({"user": [1]}, out={})),
    (ValueError, "table 'item': out", lambda g: g.lookup({"item": [1]}, out={"item": ONES})),
    (ValueError, r"4 \* B \+ 1", lambda g: g.lookup_pooled([1], [0, 1])),
    (ValueError, "offsets", lambda g: g.apply_pooled_gradients([1], [0, 2], ONES, tables=["user"])),
    (ValueError, "grads", lambda g: g.apply_pooled_gradients([1], [0, 1], ONES, tables=["item"])),
    (TypeError, "list of names", lambda g: g.lookup_pooled([1], [0, 1], tables="user")),
    (ValueError, "at least one", lambda g: g.lookup_pooled([], [0], tables=[])),
    (ValueError, "table -1", lambda g: g.lookup_pooled([1], [0, 1], tables=np.array([-1]))),
    (TypeError, "integers", lambda g: g.lookup_pooled([1], [0, 1], tables=np.array([0.0]))),
    (ValueError, "names table 4", lambda g: g._lookup_flat([1], [4], [1])),
    (ValueError, '"item" has a count of -1', lambda g: g._lookup_flat([1], [1, 0], [-1, 2])),
    (ValueError, "add up to 0", lambda g: g._prefetch_flat([1], [0], [0])),
    (ValueError, "each feature", lambda g: g._apply_flat([1], [0], [1, 0], ONES[0])),
    (TypeError, "collection 'shop' cannot be pickled", pickle.dumps),
    (TypeError, "copied", copy.copy),
    (embertier.Error, "collection", lambda g: g["user"].commit()),
    (embertier.Error, "collection", lambda g: g["user"].rollback(1)),
    (embertier.Error, "collection", lambda g: g["user"].close()),
]


def test_bad_arguments_are_named_and_change_nothing(group):
    train(group)
    before = everything(group)
    for kind, words, call in BAD_CALLS:
        with pytest.raises(kind, match=words):
            call(group)
    assert everything(group) == before


@pytest.mark.parametrize("pooled", [False, True])
def test_skip_completes_a_gradient_call_that_failed(pooled):
    keys, others = np.arange(20), np.arange(100, 150)
    settings = {"dim": 4, "host": {"rows": 64}, "optimizer": {"kind": "sgd", "lr": 1}}
    group = Collection(settings | {"tables": {"a": {}, "b": {}}})

    def apply(**options):
        if pooled:
            group.apply_pooled_gradients([keys, keys], [0, 20, 40], np.ones((1, 8)), **options)
        else:
            group.apply_gradients(dict.fromkeys("ab", (keys, np.ones((20, 4)))), **options)

    group["b"].lookup([*range(5), *others], insert=True)
    with pytest.raises(embertier.Error) as caught:
        apply(step={"a": 1, "b": 7})
    applied = caught.value.applied
    assert_array_equal(applied.reshape(2, 20), [group[n].lookup(keys)[:, 0] < 0 for n in "ab"])
    group["b"].erase(others)
    apply(step={"a": 1, "b": 7}, skip=applied)
    for name, step in (("a", 1), ("b", 7)):
        assert contents(group[name]) == {key: ([-1] * 4, {}, step) for key in range(20)}


def test_all_tables_return_to_one_commit(tmp_path, caplog):
    with pytest.raises(ZeroDivisionError), Collection(config(tmp_path)) as group:
        train(group)
        first, before = group.commit("first"), everything(group)
        train(group, seed=1)
        group.commit()
        group.rollback(first)
        assert (group.commits(), everything(group)) == ([(first, 1, "first")], before)
        train(group, seed=2)
        group.flush()
        raise ZeroDivisionError
    assert "collection 'shop' closes without a commit" in caplog.text
    with Collection(config(tmp_path)) as group:
        assert everything(group) == before


def test_a_table_that_the_config_lacks_stays_until_it_is_dropped(tmp_path):
    with Collection(config(tmp_path)) as group:
        train(group)
        before = everything(group)
    with Collection(config(tmp_path, {"new": {}, "user": {}})) as group:
        assert everything(group) == {"new": ({}, 0), "user": before["user"]}
        group.drop("item")
    with Collection(config(tmp_path)) as group:
        assert everything(group) == before | {"item": ({}, 0)}


def test_a_snapshot_loads_whole_by_table_and_without_state(group, alone, tmp_path):
    train(group)
    group.save(tmp_path / "full")
    alone["item"].load(tmp_path / "full/item")
    assert contents(alone["item"]) == contents(group["item"])
    train(group, seed=1)
    group.save(tmp_path / "delta", delta=True)
    twin = Collection(DEFAULTS | {"tables": TABLES})
    other = Collection(DEFAULTS | {"tables": TABLES | {"item": {"dim": 9}}})
    for folder in ("full", "delta"):
        twin.load(tmp_path / folder)
        other.load(tmp_path / folder, state=False)
    assert everything(twin) == everything(group)
    assert_array_equal(other["item"].lookup(range(60)), group["item"].lookup(range(60)))


def test_stats_are_for_the_whole_and_by_table(group):
    group.apply_gradients({"user": ([1, 2], np.ones((2, 4))), "a.b/é": ([1], [[np.nan, 0]])})
    group.lookup({"user": [1, 1, 5]})
    stats = group.stats()
    assert (stats["rows"], list(stats["tables"])) == (3, list(TABLES))
    user = stats["tables"]["user"]
    assert (user["rows"], user["step"], user["keys_looked_up"]) == (2, 1, 3)
    assert stats["tables"]["a.b/é"]["nonfinite_gradients"] == 1
    plain = Table({"dim": 1})
    assert "tables" not in plain.stats() and "_table_" not in embertier.to_prometheus(plain)
    lines = embertier.to_prometheus([group, plain]).splitlines()
    assert 'embertier_rows{table="shop",shard="0"} 3' in lines
    assert 'embertier_table_rows{collection="shop",table="a.b/é",shard="0"} 1' in lines
    assert len(set(lines)) == len(lines)
    assert 'table="item"' in embertier.to_prometheus(group)


def test_a_table_keeps_the_collection_open_and_no_longer(tmp_path):
    gc.disable()
    try:
        user = Collection(config(tmp_path))["user"]
        user.upsert([1], ONES)
        assert_array_equal(user.lookup([1]), ONES)
        del user
        Collection(config(tmp_path)).close()  # The directory is not locked.
    finally:
        gc.enable()


def test_the_c_handle_of_a_table_can_outlive_the_collection():
    library = ctypes.CDLL(str(_paths.library_path()))
    group = Collection(DEFAULTS | {"tables": TABLES})
    assert library.embertier_collection_table_count(ctypes.c_void_p(group._c_handle())) == 4
    group["item"].step = 7
    handle = ctypes.c_void_p(group["item"]._c_handle())
    library.embertier_retain(handle)
    del group
    assert library.embertier_step(handle) == 7
    library.embertier_release(handle)


def cost_of_a_step(count):
    """The Python lines that a flat and a pooled step run, and the bytes that they allocate."""
    group = Collection(DEFAULTS | {"tables": {f"t{i}": {} for i in range(count)}})
    keys, offsets = np.arange(200_000) % 10, np.arange(200_001)
    tables, counts = np.arange(count), np.full(count, 200_000 // count)
    rows = np.empty(800_000, np.float32)
    pooled, lines = rows.reshape(-1, 4 * count), []

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    for watched in (False, True):  # The first fills the interpreter's caches.
        tracemalloc.start()
        sys.settrace(trace if watched else None)
        group._lookup_flat(keys, tables, counts, out=rows)
        group._apply_flat(keys, tables, counts, rows)
        group.lookup_pooled(keys, offsets, out=pooled)
        group.apply_pooled_gradients(keys, offsets, pooled, tables=tables)
        sys.settrace(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return len(lines), peak


def test_a_step_copies_nothing_and_runs_no_python_for_each_table():
    (few_lines, _), (many_lines, allocated) = cost_of_a_step(2), cost_of_a_step(4000)
    assert few_lines == many_lines
    assert allocated < 100_000


def test_ctrl_c_cancels_a_save_and_a_forked_child_is_refused(tmp_path):
    code = """
        import _thread, functools, operator, os, signal, sys, time
        import numpy as np, embertier
        group = embertier.Collection({"dim": 4, "tables": {"a": {}, "b": {}}})
        group["b"].upsert(np.arange(1000), np.ones((1000, 4)))
        if (child := os.fork()) == 0:
            try:
                group.lookup({"a": [1]})
            except embertier.Error as error:
                sys.exit(0 if "fork" in str(error) else 2)
            sys.exit(1)
        assert os.waitpid(child, 0)[1] == 0

        signal.signal(signal.SIGINT, signal.default_int_handler)
        time.sleep(0.1)  # Signals are polled only so often.
        save = functools.partial(group._native.save, os.fsencode(sys.argv[1]), False, b"")
        try:
            list(map(operator.call, [_thread.interrupt_main, save]))  # No bytecode in between.
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_code(code, tmp_path).stdout == "interrupted\n"
    assert not (tmp_path / "b/manifest.json").exists()


def test_added_tables_train_as_if_the_config_had_them(group, tmp_path):
    with Collection(config(tmp_path / "grown", {"user": {}})) as grown:
        user = grown["user"]
        assert list(grown.config["tables"]) == ["user"]
        for name, own in list(TABLES.items())[1:]:
            assert grown.add(name, own) is grown[name]
        assert grown["user"] is user
        assert grown.config["tables"] == group.config["tables"]
        for each in (group, grown):
            train(each)
        assert everything(grown) == everything(group)
        with pytest.raises(embertier.Error, match='already has a table "item"'):
            grown.add("item")
        with pytest.raises(ValueError, match="dim"):
            grown.add("wide", {"dim": -1})
        assert list(grown) == list(TABLES)
