import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from aios_ray.cli.main import app

HEAVY = {
    "boto3",
    "huggingface_hub",
    "kubernetes",
    "numpy",
    "obstore",
    "pyarrow",
    "ray",
    "torch",
    "transformers",
}


def run(*command):
    """Its output, and the packages that Python imported on the way."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return done.stdout, {
        line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()
    }


def test_help_imports_nothing_slow_and_cuts_no_description():
    text, imported = run("aios", "--help")
    assert "typer" in imported
    assert imported & {*HEAVY, "pydantic", "rich"} == set()
    assert "..." not in text.partition("Commands:")[2]


def test_bash_completes_a_setting_and_imports_nothing_slow():
    offered, imported = run(
        "bash",
        "-c",
        """eval "$(_AIOS_COMPLETE=source_bash aios)"
        COMP_WORDS=(aios train job.yaml train.max_) COMP_CWORD=3
        _aios_completion aios && echo "${COMPREPLY[@]}" """,
    )
    assert {"train.max_steps=", "train.max_grad_norm="} <= set(offered.split())
    assert "pydantic" in imported
    assert imported & HEAVY == set()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("aios prep", ["prepare", "preprocess-dataset"]),
        ("aios cache v", ["verify"]),
        ("aios train job.yaml --re", ["--restart"]),
        ("aios runs export tutor --dtype f", ["fp16", "fp32"]),
        ("aios plan job.yaml model.lora.r", ["model.lora.rank=", "model.lora.rank=VALUE"]),
    ],
)
def test_each_shell_s_question_is_answered(shell, typed, offered):
    env = {
        "_AIOS_COMPLETE": f"complete_{shell}",
        "COMP_WORDS": typed,
        "COMP_CWORD": str(typed.count(" ")),
        "_TYPER_COMPLETE_ARGS": typed,
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    lines = CliRunner().invoke(app, env=env, prog_name="aios").stdout.splitlines()
    assert [line.split('"')[1] if shell == "zsh" else line.split("\t")[0] for line in lines] == offered
