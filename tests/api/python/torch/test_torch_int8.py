"""int8 rows beside PyTorch's, and what they cost a model."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import run_python

import embertier

EMULATED = {"gpu": {"rows": 64, "device": "emulated"}}


def awkward_rows(dim):
    random = torch.Generator().manual_seed(dim)
    normal = torch.randn(200, dim, generator=random)
    scales = 10.0 ** torch.linspace(-44, 36, 200, dtype=torch.float64)[:, None]
    constants = torch.tensor([0.0, -0.0, 1, -3.7, 1e-42, 3e38])[:, None].expand(-1, dim)
    ties = torch.randint(511, (50, dim), generator=random) / 2
    ties[:, 0], ties[:, -1] = 0, 255
    return torch.cat([normal, (normal * scales).float(), normal * 1e-3 + 1e3, constants, ties])


def rows_in(folder):
    (part,) = map(load_file, folder.glob("*.safetensors"))
    return part["weights"][part["keys"].argsort()]


@pytest.mark.parametrize("tiers", [{}, EMULATED])
@pytest.mark.parametrize("dim", [1, 5, 64, 115])
def test_rows_are_those_of_byte_prepack(tmp_path, dim, tiers):
    rows = awkward_rows(dim)
    with embertier.Table({"dim": dim, "dtype": "int8"} | tiers) as table:
        table.upsert(torch.arange(len(rows)), rows)
        table.save(tmp_path)
        read = torch.from_numpy(table.lookup(torch.arange(200)))
    ours = rows_in(tmp_path)
    assert torch.equal(ours, torch.ops.quantized.embedding_bag_byte_prepack(rows))
    unpacked = torch.ops.quantized.embedding_bag_byte_unpack(ours[:200])
    torch.testing.assert_close(read, unpacked, rtol=0, atol=1e-6)  # It may fuse its multiply-add.


def test_a_saved_row_of_dim_64_takes_at_most_96_bytes(tmp_path):
    with embertier.Table({"dim": 64, "dtype": "int8"}) as table:
        table.lookup(np.arange(1000), insert=True)
        table.save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 96 * 1000


def test_the_commands_load_save_and_show_int8_rows(tmp_path):
    def command(*words):
        return json.loads(run_python("-m", "embertier", *words, "--json").stdout)

    rows, config = awkward_rows(5), tmp_path / "small.toml"
    with embertier.Table({"dim": 5}) as table:
        table.upsert(torch.arange(len(rows)), rows)
        table.save(tmp_path / "wide")
    config.write_text('dim = 5\ndtype = "int8"\n[ssd]\npath = "ssd"')
    command("load", config, tmp_path / "wide")
    command("save", config, tmp_path / "small")
    with embertier.Table(config) as table:
        first = table.lookup([0])[0]
    packed = torch.ops.quantized.embedding_bag_byte_prepack(rows)
    assert torch.equal(rows_in(tmp_path / "small"), packed)
    shown = command("inspect", tmp_path / "small", "--key", 0)["weights"]
    np.testing.assert_array_equal(np.float32(shown), first)


def test_the_movielens_rmse_moves_by_under_a_thousandth(tmp_path):
    if not (data := os.environ.get("EMBERTIER_TEST_DATA")):
        pytest.skip("EMBERTIER_TEST_DATA is not set")
    file = Path(data) / "ml-latest-small" / "ratings.csv"
    ratings = np.loadtxt(file, np.float32, delimiter=",", skiprows=1, usecols=(0, 1, 2))
    test, train = np.split(np.random.default_rng(0).permutation(ratings), [len(ratings) // 10])
    mean = train[:, 2].mean()

    def errors_of(group, some):
        ids = {"user": some[:, 0].astype(np.int64), "item": some[:, 1].astype(np.int64)}
        user, item = group.lookup(ids).values()
        # The first two columns are the biases.
        user[:, 0] = item[:, 1] = 1
        return ids, user, item, (mean + (user * item).sum(1) - some[:, 2])[:, None]

    def rmse(group):
        return float(np.sqrt(np.square(errors_of(group, test)[-1]).mean()))

    model = {"dim": 64, "initializer": {"kind": "normal"}, "tables": {"user": {}, "item": {}}}
    with embertier.Collection(model | {"optimizer": {"kind": "adagrad", "lr": 0.05}}) as trainer:
        for batch in np.array_split(train, 90) * 8:
            ids, user, item, error = errors_of(trainer, batch)
            grads = {"user": error * item + user / 10, "item": error * user + item / 10}
            trainer.apply_gradients({name: (ids[name], grads[name]) for name in ids})
        trainer.save(tmp_path)
        exact = rmse(trainer)
    with embertier.Collection(model | {"dtype": "int8", "read_only": True}) as replica:
        replica.load(tmp_path)
        small = rmse(replica)
    print(f"RMSE {exact:.6f} as float32, {small:.6f} as int8")
    assert exact < 0.9
    assert 0 < abs(small - exact) < 0.001
