"""EmbeddingCollection and Collection, in one process."""

import copy
import gc
import time
import warnings

import numpy as np
import pytest
import tensorflow as tf
from collection_support import (
    FEATURES,
    TABLES,
    Separate,
    alone_config,
    assert_same_bits,
    bits,
    group_config,
    loss_of,
    many_tables,
    mixed_batch,
    op_counts,
    push_all,
    rmsprop,
    step,
    tables_of,
    together,
    trained,
)
from keras_support import (
    LEGACY,
    PLAIN_ADAGRAD,
    assert_close,
    config,
    contents,
    descend,
    ids,
    keras,
    only_keras_3,
    only_tf_keras,
    sgd,
)

import embertier
from embertier.keras import (
    Collection,
    Embedding,
    EmbeddingCollection,
    Optimizer,
    PooledEmbedding,
    _ops,
)

ops = _ops.ops

OPTIONS = [{}, {"clipnorm": 0.5}, {"clipvalue": 0.1}, {"global_clipnorm": 0.5}]
if not LEGACY:
    OPTIONS += [{"gradient_accumulation_steps": 2}, {"loss_scale_factor": 8.0}]


def plain_group(**tables):
    """Rows start at zeros, and `contents` shows the sum of a step's gradients as its square."""
    return config(PLAIN_ADAGRAD, name="model", tables=tables or {"a": {}, "b": {}})


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "".join(options) or "plain")
def test_each_table_trains_to_the_bits_of_a_layer_of_its_own(options):
    layers = [trained(layer, range(4), **options) for layer in (together(), Separate())]
    assert_same_bits(*layers)
    ours, expected = (layer(*mixed_batch(9)) for layer in layers)
    for name in FEATURES:
        np.testing.assert_array_equal(ours[name], expected[name])


def test_a_function_and_the_layers_of_single_tables_give_those_bits_too():
    assert_same_bits(trained(Separate(embertier.Collection(group_config()))), trained(Separate()))
    layers = together(), Separate()  # Both traced, since a graph rounds otherwise than eager ops.
    for layer in layers:
        optimizer = Optimizer(rmsprop())
        optimizer.build(layer.trainable_variables)
        tf.function(step, autograph=False)(optimizer, layer, *mixed_batch(0))
        step(optimizer, layer, *mixed_batch(1))
    assert_same_bits(*layers)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_features_reads_as_single_layers_do(seed):
    random = np.random.default_rng(seed)
    group = Collection(many_tables(4))
    features = {f"f{index}": f"t{random.integers(4)}" for index in range(12)}
    combiners = {name: [None, "sum", "mean"][random.integers(3)] for name in features}
    inputs = {}
    for name in features:
        dense = ids(random.integers(-2, 3, [random.integers(1, 3), 2, 3][: random.integers(2, 4)]))
        forms = [dense, tf.sparse.from_dense(dense), tf.ragged.boolean_mask(dense, dense > 0)]
        inputs[name] = forms[random.integers(3)]
    outputs = EmbeddingCollection(group, features, combiners, padding_idx=1)(inputs)
    for name, combiner in combiners.items():
        table = group[features[name]]
        single = PooledEmbedding(table, combiner, padding_idx=1) if combiner else Embedding(table)
        ours, expected = outputs[name], single(inputs[name])
        assert type(ours) is type(expected)
        parts = (tf.nest.flatten(each, expand_composites=True) for each in (ours, expected))
        for pair in zip(*parts, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


def test_a_step_is_one_op_forward_and_one_backward():
    layer, optimizer = EmbeddingCollection(many_tables(20), combiner="sum"), sgd()
    optimizer.build(layer.trainable_variables)
    counts = op_counts(lambda: push_all(optimizer, layer, ids([[1, 2]])))
    stateful = {
        name: count
        for name, count in counts.items()
        if name.startswith("Embertier") and tf.Graph().op_def_for_type(name).is_stateful
    }
    assert stateful == {"EmbertierLookupFeatures": 1, "EmbertierApplyFeatures": 1}


def test_a_shared_table_gets_one_summed_update_and_an_unused_one_none():
    group = embertier.Collection(plain_group())
    layer = EmbeddingCollection(group, {"x": "a", "unused": "a", "y": "a", "z": "b"})
    beside = Embedding(group["a"])

    def loss():
        rows = layer({"x": ids([5]), "y": ids([5]), "unused": ids([6]), "z": ids([7])})
        return rows["x"] + 2 * rows["y"] + 4 * beside(ids([5]))

    optimizer, variables = sgd(), layer.trainable_variables + beside.trainable_variables
    descend(optimizer, variables, loss)
    assert (contents(group["a"]), group["a"].step) == ({5: (-1, 49)}, 1)
    tf.function(lambda: descend(optimizer, variables, loss), autograph=False)()
    assert (contents(group["a"])[5][1], len(group["a"]), group["a"].step) == (98, 1, 2)
    assert (len(group["b"]), group["b"].step) == (0, 0)


def test_a_call_may_have_some_of_the_features_and_masks_reach_the_next_layer():
    layer = EmbeddingCollection(many_tables(3), combiner={"t2": "sum"}, mask_zero=True)
    inputs = {name: keras.Input((None,), dtype="int64") for name in ("t1", "t2")}
    rows = layer(inputs)
    assert {name: tuple(each.shape) for name, each in rows.items()} == {
        "t1": (None, None, 2),
        "t2": (None, 3),
    }
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(rows["t1"]))
    keys = ids([[5, 0, 0]])
    assert_close(model({"t1": keys, "t2": keys}), layer.collection.lookup({"t1": [5]})["t1"])


def test_fit_under_mixed_float16_uses_unscaled_gradients():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        layer = EmbeddingCollection(config(name="model", tables={"a": {}, "b": {}}))
        inputs = {name: keras.Input((), dtype="int64") for name in "ab"}
        rows = layer(inputs)
        model = keras.Model(inputs, rows["a"] - rows["b"])
        model.compile(sgd(), loss="mse")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert rows["a"].dtype == "float16"
    model.fit({"a": np.int64([9]), "b": np.int64([8])}, np.float32([[0.5, 0.25]]), verbose=0)
    rows = layer.collection.lookup({"a": 9, "b": 8})
    assert [rows[name].numpy().tolist() for name in "ab"] == [[0.5, 0.25], [-0.5, -0.25]]


def test_a_table_with_no_rule_is_frozen_beside_the_others():
    bare = {**plain_group(a={"optimizer": {"kind": "sgd"}}, b={}), "optimizer": None}
    with pytest.warns(UserWarning, match=r"no \[optimizer\] for Embertier table 'b'"):
        EmbeddingCollection(bare)
    layer = EmbeddingCollection(plain_group(a={}, b={"optimizer": {"kind": "none"}}))
    layer.set_weights([np.zeros((1, 2)), np.ones((2, 2))])
    push_all(sgd(), layer, ids([1]))
    assert [layer.collection[name].lookup(1)[0] for name in "ab"] == [-1, 1]
    with pytest.raises(ValueError, match="table 'a' .*has no .optimizer."):
        push_all(sgd(), EmbeddingCollection({**plain_group(), "optimizer": None}), ids([1]))


def test_many_tables_share_one_short_warning():
    with pytest.warns(UserWarning, match="'t1' and 28 other tables have no") as caught:
        EmbeddingCollection({**many_tables(30), "initializer": None})
    assert len(caught) == 1


def test_bad_arguments_name_the_feature_or_the_table():
    group = Collection(plain_group())
    layer = EmbeddingCollection(group, {"x": "a", "y": "b"}, {"y": "sum"})
    bag = ids([[1]])
    for call, words in [
        (lambda: layer({"xx": bag}), "no feature 'xx'; did you mean 'x'"),
        (lambda: layer(bag), "takes a dict"),
        (lambda: layer({"x": tf.constant([1.0])}), "feature 'x': ids must be integers"),
        (lambda: layer({"y": ids([1])}), "feature 'y': ids need a batch axis"),
        (lambda: layer({"x": bag}, weights={"x": bag}), "feature 'x': weights are for pooling"),
        (lambda: layer({"x": bag}, weights={"y": bag}), "feature 'y' has weights and no ids"),
        (lambda: layer({"y": bag}, weights={"y": tf.ones([1, 2])}), "feature 'y': weights must"),
        (lambda: layer.set_weights([np.ones((1, 2)), np.ones((1, 3))]), "'b' has dim 2"),
        (lambda: EmbeddingCollection(group, {"x": "c"}), "feature 'x': .* no table 'c'"),
        (lambda: EmbeddingCollection(group, ["a"]), "features must be a dict"),
        (lambda: EmbeddingCollection(group, combiner="max"), "feature 'a': combiner must be"),
        (lambda: EmbeddingCollection(group, combiner={"c": "sum"}), "'c', which is not a feature"),
        (lambda: EmbeddingCollection(group, padding_idx=0), "no feature has a combiner"),
        (lambda: EmbeddingCollection(config()), "a table, not a collection"),
        (lambda: Embedding(plain_group()), "a collection, not a table"),
        (lambda: Embedding(group), "pass one of its tables"),
        (lambda: group.lookup({"c": [1]}), "no table 'c'"),
        (lambda: push_all(keras.optimizers.SGD(), layer, bag), "cannot train .* table '[ab]'"),
        (group["a"].commit, "collection"),
    ]:
        with pytest.raises((TypeError, ValueError, tf.errors.OpError), match=words):
            call()
    assert (group.size(), group.step()) == (0, 0)


@pytest.mark.parametrize("shards", [1, 3])
def test_parcels_bring_each_key_and_row_to_its_owner(shards):
    random = np.random.default_rng(shards)
    layout = {"tables": [2, 0, 1], "dims": [3, 1, 2]}
    keys = [random.integers(-(2**63), 2**63 - 1, count) for count in (9, 0, 5)]
    shapes = zip(map(len, keys), layout["dims"], strict=True)
    rows = [random.random(shape, np.float32) for shape in shapes]
    parcels, _ = ops.embertier_pack(keys, rows, shards=shards, **layout)
    for shard in range(shards):
        twice = tf.stack([parcels[shard]] * 2)
        received = zip(*ops.embertier_unpack(twice, N=3, M=3, **layout), keys, rows, strict=True)
        for got_keys, got_rows, sent_keys, sent_rows in received:
            owned = np.tile(np.flatnonzero(embertier.shard_of(sent_keys, shards) == shard), 2)
            np.testing.assert_array_equal(got_keys, sent_keys[owned])
            np.testing.assert_array_equal(got_rows, sent_rows[owned])
    for message, tables in [(parcels, [2, 1, 0]), (parcels[:, :-1], layout["tables"])]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="ids of other tables"):
            ops.embertier_unpack(message, N=3, M=3, tables=tables, dims=layout["dims"])


def test_one_commit_and_one_prefetch_cover_all_tables(tmp_path):
    on_ssd = group_config(ssd={"path": tmp_path})
    layer = trained(together(on_ssd))
    layer.collection.commit("two")
    for table in tables_of(layer).values():
        table.upsert([1], np.ones((1, table.dim)))
    layer.collection.commit("later")
    layer.collection.rollback("two")
    del layer, table
    gc.collect()

    layer = together(on_ssd)
    tf.function(layer.prefetch, autograph=False)(mixed_batch(0)[0])
    while not all(each["store_reads"] for each in layer.collection.stats()[0]["tables"].values()):
        time.sleep(0.01)
    expected = trained(Separate())
    assert_same_bits(layer, expected)
    assert layer.collection.size() == sum(each.size() for each in tables_of(expected).values())


# Saving.

DENSE_IDS = {name: np.arange(8).reshape(4, 2) * 2**40 - len(name) for name in FEATURES}


def make_model(layer=None):
    inputs = {name: keras.Input((2,), dtype="int64", name=name) for name in FEATURES}
    rows = (layer or together())(inputs)
    flat = keras.layers.Concatenate()([keras.layers.Flatten()(rows[name]) for name in FEATURES])
    model = keras.Model(inputs, keras.layers.Dense(1)(flat))
    model.compile(Optimizer(rmsprop()), loss="mse")
    model.optimizer.build(model.trainable_variables)
    return model


def train(model):
    descend(model.optimizer, model.trainable_variables, lambda: (model(DENSE_IDS) - 1) ** 2)
    return model


def embeddings_of(model):
    return next(each for each in model.layers if isinstance(each, EmbeddingCollection))


def through_checkpoint(model, folder):
    path = tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))
    (snapshot,) = (folder / "ckpt-Embertier.tables").iterdir()
    assert len(list(snapshot.glob("*/manifest.json"))) == len(TABLES)
    tf.train.Checkpoint(model=(fresh := make_model())).read(path).assert_existing_objects_matched()
    return fresh


def through_keras_file(model, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


def through_weights_file(model, folder):
    model.save_weights(str(folder / "model.weights.h5"))
    (fresh := make_model()).load_weights(str(folder / "model.weights.h5"))
    return fresh


@pytest.mark.parametrize("reload", [through_checkpoint, through_keras_file, through_weights_file])
def test_training_goes_on_exactly_after_saving_and_loading(reload, tmp_path):
    model = train(make_model())
    loaded = reload(model, tmp_path)
    assert list(embeddings_of(loaded).features.items()) == list(FEATURES.items())
    np.testing.assert_array_equal(train(loaded)(DENSE_IDS), train(model)(DENSE_IDS))
    assert_same_bits(embeddings_of(loaded), embeddings_of(model))


def test_layers_on_one_collection_share_it_in_a_copy_and_in_an_export(tmp_path):
    group = Collection(many_tables(3))
    keys = keras.Input((), dtype="int64")
    layers = EmbeddingCollection(group, {"x": "t0"}), Embedding(group["t0"]), Embedding(group["t2"])
    rows = [layers[0]({"x": keys})["x"], layers[1](keys), layers[2](keys)]
    model = keras.Model(keys, keras.layers.Concatenate()(rows))
    descend(sgd(), model.trainable_variables, lambda: model(ids([1])))
    twin = copy.deepcopy(model)
    first, second, third = (twin.get_layer(each.name) for each in layers)
    assert group is not first.collection is second.table.collection is third.table.collection
    model.export(str(tmp_path))
    assert len(list(tmp_path.glob("variables/*.tables/*"))) == 1
    served = tf.saved_model.load(tmp_path)
    for other in (twin, served.serve):
        np.testing.assert_array_equal(other(ids([1, 2])), model(ids([1, 2])))


@only_keras_3
def test_an_export_can_load_its_snapshot_into_tiers_of_its_own(tmp_path):
    model = train(make_model())
    group = embeddings_of(model).collection
    with pytest.raises(ValueError, match="has dim 9, and table 'user' has 4"):
        group.serve_from({"tables": {"user": {"dim": 9}}})
    reordered = {name: {} for name in reversed(TABLES)}
    group.serve_from(
        {"host": {"rows": 256}, "ssd": {"path": tmp_path / "rows"}, "tables": reordered}
    )
    model.export(str(tmp_path / "model"))
    served = tf.saved_model.load(tmp_path / "model")
    for inputs in (DENSE_IDS, {name: each + 1 for name, each in DENSE_IDS.items()}):
        np.testing.assert_allclose(served.serve(inputs), model(inputs), atol=1e-6)
    assert (tmp_path / "rows").is_dir()


@only_tf_keras
def test_tf_keras_reloads_its_savedmodel(tmp_path):
    model = train(make_model())
    model.save(tmp_path / "model")
    assert_same_bits(
        embeddings_of(keras.models.load_model(tmp_path / "model")), embeddings_of(model)
    )


class Holder(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.rows = layer
        self(mixed_batch(0)[0])

    def call(self, inputs):
        return loss_of(self.rows(inputs))


def test_what_separate_tables_saved_loads_into_a_collection(tmp_path):
    old = Holder(trained(Separate()))
    checkpoint = tf.train.Checkpoint(model=old).write(str(tmp_path / "ckpt"))
    old.save_weights(weights := str(tmp_path / "old.weights.h5"))
    with warnings.catch_warnings(action="ignore"):  # That the model has no config.
        old.get_config = dict
        old.save(archive := str(tmp_path / "old.keras"))

    restored, loaded = (Holder(Separate(Collection(group_config()))) for _ in range(2))
    tf.train.Checkpoint(model=restored).read(checkpoint)
    loaded.load_weights(weights)
    assert_same_bits(restored.rows, old.rows)
    assert_same_bits(loaded.rows, old.rows)
    for path in (checkpoint, weights, archive):
        layer = together()
        layer.collection.load_tables(path)
        assert_same_bits(layer, old.rows)
    with pytest.raises(ValueError, match="load_tables"):
        Holder(together()).load_weights(weights)


def test_loading_tables_by_name_says_what_does_not_fit(tmp_path):
    source = trained(Separate())
    for number, table in enumerate(tables_of(source).values()):
        table.save(tmp_path / str(number))
    grown = Collection(group_config({"new": {"dim": 2}, "user": {"dim": 4}}))
    with pytest.warns(UserWarning, match="no rows for Embertier table 'new'"):
        grown.load_tables(tmp_path, state=False)
    assert bits(grown["user"])[1] == bits(tables_of(source)["user"])[1]

    narrow = Collection(group_config({**TABLES, "Name": {"dim": 2}}))
    with pytest.raises(ValueError, match="'Name' has dim 2, and 3 in"):
        narrow.load_tables(tmp_path)
    assert narrow.size() == 0
    with pytest.raises(ValueError, match="holds no table of Embertier collection 'many'"):
        Collection(many_tables(1)).load_tables(tmp_path)
    embertier.Table(alone_config("user")).save(tmp_path / "another")
    with pytest.raises(ValueError, match="several different tables"):
        grown.load_tables(tmp_path)


def test_a_table_that_leaves_the_config_stays_until_it_is_dropped(tmp_path):
    def sizes_after(tables, change):
        group = Collection({**plain_group(**tables), "ssd": {"path": tmp_path}})
        change(group)
        sizes = [int(group[name].size()) for name in group]
        group.close()
        return sizes

    both = {"a": {}, "b": {}}
    sizes_after(both, lambda group: push_all(sgd(), EmbeddingCollection(group), ids([1, 2])))
    sizes_after({"b": {}}, len)
    assert sizes_after(both, len) == [2, 2]
    sizes_after({"b": {}}, lambda group: group.drop("a"))
    assert sizes_after(both, len) == [0, 2]
