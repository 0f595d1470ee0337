"""What is released stays: signatures.txt may grow, and a parameter may be added at the end.

keras/checks_api.py does the same for embertier.keras.
"""

from pathlib import Path

from public_api import public_api

import embertier


def test_public_signatures_are_as_released():
    pinned = Path(__file__).with_name("signatures.txt").read_text().splitlines()
    assert [*public_api(embertier), *public_api(embertier.torch)] == pinned
