"""The lint's rule of which folder may include which."""

import subprocess
import sys

import pytest
from support import ROOT

ALLOWED = [
    ("api/cli/a.cc", "engine/config/b.h"),
    ("api/python/native/a.cc", "api/c/b.h"),
    ("bench/a.cc", "tests/support/b.h"),
    ("engine/a.cc", "engine/gpu/b.h"),
    ("engine/config/a.cc", "base/b.h"),
    ("engine/host/a.cc", "engine/b.h"),
    ("examples/cpp/a.cc", "include/embertier/b.h"),
    ("tests/a.cc", "api/cli/b.h"),
    ("tiers/ssd/a.cc", "tiers/b.h"),
    ("tiers/ssd/log/a.cc", "tiers/ssd/b.h"),
]
REFUSED = [
    ("api/c/a.cc", "api/cli/b.h"),
    ("api/cli/a.cc", "bench/b.h"),
    ("base/a.cc", "eviction/b.h"),
    ("engine/a.cc", "api/c/b.h"),
    ("engine/a.cc", "tests/support/b.h"),
    ("engine/config/a.cc", "engine/b.h"),
    ("engine/gpu/a.cc", "engine/host/b.h"),
    ("engine/host/a.cc", "engine/gpu/b.h"),
    ("engine/snapshot/a.cc", "engine/config/b.h"),
    ("eviction/a.h", "tiers/b.h"),
    ("examples/a.cc", "base/b.h"),
    ("include/embertier/a.h", "kernels/b.h"),
    ("kernels/gpu/a.cu", "base/b.h"),
    ("tiers/a.h", "tiers/ssd/b.h"),
    ("tiers/host/a.cc", "engine/b.h"),
    ("tiers/redis/a.cc", "tiers/ssd/b.h"),
]


def check(root, source, header, spelling):
    for name, text in ((header, ""), (source, f"#include <vector>\n#include {spelling}\n")):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [sys.executable, ROOT / "scripts/check-layers", root]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("source", "header"), ALLOWED)
def test_an_include_down_the_stack_passes(source, header, tmp_path):
    done = check(tmp_path, source, header, f'"{header}"')
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("source", "header"), REFUSED)
def test_an_include_up_or_across_the_stack_is_named(source, header, tmp_path):
    done = check(tmp_path, source, header, f'"{header}"')
    assert done.returncode == 1
    assert done.stderr.startswith(f"{source}:2: includes {header}, but ")


@pytest.mark.parametrize("spelling", ['"../engine/b.h"', "<engine/b.h>"])
def test_another_spelling_hides_nothing(spelling, tmp_path):
    done = check(tmp_path, "base/a.cc", "engine/b.h", spelling)
    assert done.returncode == 1
    assert "engine/ is not below base/" in done.stderr
