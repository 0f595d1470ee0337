import io
import os
import tempfile
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import contents
from torch_support import DIM, IDS, Job, assert_same, config, in_processes

import embertier


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("uninterrupted"))
    job.train(range(8))
    outcome = job.outcome()
    job.module.close()
    return outcome


@pytest.fixture
def start(tmp_path):
    """Starts a job over the named folder."""
    jobs = []

    def start(name):
        jobs.append(Job(tmp_path / name))
        return jobs[-1]

    yield start
    for job in jobs:
        job.module.close()


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_the_ordinary_save_and_load_carry_the_tables(start, through):
    saved, loaded = start("a"), start("b")
    saved.train(range(2))
    loaded.train(range(10, 12))
    loaded.model.load_state_dict(through(saved.model.state_dict()))
    assert_same(loaded.model(saved.batch(99)), saved.model(saved.batch(99)))
    assert contents(loaded.module.items.table) == contents(saved.module.items.table)


def test_dense_weights_alone_neither_save_nor_load_unasked(start):
    model = start("a").model
    dense = embertier.torch.dense_state_dict(model)
    assert list(dense) == ["head.weight", "head.bias"]
    with pytest.raises(RuntimeError, match="users.keys"):
        model.load_state_dict(dense)
    model.users.table.lookup([1], insert=True)
    model.users.state_dict_limit = 1
    with pytest.raises(embertier.Error, match="Checkpointer"):
        model.state_dict()


def test_a_state_dict_that_does_not_fit_leaves_the_table_alone(start):
    job = start("a")
    job.train(range(2))
    users = job.module.users
    before, state = contents(users.table), users.state_dict()
    with pytest.raises(RuntimeError, match="weights has shape"):
        users.load_state_dict(state | {"weights": state["weights"][:, 1:]})
    with pytest.raises(RuntimeError, match="slots"):
        users.load_state_dict(job.module.items.state_dict())
    assert contents(users.table) == before
    with pytest.warns(UserWarning, match="another seed"):
        embertier.torch.Embedding({"dim": DIM}).load_state_dict(state)


LATER = "format version 2, and this release reads up to 1"


def test_a_state_dict_is_as_released_and_a_later_one_is_refused(start):
    users = start("a").module.users
    state = users.state_dict()
    assert " ".join(state) == "keys weights steps state.accumulator step initializer version"
    assert state["version"] == 1
    with pytest.raises(embertier.Error, match=LATER):
        users.load_state_dict({"version": torch.tensor(2)}, strict=False)


def test_a_checkpoint_is_as_released_and_a_later_one_is_refused(start, tmp_path):
    job, folder = start("a"), tmp_path / "checkpoint"
    job.checkpoints.save(folder)
    assert sorted(os.listdir(folder)) == ["dense.pt", "table.items", "table.users"]
    saved = torch.load(folder / "dense.pt")
    assert list(saved.pop("objects")) == ["model", "dense", "sparse", "schedule"]
    dims = {"users": DIM, "items": DIM}
    assert saved == {"format": "embertier-checkpoint", "version": 1, "dims": dims, "extra": None}
    torch.save(saved | {"version": 2}, folder / "dense.pt")
    with pytest.raises(embertier.Error, match=LATER):
        job.checkpoints.load(folder)


def test_a_torch_embeddings_state_dict_loads(tmp_path):
    theirs, ours = torch.nn.Embedding(IDS, DIM), embertier.torch.Embedding(config(tmp_path))
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(torch.arange(IDS)), theirs.weight)
    ours.table.close()


def test_a_loaded_job_goes_on_bit_for_bit(start, tmp_path, uninterrupted):
    first, second = start("a"), start("b")
    first.train(range(3))
    first.checkpoints.save(tmp_path / "3")
    first.train(range(3, 5))
    first.checkpoints.save(tmp_path / "5", extra={"next": 5}, delta=True)
    assert second.checkpoints.load(tmp_path / "3") is None
    second.train(range(second.checkpoints.load(tmp_path / "5")["next"], 8))
    assert_same(second.outcome(), uninterrupted)


def test_only_whole_checkpoints_load_and_none_is_overwritten(start, tmp_path):
    job, folder = start("a"), tmp_path / "checkpoint"
    job.train(range(1))
    with pytest.raises(TypeError, match="plain values"):
        job.checkpoints.save(folder, extra=object())
    job.checkpoints.save(folder)
    with pytest.raises(embertier.Error, match="already"):
        job.checkpoints.save(folder)
    with pytest.raises(embertier.Error, match="lacks other"):
        embertier.torch.Checkpointer(job.model, other=job.dense).load(folder)
    (folder / "dense.pt").unlink()
    with pytest.raises(embertier.Error, match="no finished checkpoint"):
        job.checkpoints.load(folder)
    job.checkpoints.save(folder, extra=2)
    assert job.checkpoints.load(folder) == 2


def die_between_two_tables_commits(folder, commits_before):
    job = Job(folder / "a")
    assert job.checkpoints.resume(folder / "dense") is None
    for step in range(commits_before + 1):
        job.train([step])
        if step == commits_before:
            job.module.items.table.commit = lambda tag: os._exit(0)
        job.checkpoints.commit(folder / "dense", extra=step + 1)


@pytest.mark.parametrize("commits_before", [0, 4])
def test_a_crash_inside_a_commit_resumes_at_the_one_before(
    start, tmp_path, uninterrupted, commits_before
):
    in_processes(1, die_between_two_tables_commits, tmp_path, commits_before)
    job = start("a")
    assert job.module.users.table.step == job.module.items.table.step + 1
    assert job.checkpoints.resume(tmp_path / "dense") == (commits_before or None)
    job.train(range(commits_before, 8))
    assert_same(job.outcome(), uninterrupted)
    job.checkpoints.commit(tmp_path / "dense")
    assert len(list((tmp_path / "dense").iterdir())) == 2


def test_resuming_with_one_half_missing_is_refused(start, tmp_path):
    job = start("a")
    job.checkpoints.commit(tmp_path / "dense")
    with pytest.raises(embertier.Error, match="no commit in common"):
        job.checkpoints.resume(tmp_path / "elsewhere")
    with pytest.raises(embertier.Error, match="no commit in common"):
        start("b").checkpoints.resume(tmp_path / "dense")


def test_resume_warns_before_it_drops_another_programs_commit(start, tmp_path):
    job, folder = start("a"), tmp_path / "dense"
    job.train(range(3))
    job.checkpoints.commit(folder)
    job.module.close()
    job = start("a")
    users = job.module.users.table
    rows = len(users)
    with warnings.catch_warnings(action="error"):
        job.checkpoints.resume(folder)
        assert users.erase_older_than(3) > 0
        users.commit("expiry")
        with pytest.raises(UserWarning, match="goes back past .*expiry"):
            job.checkpoints.resume(folder)
    assert users.commits()[-1].tag == "expiry"
    with pytest.warns(UserWarning, match="goes back past"):
        job.checkpoints.resume(folder)
    assert len(users) == rows


@pytest.mark.parametrize("folder", ["nowhere://bucket/run", Path("objects://bucket/run")])
def test_a_url_that_cannot_work_is_refused_before_anything_is_made(
    start, tmp_path, monkeypatch, folder
):
    checkpoints = start("a").checkpoints
    monkeypatch.chdir(tmp_path)
    for call in (checkpoints.save, checkpoints.load, checkpoints.commit, checkpoints.resume):
        with pytest.raises(ValueError, match="URL"):
            call(folder)
    with pytest.raises(ValueError, match="URL"):
        checkpoints.commit("objects://bucket/run")
    assert os.listdir() == ["a"]


def test_a_job_goes_on_from_checkpoints_at_a_url(start, uninterrupted, url):
    first, second = start("a"), start("b")
    first.train(range(2))
    first.module.users.table.save(f"{url}/full/table.users")  # As a killed save leaves it.
    first.checkpoints.save(f"{url}/full")
    first.train(range(2, 4))
    first.checkpoints.save(f"{url}/delta", delta=True, extra=4)
    with pytest.raises(embertier.Error, match="already holds"):
        first.checkpoints.save(f"{url}/full")
    second.checkpoints.load(f"{url}/full")
    second.train(range(second.checkpoints.load(f"{url}/delta"), 8))
    assert_same(second.outcome(), uninterrupted)


def save_inside_a_private_parent():
    checkpoints = embertier.torch.Checkpointer(embertier.torch.Embedding({"dim": 1}))
    with tempfile.TemporaryDirectory() as parent:
        checkpoints.save(f"{parent}/first")  # Imports all that it needs, while it may.
        os.chmod(parent, 0o333)
        user = os.geteuid()
        os.seteuid(user or 65534)  # Root may read anything.
        try:
            with pytest.raises(PermissionError):
                os.listdir(parent)
            checkpoints.save(f"{parent}/second", extra=2)
        finally:
            os.seteuid(user)
            os.chmod(parent, 0o700)
        return checkpoints.load(f"{parent}/second")


def test_the_folders_parent_need_not_be_readable():
    assert in_processes(1, save_inside_a_private_parent) == [2]


def constant_layer(name, value):
    initializer = {"kind": "constant", "value": value}
    config = {"name": name, "dim": 1, "initializer": initializer, "optimizer": {"kind": "sgd"}}
    return embertier.torch.Embedding(config)


def run_exported_graphs(folder):
    ids = torch.tensor([7])
    named, unnamed = (torch.export.load(folder / f"{n}_.pt2").module() for n in ("users", ""))
    with pytest.raises(embertier.Error, match="Embertier table 'users' .* not open"):
        named(ids)
    layers = [constant_layer("", 5), constant_layer("items", 2), constant_layer("users", 1)]
    with pytest.raises(embertier.Error, match="give the table a name"):
        unnamed(ids)
    with pytest.warns(UserWarning, match="does not train"):
        named(ids).sum().backward()
    assert named(ids).item() == layers[2](ids).item() == 1


def test_an_exported_graph_finds_its_table_by_name_or_not_at_all(tmp_path):
    for name in ("users", ""):
        program = torch.export.export(constant_layer(name, 1), (torch.tensor([7]),))
        torch.export.save(program, tmp_path / f"{name}_.pt2")
    in_processes(1, run_exported_graphs, tmp_path)
