"""Everyday operations, done to a torch.nn model and to ours.

Each is listed under what it must give: the same result and no word from us, our warning, or our
error. They come from PyTorch's tutorials, and from what Lightning and Accelerate do to a model.
"""

import importlib
import warnings

import pytest
import torch
from torch_rig import COLLECTED, RAISES, SAME, WARNS, Rig

OURS = "Embertier table 'items'"

# Importing these fills the tables. The second names the parts of a single table's layer.
importlib.import_module("torch_training_operations")
IN_A_STEP = {*SAME, *WARNS, *RAISES}
importlib.import_module("torch_model_operations")


def cases(table):
    return [(name, True) for name in table] + [(n, COLLECTED) for n in table if n in IN_A_STEP]


def run(operation, ours):
    rig = Rig(ours)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = operation(rig), rig.outcome()
    return result, [each for each in caught if "Embertier table" in str(each.message)]


@pytest.mark.parametrize(("name", "kind"), cases(SAME))
def test_it_gives_the_same_result_without_a_word(name, kind):
    (theirs, _), (ours, said) = run(SAME[name], ours=False), run(SAME[name], ours=kind)
    assert [str(each.message) for each in said] == []
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "kind"), cases(WARNS))
def test_it_warns_at_the_users_line_and_goes_on(name, kind):
    run(WARNS[name], ours=False)
    (_, (rows, _)), said = run(WARNS[name], ours=kind)
    assert said and all(OURS in str(each.message) for each in said)
    assert all("site-packages" not in each.filename for each in said)
    assert rows.isfinite().all()


@pytest.mark.parametrize(("name", "kind"), cases(RAISES))
def test_it_raises_our_error(name, kind):
    run(RAISES[name], ours=False)
    with pytest.raises((AttributeError, RuntimeError, TypeError), match=f"{OURS}.*; "):
        run(RAISES[name], ours=kind)
