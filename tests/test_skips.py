"""The summary of skipped tests, in real runs of pytest with this project's settings and conftest."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

TESTS = """
import pytest
from tests.support import need, shared

@pytest.fixture(scope="module")
def server():
    need(False, "there is no server: install one")

@pytest.mark.parametrize("number", range(2))
def test_with_a_server(server, number): ...

@pytest.mark.skipif(True, reason="it needs a GPU")
def test_on_a_gpu(): ...

def test_with_an_outside_file():
    shared("crds/absent.yaml")

def test_that_passes(): ...

def test_that_fails():
    raise ValueError
"""


@pytest.fixture
def run_pytest(tmp_path):
    """Return a function that runs pytest on `TESTS`, and gives the lines of its output."""
    for name in ("pyproject.toml", "tests/conftest.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)

    def run(*arguments, ci="false"):
        command = [sys.executable, "-m", "pytest", "--quiet", "--color=no", "test_some.py", *arguments]
        env = {**os.environ, "CI": ci, "PYTHONPATH": str(ROOT)}
        return subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True
        ).stdout.splitlines()

    return run


def test_the_output_ends_with_the_skips_by_reason_and_what_to_fetch(run_pytest):
    lines = run_pytest()
    assert lines[-8].startswith("1 failed, 1 passed, 4 skipped")
    assert lines[-7:-2] == [
        "4 skipped. docs/testing.md says what each kind of test needs.",
        "    2  there is no server: install one",
        "       in test_some.py",
        "    1  it needs a GPU",
        "       in test_some.py",
    ]
    assert "../shared/crds" in lines[-2] and "KubeRay" in lines[-2]
    assert [line.split()[0] for line in lines if line.startswith(("FAILED", "SKIPPED"))] == ["FAILED"]


def test_on_ci_a_missing_requirement_fails_and_nothing_is_skipped(run_pytest):
    lines = run_pytest("-k", "outside or passes", ci="true")
    assert lines[-2].startswith("1 failed, 1 passed") and lines[-1] == "No test was skipped."
