"""Everyday operations, done to a torch.nn model and to ours.

Each is listed under what it must give: the same result and no word from us, our warning, or our
error. They come from PyTorch's tutorials, and from what Lightning and Accelerate do to a model.
"""

import warnings

import pytest
import torch
import torch_model_operations  # noqa: F401  (fills the tables)
import torch_training_operations  # noqa: F401
from torch_rig import RAISES, SAME, WARNS, Rig

OURS = "Embertier table 'items'"


def run(operation, ours):
    rig = Rig(ours)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = operation(rig), rig.outcome()
    return result, [each for each in caught if "Embertier table" in str(each.message)]


@pytest.mark.parametrize("name", SAME)
def test_it_gives_the_same_result_without_a_word(name):
    (theirs, _), (ours, said) = run(SAME[name], ours=False), run(SAME[name], ours=True)
    assert [str(each.message) for each in said] == []
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", WARNS)
def test_it_warns_at_the_users_line_and_goes_on(name):
    run(WARNS[name], ours=False)
    (_, (rows, _)), said = run(WARNS[name], ours=True)
    assert said and all(OURS in str(each.message) for each in said)
    assert all("site-packages" not in each.filename for each in said)
    assert rows.isfinite().all()


@pytest.mark.parametrize("name", RAISES)
def test_it_raises_our_error(name):
    run(RAISES[name], ours=False)
    with pytest.raises((AttributeError, RuntimeError, TypeError), match=f"{OURS}.*; "):
        run(RAISES[name], ours=True)
