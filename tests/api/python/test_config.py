import numpy as np
import pytest

import embertier
from embertier import Table, _config


def test_a_path_a_dict_and_text_mean_the_same(tmp_path):
    text = 'dim = 3\n[optimizer]\nkind = "sgd"\nlr = 0.5\n'
    file = tmp_path / "lr=0.5.toml"
    file.write_text(text)
    as_dict = {"dim": np.int64(3), "optimizer": {"kind": "sgd", "lr": np.float32(0.5)}, "ssd": None}
    configs = [Table(source).config for source in (file, str(file), text, as_dict)]
    assert configs == [configs[0]] * 4
    assert Table("dim = 3").dim == 3


def test_an_open_tables_config_opens_an_equal_table():
    first = Table({"name": "items", "dim": 3, "initializer": {"kind": "uniform"}})
    second = Table(first.config)
    assert second.config == first.config
    assert second.lookup([1]).tolist() == first.lookup([1]).tolist()
    first.config["dim"] = 9
    assert first.config["dim"] == 3


def test_text_in_a_dict_stays_text(tmp_path):
    folder = tmp_path / 'a "b" \\ \n dim = 9 # é😀'
    with Table({"dim": 1, "ssd": {"path": folder}}) as table:
        assert table.config["ssd"]["path"] == str(folder)
    assert folder.is_dir()


def test_a_name_and_a_seed_may_be_anything():
    table = Table({"name": "a$${b}", "dim": 1, "seed": 2**64 - 1})
    for each in (table, Table(table.config)):
        assert (each.name, int(each.config["seed"]) % 2**64) == ("a${b}", 2**64 - 1)


def test_an_override_replaces_a_key_however_that_is_spelled():
    shard = {"rank": 1, "count": 2}
    assert _config.to_dict({"dim": 1, "Shard": {"Count": 1}}, shard=shard)["shard"] == shard


def test_overrides_merge_and_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/t.toml").write_text('dim = 2\n[gpu]\nrows = 8\n[ssd]\npath = "rows"\n')
    config = _config.to_dict(
        "conf/t.toml", shard={"rank": 1, "count": 2}, ssd={"keep_commits": 3}, gpu=None
    )
    assert config["shard"] == {"rank": 1, "count": 2}
    assert config["ssd"]["path"] == str(tmp_path / "conf/rows")
    assert config["ssd"]["keep_commits"] == 3
    assert "gpu" not in config
    assert _config.to_dict({"dim": 1, "ssd": {"path": "x"}})["ssd"]["path"] == str(tmp_path / "x")


def test_tables_keep_their_order_and_their_names():
    names = ["z", "user-id", "user_id", "a.b", 'q"\\\n', "${HOME}", "é😀", "A", "a"]
    config = {"tables": dict.fromkeys(names), "dim": 1}
    assert list(_config.to_dict(config)["tables"]) == names
    changed = _config.to_dict(config, tables={"z": None, "a": {"dim": 2}})["tables"]
    assert list(changed) == names[1:] and changed["a"] == {"dim": 2}


def test_a_dict_may_have_the_most_tables():
    tables = {f"model.{i}": {"optimizer": {"kind": "sgd", "lr": 0.5}} for i in range(8192, 0, -1)}
    assert list(_config.to_dict({"dim": 1, "tables": tables})["tables"]) == list(tables)
    with pytest.raises(ValueError, match="at most 8192 tables"):
        _config.to_toml({"dim": 1, "tables": tables | {"more": {}}})


def test_bad_configs_name_the_fault(tmp_path):
    with pytest.raises(ValueError, match="capacity"):
        Table({"dim": 1, "host": {"capacty": "1GiB"}})
    with pytest.raises(TypeError, match="'dim'"):
        Table({"dim": object()})
    with pytest.raises(TypeError, match="a path, a dict or TOML text"):
        Table(64)
    with pytest.raises(embertier.Error, match="absent.toml"):
        Table(tmp_path / "absent.toml")
