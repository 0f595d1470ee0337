"""Large calls beside torch's own threads."""

import pytest
from support import run_code

PRELUDE = """
import os, signal, sys, numpy as np, torch
torch.set_num_threads(3)
torch.ones(1 << 22).sin()

def trained(threads):
    import embertier
    config = {"dim": 16, "threads": threads, "optimizer": {"kind": "adagrad"}}
    random = np.random.default_rng(0)
    keys = random.integers(0, 20_000, 100_000)
    with embertier.Table(config) as table:
        table.apply_gradients(keys, random.standard_normal((len(keys), 16), np.float32))
        return table.lookup(keys).tobytes()
"""


def test_a_call_borrows_the_threads_of_torch_and_gives_the_same_bits():
    code = """
alone = trained(1)
threads = set(os.listdir("/proc/self/task"))
print(trained(2) == trained(4) == alone, set(os.listdir("/proc/self/task")) == threads)
"""
    assert run_code(PRELUDE + code).stdout == "True True\n"


@pytest.mark.parametrize("before", ["trained(3)", "pass"])
def test_a_forked_child_does_not_wait_for_the_threads_of_its_parent(before):
    code = f"""
{before}
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if trained(3) == trained(1) else 1)
print(os.waitpid(child, 0)[1])
"""
    assert run_code(PRELUDE + code).stdout == "0\n"
