"""Text ids, erasing old rows, and Prometheus text."""

import numpy as np
import pytest
import tensorflow as tf
from keras_support import RANDOM, assert_close, config, ids, keras, push, sgd

import embertier
from embertier import hash_ids
from embertier.keras import Collection, Embedding, EmbeddingCollection, PooledEmbedding, Table

BAGS = [["tea", "東京", "tea"], [], ["a\0b", "x" * 300]]
FORMS = {
    "dense": lambda ragged: ragged[::2, :2].to_tensor(),
    "ragged": lambda ragged: ragged,
    "sparse": lambda ragged: ragged.to_sparse(),
}


def values(result):
    return result.flat_values if isinstance(result, tf.RaggedTensor) else result


@pytest.mark.parametrize("form", FORMS)
def test_strings_read_and_train_the_rows_of_their_keys(form):
    texts = tf.ragged.constant(BAGS)
    keys = texts.with_flat_values(hash_ids([text for bag in BAGS for text in bag]))
    texts, keys = FORMS[form](texts), FORMS[form](keys)
    for kind in (Embedding, PooledEmbedding):
        layer, twin = kind(config(initializer=RANDOM)), kind(config(initializer=RANDOM))
        before = values(layer(texts))
        push(sgd(), layer, texts)
        push(sgd(), twin, keys)
        after = values(tf.function(layer, autograph=False)(texts))
        np.testing.assert_array_equal(after, values(twin(keys)))
        assert np.any(after != before) and layer.table.size() == twin.table.size() == 4


def test_a_table_takes_text_in_lists_and_arrays():
    table = Table(config())
    table.upsert(["tea", "milk"], [[1, 2], [3, 4]])
    table.erase(np.array([b"milk"], object))
    assert table.export()[0].numpy().tolist() == hash_ids(["tea"]).tolist()
    assert_close(table.lookup(np.array([["tea"]])), [[[1, 2]]])
    with pytest.raises(ValueError, match=r"strings\[1\] is missing"):
        table.lookup(["tea", np.nan])


def test_the_empty_string_pads_text_as_zero_pads_numbers():
    layer = EmbeddingCollection(
        config(initializer=RANDOM, tables={"words": {}}),
        features={"text": "words", "number": "words"},
        combiner="mean",
        padding_idx=0,
    )
    table = layer.collection["words"]
    expected = table.lookup(["tea"])
    padded = tf.constant([["tea", "", ""]])
    pooled = layer({"text": padded, "number": ids([[hash_ids("tea").item(), 0]])})
    assert_close(pooled["text"], expected)
    assert_close(pooled["number"], expected)

    inputs = keras.Input((None,), dtype="string")
    rows = Embedding(table, mask_zero=True)(inputs)
    assert_close(keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(rows))(padded), expected)


def test_a_model_fits_strings_and_serves_them(tmp_path):
    layer = PooledEmbedding(config())
    inputs = keras.Input((2,), dtype="string")
    model = keras.Model(inputs, layer(inputs))
    model.compile(sgd(), loss="mse")
    texts = [["tea", "milk"]]
    model.fit(tf.constant(texts), np.ones((1, 2)), verbose=0)
    assert_close(layer.table.lookup(hash_ids(texts)), np.ones((1, 2, 2)))

    model.export(str(tmp_path / "dense"))
    exported = tf.saved_model.load(str(tmp_path / "dense"))
    assert_close(exported.serve(tf.constant(texts)), [[2, 2]])

    module = tf.Module()
    module.layer = layer
    module.serve = tf.function(lambda bags: layer(bags), autograph=False)
    forms = [
        form(tf.ragged.constant([["tea", "milk"], [], ["new", "tea"]])) for form in FORMS.values()
    ]
    expected = [module.serve(each) for each in forms]
    tf.saved_model.save(module, str(tmp_path / "any"))
    served = tf.saved_model.load(str(tmp_path / "any"))
    for each, rows in zip(forms, expected, strict=True):
        assert_close(served.serve(each), rows)
        assert_close(rows[-1], [1, 1])


def test_old_rows_are_erased_from_one_table_and_counted():
    group = Collection(config(tables={"a": {}, "b": {}}))
    group["a"].upsert([1], [[1, 1]])
    layer, optimizer = Embedding(group["b"]), sgd()
    for keys in ([1, 2], [3], [4]):
        push(optimizer, layer, ids(keys))
    table = layer.table
    assert table.erase_older_than(2) == 2
    assert tf.function(lambda: table.erase_older_than(table.step()), autograph=False)() == 1
    assert table.export()[0].numpy().tolist() == [4] and group["a"].size() == 1
    with pytest.raises(TypeError, match="step must be an integer"):
        table.erase_older_than(1.5)


def test_prometheus_text_takes_tables_of_both_kinds():
    group, table = Collection(config(name="shop", tables={"a": {}})), Table(config())
    group["a"].upsert([1, 2], [[1, 1], [1, 1]])
    with embertier.Table(config()) as plain:
        assert embertier.to_prometheus(table) == embertier.to_prometheus(plain)
        lines = embertier.to_prometheus([group, table, plain]).splitlines()
    assert 'embertier_table_rows{collection="shop",table="a",shard="0"} 2' in lines
    assert 'embertier_rows{table="ids",shard="0",duplicate="1"} 0' in lines
    assert 'embertier_rows{table="a",shard="0"} 2' in embertier.to_prometheus(group["a"])


def test_a_fused_table_admits_and_expires():
    rules = {"admission": {"min_count": 2}, "expiry": {"after_steps": 1, "every_steps": 1}}
    layer, optimizer = Embedding(config(**rules)), sgd()
    for keys in ([1, 1, 2], [1, 3], [3]):
        push(optimizer, layer, ids(keys))
    assert layer(ids([1, 2, 3]))[:, 0].numpy().tolist() == [-1, 0, -1]
    push(optimizer, layer, ids([2]))
    assert layer(ids([1, 2, 3]))[:, 0].numpy().tolist() == [0, 0, -1]


def test_an_external_optimizer_would_bypass_the_rules_and_is_refused():
    layer = Embedding(
        config(embertier.keras.optimizer_config("rmsprop"), admission={"min_count": 2})
    )
    with pytest.raises(ValueError, match="fused"):
        push(embertier.keras.Optimizer("rmsprop"), layer, ids([1]))
