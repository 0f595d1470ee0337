"""examples/python/dlrm.py, and its reader of Criteo's format."""

import gzip
import os
import re
import subprocess
import sys

import pytest
import torch
from support import DEADLINE, ROOT, contents, run_python

import embertier

sys.path.append(str(ROOT / "examples/python"))
import criteo
import dlrm

EXAMPLE = ROOT / "examples/python/dlrm.py"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
ROWS = [
    ["1", "3", "-2", *[""] * 11, "0a", "ffffffffffffffff", *[""] * 24],
    ["0", *["0"] * 13, "", "12345678", *[""] * 23, "DEADBEEF"],
    ["0", *[""] * 13, "0b", *[""] * 25],
]


def text(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(criteo.batches(path, 3, **options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", text(ROWS)),
        ("a.txt", text(ROWS, "\t", "\t\n\n")),
        ("a.csv", "\ufeff" + text([criteo.COLUMNS, *ROWS], ",", "\r\n")),
        ("a.csv", text([[f"column_{n}" for n in range(40)], *ROWS], ", ")),
        ("a.csv", text([["Id", *row[::-1]] for row in [criteo.COLUMNS, *ROWS]], ",")),
        ("a.gz", gzip.compress(text(ROWS).encode(), mtime=0)),
    ],
    ids=["tabs", "padded", "windows", "other names", "other order", "gzip"],
)
def test_everyday_forms_read_alike(tmp_path, name, content):
    (batch,) = read(tmp_path / name, content)
    assert batch.labels.tolist() == [1, 0, 0]
    assert batch.counts.expm1().round().tolist() == [[3] + [0] * 12, [0] * 13, [0] * 13]
    assert batch.ids.tolist() == [10, 11, -1, 0x12345678, 0xDEADBEEF]
    assert batch.offsets.diff().tolist() == [1, 0, 1, 1, 1, 0, *[0] * 69, 0, 1, 0]
    assert (batch.rows, batch.progress) == (3, 1)


def test_a_rank_may_get_no_row_of_the_last_batch(tmp_path):
    (batch,) = read(tmp_path / "a", text(ROWS), skip=2, rank=1, ranks=2)
    assert (batch.rows, batch.counts.shape, batch.offsets.tolist()) == (1, (0, 13), [0])


@pytest.mark.parametrize(
    ("column", "field", "message"),
    [
        (0, "2", "a:4: label is '2'"),
        (1, "nan", "a:4: I1 is 'nan'"),
        (2, "2.028", "a:4: I2 is '2.028', not a whole number"),
        (14, "1.2E+11", "a:4: C1 is '1.2E"),
        (39, "1" * 17, "a:4: C26 is"),
        (5, "1\t2", "a:4: 41 fields"),
    ],
)
def test_a_bad_line_is_named(tmp_path, column, field, message):
    bad = [*ROWS[1][:column], field, *ROWS[1][column + 1 :]]
    with pytest.raises(criteo.BadFile, match=message):
        read(tmp_path / "a", text([criteo.COLUMNS, ROWS[0], [], bad]))


def test_a_file_that_is_cut_short_or_empty_is_refused(tmp_path):
    with pytest.raises(criteo.BadFile, match="a.gz: Compressed file ended"):
        read(tmp_path / "a.gz", gzip.compress(text(ROWS).encode())[:-9])
    with pytest.raises(criteo.BadFile, match="no rows"):
        read(tmp_path / "a", text([criteo.COLUMNS]))


def test_the_auc_is_the_share_of_pairs_in_order():
    scores = dlrm.Scores()
    scores.add(torch.tensor(2.0), torch.tensor([-1.0, 0, 0, 3]), torch.tensor([0.0, 0, 1, 1]))
    assert scores.summarize() == "loss 0.5000, AUC 0.8750"


def reports(output):
    return re.findall(r"^([\d,]+) rows: loss (\S+), AUC (\S+)", output, re.MULTILINE)


def rows_in(folder):
    with embertier.Collection(dlrm.tables_config(folder, "8MiB")) as tables:
        return {name: contents(tables[name]) for name in tables}


def test_it_learns_and_a_killed_job_ends_as_an_unbroken_one(tmp_path):
    job = [EXAMPLE, "--generate=7000", "--batch-size=128", "--commit-every=11", "--memory=1MiB"]
    unbroken = reports(run_python(*job, "--folder", tmp_path / "a", env=ENVIRONMENT).stdout)
    assert unbroken[-1][0] == "7,000" and float(unbroken[-1][2]) > 0.65

    command = [sys.executable, *job, "--folder", tmp_path / "b"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        next(line for line in process.stdout if reports(line))
        process.kill()
        assert process.wait(DEADLINE) < 0
    output = run_python(*command[1:], env=ENVIRONMENT).stdout
    resumed = reports(output)
    assert "resuming" in output and 0 < len(resumed) < len(unbroken)
    assert resumed == unbroken[-len(resumed) :]
    assert rows_in(tmp_path / "b") == rows_in(tmp_path / "a")


def test_it_runs_under_torchrun(tmp_path):
    # Both meetings go through files, because a TCP store listens on every interface.
    local = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={tmp_path}/m",
    ]
    # The last batch has one row, and so none for the second rank.
    job = ["--generate=6401", "--batch-size=256", "--commit-every=13"]
    arguments = [*torchrun, *meeting, EXAMPLE, *job, f"--init-method=file://{tmp_path}/ranks"]
    rows, _, auc = reports(run_python(*arguments, cwd=tmp_path, env=ENVIRONMENT | local).stdout)[-1]
    assert rows == "6,401" and float(auc) > 0.6
