"""What tests of every part share: outside data, models, and running the command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
TOKENIZERS = [SMOLLM2, OLMO2, GPT2, T5, BERT]

OUTSIDE = ROOT.parent / "shared"
"""Other people's files, which make some tests stricter. They are optional, and no part of the checkout."""
_OUTSIDE_FOLDERS = {
    "crds": "KubeRay 1.7.0's CRDs",
    "data": "the GSM8K and LLaMA-Factory samples",
    "reference": "open-instruct's results",
}


def need(present, reason):
    """Skip the test unless `present`; on CI, where nothing may be missing, fail it.

    The run ends by printing `reason`, so it should say what to install or fetch.
    """
    __tracebackhide__ = True  # pytest then names the caller as the place of the skip.
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def shared(name):
    """Return the path of an outside file, or skip the test if it is absent."""
    folder = name.partition("/")[0]
    missing = name if (OUTSIDE / folder).exists() else folder
    cure = f"put {_OUTSIDE_FOLDERS[folder]} there for this stricter check"
    need((OUTSIDE / name).exists(), f"../shared/{missing} is absent: {cure}")
    return OUTSIDE / name


def downloaded(name):
    """The folder of a tokenizer that `make test` has downloaded."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, "tokenizer.json")
    need(isinstance(path, str), f"{name} is not downloaded: `make test` downloads it")
    return Path(path).parent


def chat(*contents):
    """A record in which the user and the assistant take turns."""
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    }


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_job(folder, **settings):
    """A job file in `folder`, with its storage beside it unless `settings` names another."""
    path = folder / "job.yaml"
    path.write_text(json.dumps({"storage": "storage", **settings}, default=str, indent=1))
    return path


def aios(*arguments, env=None, status=0):
    """Run the command as a user would, and check its exit status."""
    done = subprocess.run(
        [sys.executable, "-m", "aios_ray", *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def aios_json(*arguments, env=None):
    return json.loads(aios(*arguments, "--json", env=env).stdout)
